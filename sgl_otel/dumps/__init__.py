"""Reading dumps: load, summarise and compare them. Nothing here needs torch."""

from sgl_otel.dumps.compare import diff
from sgl_otel.dumps.compare.results import Comparison, Divergence
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.load import Dump, load_dump

__all__ = ["Comparison", "Divergence", "Dump", "DumpError", "diff", "load_dump"]
