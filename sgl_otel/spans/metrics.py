"""The GenAI conventions' client metrics, for the application's meter provider if it has one."""

import functools
from typing import NamedTuple

from opentelemetry import metrics
from opentelemetry.context import Context

from sgl_otel._core import names
from sgl_otel._core.names import genai
from sgl_otel._core.otel_private import meter_provider
from sgl_otel._core.version import __version__
from sgl_otel.journal.records import Attributes
from sgl_otel.spans import contexts

_EMPTY = Context({"sgl_otel.empty": None})
"""The SDK takes a context with no keys for none at all."""
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]
_DIMENSIONS = (
    genai.OPERATION_NAME,
    genai.PROVIDER_NAME,
    genai.REQUEST_MODEL,
    genai.RESPONSE_MODEL,
    genai.SERVER_ADDRESS,
    genai.SERVER_PORT,
)


class _Instruments(NamedTuple):
    duration: metrics.Histogram
    first_chunk: metrics.Histogram
    tokens: metrics.Histogram


@functools.lru_cache(maxsize=1)
def _instruments(provider: metrics.MeterProvider) -> _Instruments:
    meter = provider.get_meter(names.SCOPE, __version__)

    def histogram(name: str, unit: str, buckets: list[float] | list[int]) -> metrics.Histogram:
        return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)

    return _Instruments(
        histogram(genai.DURATION_METRIC, "s", _SECONDS),
        histogram(genai.FIRST_CHUNK_METRIC, "s", _SECONDS),
        histogram(genai.TOKEN_USAGE_METRIC, "{token}", _TOKENS),
    )


def record(attributes: Attributes, seconds: float) -> None:
    provider = meter_provider()
    if provider is None:
        return
    # The SDK would read the context variable itself, which is not safe in a finalizer.
    instruments, context = _instruments(provider), contexts.get_current() or _EMPTY
    dimensions = {key: v for key in _DIMENSIONS if isinstance(v := attributes.get(key), str | int)}
    error = attributes.get(names.ERROR_TYPE)
    failure = {} if error is None else {names.ERROR_TYPE: str(error)}
    instruments.duration.record(seconds, {**dimensions, **failure}, context)
    if isinstance(first := attributes.get(genai.RESPONSE_TIME_TO_FIRST_CHUNK), float):
        instruments.first_chunk.record(first, dimensions, context)
    for kind, key in (("input", genai.USAGE_INPUT_TOKENS), ("output", genai.USAGE_OUTPUT_TOKENS)):
        if isinstance(count := attributes.get(key), int):
            instruments.tokens.record(count, {**dimensions, genai.TOKEN_TYPE: kind}, context)
