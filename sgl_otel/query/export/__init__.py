"""One trace in one file, with its text and dumps. `source` describes the format."""

from sgl_otel.query.export.source import ExportSource

__all__ = ["ExportSource"]
