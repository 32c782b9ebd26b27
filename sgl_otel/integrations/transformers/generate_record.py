"""In flight mode, `generate` leaves what a server does: a record, logprobs and fingerprints."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch

from sgl_otel._core.guard import contained
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceTokens,
    Record,
    RequestTokens,
    Server,
    Source,
)
from sgl_otel.diagnose.served import ServedModel
from sgl_otel.graph.batch import OpenFingerprint
from sgl_otel.graph.taps.description import transformers_info
from sgl_otel.graph.taps.generate import generating
from sgl_otel.integrations.token_scores import score
from sgl_otel.integrations.transformers.arguments import GenerateArguments, GeneratedRow
from sgl_otel.spans.generations import LiveGeneration
from sgl_otel.spans.span import RecordingSpan
from sgl_otel.spans.text.secrets import strike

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


class GenerateRecord:
    def __init__(self, arguments: GenerateArguments, generations: Sequence[LiveGeneration]) -> None:
        self._arguments, self._generations = arguments, generations
        self._config: Any = None
        self._parameters: dict[str, Any] = {}
        self._logits: torch.Tensor | None = None
        """Those of the last step, whose token is not known yet."""
        self._length = 0
        self._entries: list[torch.Tensor] = []

    @contained
    def tapping(self) -> AbstractContextManager[None]:
        """The block must record the completions before it ends, which ends the fingerprints."""
        arguments, model, count = self._arguments, self._arguments.model, len(self._generations)
        if model.main_input_name != "input_ids":
            return nullcontext()
        # Beams change rows, and drafts share them with the prompt. Their steps are still checked.
        has_drafts = arguments.setting("assistant_model") is not None
        if arguments.has_beams or has_drafts or arguments.setting("prompt_lookup_num_tokens"):
            return generating(model, ())
        mask, paddings = arguments.given.get("attention_mask"), [0] * count
        if mask is not None and mask.ndim == 2 and len(mask) == count:
            paddings = (mask.cumsum(1) == 0).sum(1).tolist()
        fingerprints = [
            OpenFingerprint(
                str(choice),
                generation.span.context,
                padding=padding,
                end_ids=arguments.end_ids,
                is_secret=partial(_may_hold_credential, generation),
            )
            for generation, padding in zip(self._generations, paddings, strict=True)
            for choice in range(arguments.setting("num_return_sequences") or 1)
        ]
        return generating(model, fingerprints)

    @contained
    def attach(self, model: Any, config: Any, processors: list[Any]) -> None:
        """The first logits processor is the one place that sees the logits before any other."""
        if model is not self._arguments.model or self._config is not None:
            return
        mode = config.get_generation_mode(self._arguments.given.get("assistant_model"))
        # Beams and drafts reorder or drop the rows that a processor sees.
        if mode in ("greedy_search", "sample"):
            self._config, self._parameters = config, _parameters(config, processors)
            processors.insert(0, self)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._score(input_ids)
        self._logits, self._length = scores.detach().clone(), input_ids.shape[1]
        return scores

    @contained
    def write(
        self,
        prompts: list[list[int]],
        sequences: torch.Tensor,
        rows: list[list[int]],
        tokenizer: Any,
    ) -> None:
        """`rows` are the `sequences` without their padding."""
        if self._config is None or not prompts:
            return
        self._score(sequences)
        arguments, parameters = self._arguments, self._parameters
        start, count = self._length + 1 - len(self._entries), len(sequences) // len(prompts)
        entries = torch.stack(self._entries, 1).cpu().numpy()
        limit = parameters.setdefault("max_tokens", self._config.max_length - start)
        outputs = [arguments.generated(ids[start : self._length + 1], limit) for ids in rows]
        choices = [
            _choice(str(at % count), output, entries[at], len(sequences))
            for at, output in enumerate(outputs)
        ]
        sources = {name: source for name in parameters if (source := self._source(name))}
        served = _served(arguments.model, tokenizer)
        for row, (generation, prompt) in enumerate(zip(self._generations, prompts, strict=True)):
            record = Record(
                parameters=parameters,
                sources=sources,
                requested={k: v for k, v in parameters.items() if sources.get(k) == "request"},
                end_ids=arguments.end_ids,
                adapter=", ".join(getattr(arguments.model, "peft_config", None) or ()) or None,
                media=sum(
                    name.startswith(("pixel_values", "input_features")) and value is not None
                    for name, value in arguments.given.items()
                ),
                prompt_tokens=len(prompt),
                tokens=RequestTokens(prompt),
                choices=choices[row * count : (row + 1) * count],
            )
            if isinstance(generation.span, RecordingSpan):
                served.finish(generation.span, [record], None, with_content=True)

    @contained
    def _score(self, sequences: torch.Tensor) -> None:
        if (logits := self._logits) is not None:
            temperatures = logits.new_full((len(logits),), self._parameters["temperature"])
            self._entries.append(score(logits, temperatures, sequences[:, self._length]))
        self._logits = None

    def _source(self, parameter: str) -> Source | None:
        if parameter == "temperature" and not self._config.do_sample:
            return self._arguments.source("do_sample")
        return self._arguments.source(*_SET_BY.get(parameter, (parameter,)))


def _may_hold_credential(generation: LiveGeneration) -> bool:
    """A fingerprint's ids would spell out what was struck. A failed call's output is unknown."""
    texts = [generation.given_prompt, *(text for text, _ in generation.outputs.values())]
    return not generation.outputs or any(isinstance(t, str) and strike(t) != t for t in texts)


def _choice(id_: str, output: GeneratedRow, entries: Any, batch_size: int) -> ChoiceRecord:
    return ChoiceRecord(
        id=id_,
        finish_reason=output.finish_reason,
        stopped_by="token" if output.has_end_token else None,
        stop_id=output.ids[-1] if output.has_end_token else None,
        output_tokens=len(output.ids),
        batch_size=batch_size,
        tokens=ChoiceTokens(output.ids, entries[: len(output.ids)].tobytes()),
    )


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


def _served(model: Any, tokenizer: Any) -> ServedModel:
    info = transformers_info(model)
    server = Server(
        "transformers",
        sys.modules["transformers"].__version__,
        model=info.checkpoint,
        dtype=info.dtype,
        quantization=info.quantization,
    )
    config = model.config.to_dict() | {"_attn_implementation": model.config._attn_implementation}
    configs = json.dumps([config, model.generation_config.to_diff_dict()], default=str)
    return _cached(server, tokenizer, configs)


@lru_cache(maxsize=4)
def _cached(server: Server, tokenizer: Any, configs: str) -> ServedModel:
    return ServedModel(server, tokenizer, *json.loads(configs))
