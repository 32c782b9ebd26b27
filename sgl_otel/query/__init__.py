"""Finds recorded regions in the journal, Jaeger or Tempo, with the same records from each."""

from sgl_otel.query.find import search
from sgl_otel.query.records import Event, Generation, Region, Results, Span
from sgl_otel.query.source import SourceError

__all__ = ["Event", "Generation", "Region", "Results", "SourceError", "Span", "search"]
