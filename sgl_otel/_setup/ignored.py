"""Warns of environment variables that a user would expect to have an effect, and that have none."""

import difflib
import os

from sgl_otel._core.environment import env
from sgl_otel._core.guard import warn_once
from sgl_otel._core.settings import CAPTURE_CONTENT

PREFIX = "SGL_OTEL_"
OUR_VARIABLES = (
    "SGL_OTEL_CACHE_DIR",
    "SGL_OTEL_CACHE_DISK_MB",
    "SGL_OTEL_CACHE_MEMORY_MB",
    "SGL_OTEL_DIR",
    "SGL_OTEL_JOURNAL_MB",
    "SGL_OTEL_PARENT_PRIVACY",
    "SGL_OTEL_PRICES",
    "SGL_OTEL_REGION_HOSTS",
    "SGL_OTEL_REPLAY_API_KEY",
    "SGL_OTEL_SERVER_PROMPTS",
    "SGL_OTEL_SOURCE_HEADERS",
    "SGL_OTEL_TRACE_ALL",
)

_GUESSES = {
    "SGL_OTEL_CAPTURE_CONTENT": CAPTURE_CONTENT,
    "SGL_OTEL_DISABLED": "OTEL_SDK_DISABLED",
    "SGL_OTEL_ENABLED": "OTEL_SDK_DISABLED",
    "SGL_OTEL_ENDPOINT": "OTEL_EXPORTER_OTLP_ENDPOINT",
    "SGL_OTEL_SERVICE_NAME": "OTEL_SERVICE_NAME",
    "SGL_OTEL_REDACT": "configure(redact=...)",
}
"""Names that `configure()`'s arguments suggest, and what to use instead."""


def warn_of_variables(*, has_provider: bool) -> None:
    """With a provider of the application's, the SDK reads its own variables."""
    for name in filter(env, sorted(os.environ)):
        if name.startswith(PREFIX) and name not in OUR_VARIABLES:
            warn_once(name, f"{name} is not a setting, and is ignored{_suggestion(name)}")
        elif not has_provider and (reason := _why_unused(name)):
            warn_once(name, f"{name} does not apply to this package's spans: {reason}")


def _suggestion(name: str) -> str:
    known = {each.removeprefix(PREFIX): each for each in OUR_VARIABLES}
    known |= {guess.removeprefix(PREFIX): meant for guess, meant in _GUESSES.items()}
    close = difflib.get_close_matches(name.removeprefix(PREFIX), known, n=1, cutoff=0.5)
    return f": did you mean {known[close[0]]}?" if close else ""


def _why_unused(name: str) -> str | None:
    limited = ("OTEL_ATTRIBUTE_", "OTEL_EVENT_", "OTEL_LINK_", "OTEL_SPAN_")
    if name.startswith(limited) and name.endswith("_LIMIT"):
        return f"they are recorded whole. To keep text out, set {CAPTURE_CONTENT}=NO_CONTENT"
    if name.startswith("OTEL_BSP_"):
        return "they are sent from the journal, and not by the batch processor"
    if name in ("OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"):
        return "pass the provider that it describes to configure(tracer_provider=...)"
    return None
