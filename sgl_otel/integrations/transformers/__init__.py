"""Records transformers' `generate`: one generation for each row of the batch."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from sgl_otel._core.guard import contained, containing
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.integrations.transformers.arguments import GenerateArguments
from sgl_otel.integrations.transformers.generate_call import CALL_KEY, GenerateCall
from sgl_otel.integrations.transformers.tokenizers import note_encoding
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import BATCH_KEY
from sgl_otel.spans.regions import region_name, should_record

__all__ = ["INTEGRATION"]


def _generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = _start(original, args, kwargs)
    if call is None:
        return original(*args, **kwargs)
    if kwargs.get("streamer") is not None:
        kwargs["streamer"] = _TimedStreamer(kwargs["streamer"], call)
    try:
        with contexts.attached(call.context), call.tapping():
            output = original(*args, **kwargs)
            call.complete(output)
            return output
    except BaseException as error:
        call.fail(error)
        raise
    finally:
        call.end()


@contained
def _start(original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> GenerateCall | None:
    context = contexts.get_current()
    # A draft model's calls are part of the one that asked for them.
    if context.get(BATCH_KEY):
        return None
    given = {**dict(zip(inspect.signature(original).parameters, args, strict=False)), **kwargs}
    if region_name(context) is None:
        context = _streamers_context(given.get("streamer")) or context
    if not should_record(context):
        return None
    return GenerateCall(GenerateArguments(args[0], given), context)


def _processors(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    processors = original(model, *args, **kwargs)
    if isinstance(call := contexts.get_current().get(CALL_KEY), GenerateCall):
        config = args[0] if args else kwargs.get("generation_config")
        call.note_processors(model, config, processors)
    return processors


def _criteria(original: Callable[..., Any], criteria: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_finished = original(criteria, *args, **kwargs)
    if args and isinstance(call := contexts.get_current().get(CALL_KEY), GenerateCall):
        call.note_finished(args[0], is_finished)
    return is_finished


def _new_streamer(
    original: Callable[..., Any], streamer: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Streaming runs `generate` in a new thread, which only the streamer links to its region."""
    original(streamer, *args, **kwargs)
    with containing("a new streamer"):
        _streamers[streamer] = contexts.get_current()


def _streamers_context(streamer: Any) -> Context | None:
    context = None if streamer is None else _streamers.get(streamer)
    return context if context and trace.get_current_span(context).is_recording() else None


class _TimedStreamer:
    def __init__(self, streamer: Any, call: GenerateCall) -> None:
        self._streamer = streamer
        self._call = call
        self._puts = 0

    def put(self, tokens: Any) -> Any:
        self._puts += 1
        if self._puts == 2:  # The first is the prompt.
            self._call.first_token()
        return self._streamer.put(tokens)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


def _encode(original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    encoding = original(tokenizer, *args, **kwargs)
    note_encoding(tokenizer, encoding)
    return encoding


_streamers: "weakref.WeakKeyDictionary[Any, Context]" = weakref.WeakKeyDictionary()
_CRITERIA = "transformers.generation.stopping_criteria"
_GENERATION = "transformers.generation.utils"
_TOKENIZERS = "transformers.tokenization_utils_base"

INTEGRATION = Integration(
    "transformers",
    [
        Wrap(_GENERATION, "GenerationMixin.generate", _generate),
        Wrap(_GENERATION, "GenerationMixin._get_logits_processor", _processors),
        Wrap(_CRITERIA, "StoppingCriteriaList.__call__", _criteria),
        Wrap("transformers.generation.streamers", "TextStreamer.__init__", _new_streamer),
        Wrap(_TOKENIZERS, "PreTrainedTokenizerBase.__call__", _encode),
        Wrap(_TOKENIZERS, "PreTrainedTokenizerBase.encode", _encode),
    ],
    distribution="transformers",
    versions=">=4.50",
)
