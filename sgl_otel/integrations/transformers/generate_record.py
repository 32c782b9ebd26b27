"""In flight mode, `generate` leaves a server's record: ids, parameters and logprobs."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from opentelemetry.context import create_key

from sgl_otel._core.guard import contained
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceTokens,
    Record,
    RequestTokens,
    Server,
    Source,
)
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import LiveGeneration
from sgl_otel.spans.span import RecordingSpan

if TYPE_CHECKING:
    from sgl_otel.diagnose.served import ServedModel

RECORD_KEY = create_key("sgl_otel.generate_record")

_UNDERSTOOD = {
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("RepetitionPenaltyLogitsProcessor", "LogitNormalization"),
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"),
}
"""The processors whose effect follows from the recorded parameters."""
_SET_BY = {
    "max_tokens": ("max_new_tokens", "max_length"),
    "min_tokens": ("min_new_tokens",),
    "logits_processors": ("logits_processor",),
}


def observe_logits(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first logits processor is the one place that sees the logits before any other does."""
    processors = original(model, *args, **kwargs)
    record = contexts.get_current().get(RECORD_KEY)
    if isinstance(record, GenerateRecord) and record.model is model:
        record.attach(args[0] if args else kwargs.get("generation_config"), processors)
    return processors


class GenerateRecord:
    def __init__(self, model: Any, given: Any) -> None:
        self.model, self._given = model, given
        self._config: Any = None
        self._parameters: dict[str, Any] = {}
        self._logits: Any = None
        """Those of the last step, whose token is not known yet."""
        self._length = 0
        self._entries: list[Any] = []

    @contained
    def attach(self, config: Any, processors: list[Any]) -> None:
        if not _is_in_flight_mode() or self.model.config.is_encoder_decoder:
            return
        mode = config.get_generation_mode(self._given.get("assistant_model"))
        # Beams and drafts reorder or drop the rows that a processor sees.
        if self._config is None and mode in ("greedy_search", "sample"):
            self._config, self._parameters = config, _parameters(config, processors)
            processors.insert(0, self)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._score(input_ids)
        self._logits, self._length = scores.detach().clone(), input_ids.shape[1]
        return scores

    @contained
    def write(
        self,
        generations: Sequence[LiveGeneration],
        prompts: Sequence[list[int]],
        sequences: Any,
        tokenizer: Any,
    ) -> None:
        if self._config is None or not prompts:
            return
        import torch

        self._score(sequences)
        start, choices = self._length + 1 - len(self._entries), len(sequences) // len(prompts)
        entries = torch.stack(self._entries, 1).cpu().numpy()
        self._parameters.setdefault("max_tokens", self._config.max_length - start)
        outputs, ends = sequences[:, start : self._length + 1].tolist(), _end_ids(self._config)
        sources = {name: source for name in self._parameters if (source := self._source(name))}
        for row, (generation, prompt) in enumerate(zip(generations, prompts, strict=True)):
            record = Record(
                parameters=self._parameters,
                sources=sources,
                requested={
                    k: v for k, v in self._parameters.items() if sources.get(k) == "request"
                },
                end_ids=ends,
                adapter=", ".join(getattr(self.model, "peft_config", None) or ()) or None,
                media=sum(
                    name.startswith(("pixel_values", "input_features")) and value is not None
                    for name, value in self._given.items()
                ),
                prompt_tokens=len(prompt),
                tokens=RequestTokens(prompt),
            )
            for index, at in enumerate(range(row * choices, (row + 1) * choices)):
                choice = self._choice(outputs[at], entries[at], ends)
                choice.id, choice.batch_size = str(index), len(sequences)
                record.choices.append(choice)
            if isinstance(generation.span, RecordingSpan):
                served = _describe(self.model, tokenizer)
                served.finish(generation.span, [record], None, with_content=True)

    @contained
    def _score(self, sequences: Any) -> None:
        from sgl_otel.integrations.token_scores import score

        if (logits := self._logits) is not None:
            temperatures = logits.new_full((len(logits),), self._parameters["temperature"])
            self._entries.append(score(logits, temperatures, sequences[:, self._length]))
        self._logits = None

    def _source(self, parameter: str) -> Source | None:
        """As `generate` resolves it: the argument, the given configuration, then the model's."""
        names = _SET_BY.get(parameter, (parameter,))
        if parameter == "temperature" and not self._config.do_sample:
            names = ("do_sample",)
        for name in names:
            given = self._given.get(name), getattr(self._given.get("generation_config"), name, None)
            if any(value is not None for value in given):
                return "request"
        is_set = any(
            getattr(self.model.generation_config, name, None) is not None for name in names
        )
        return "model" if is_set else None

    def _choice(self, ids: list[int], entries: Any, ends: list[int]) -> ChoiceRecord:
        if (end := next((at for at, token in enumerate(ids) if token in ends), None)) is not None:
            ids = ids[: end + 1]
            choice = ChoiceRecord(finish_reason="stop", stopped_by="token", stop_id=ids[-1])
        else:
            # A row that a criterion has stopped is padded while the others go on.
            while len(ids) > 1 and ids[-1] == self._config.pad_token_id:
                ids = ids[:-1]
            is_cut = len(ids) >= self._parameters["max_tokens"]
            choice = ChoiceRecord(finish_reason="length" if is_cut else "stop")
        choice.output_tokens = len(ids)
        choice.tokens = ChoiceTokens(ids, entries[: len(ids)].tobytes())
        return choice


def _is_in_flight_mode() -> bool:
    batch = sys.modules.get("sgl_otel.graph.batch")  # loaded only once dumps are on
    return batch is not None and bool(batch.is_flight_mode())


def _parameters(config: Any, processors: list[Any]) -> dict[str, Any]:
    found = {
        "temperature": (config.temperature or 1.0) if config.do_sample else 0,
        **{name: getattr(config, name) for name in ("top_k", "top_p", "min_p") if config.do_sample},
        "repetition_penalty": config.repetition_penalty,
        "max_tokens": config.max_new_tokens,
        "min_tokens": config.min_new_tokens,
        "logits_processors": sum(type(each).__name__ not in _UNDERSTOOD for each in processors),
    }
    if config.min_length and not config.min_new_tokens:  # it counts the padded prompt too
        found["logits_processors"] += 1
    return {name: value for name, value in found.items() if value or name == "temperature"}


def _end_ids(config: Any) -> list[int]:
    ends = config.eos_token_id
    ends = ends.tolist() if hasattr(ends, "tolist") else ends
    return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]


def _describe(model: Any, tokenizer: Any) -> ServedModel:
    from sgl_otel.graph.taps.description import describe_transformers

    info = describe_transformers(model)
    server = Server(
        "transformers",
        sys.modules["transformers"].__version__,
        model=info.checkpoint,
        dtype=info.dtype,
        quantization=info.quantization,
    )
    config = model.config.to_dict() | {"_attn_implementation": model.config._attn_implementation}
    configs = json.dumps([config, model.generation_config.to_diff_dict()], default=str)
    return _served_model(server, tokenizer, configs)


@lru_cache(maxsize=4)
def _served_model(server: Server, tokenizer: Any, configs: str) -> ServedModel:
    from sgl_otel.diagnose.served import ServedModel

    return ServedModel(server, tokenizer, *json.loads(configs))
