"""What `configure()` has set up. While `current` is None, tracing is off."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sgl_otel._core.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler
    from opentelemetry.trace import Tracer, TracerProvider

    from sgl_otel.exporters.outbox import Outbox
    from sgl_otel.journal.records import Origin
    from sgl_otel.spans.text.cleaning import Cleaner


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    outbox: "Outbox"
    origin: "Origin"
    cleaner: "Cleaner"
    sampler: "Sampler | None"
    """None for the default: follow the parent, and keep every root."""
    provider: "TracerProvider | None"
    """The application's, which then samples and delivers our spans through `tracer`."""
    tracer: "Tracer | None"
    adopt_provider: Callable[[], None] | None
    """Replaces `current` once a global provider is set. None if we wait for none."""


current: Runtime | None = None
