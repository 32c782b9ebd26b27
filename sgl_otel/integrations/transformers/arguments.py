"""The arguments of one `generate` call, and what they say about its output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class GeneratedRow:
    ids: list[int]
    """With its end token."""
    finish_reason: Literal["stop", "length"]
    has_end_token: bool = False


@dataclass(frozen=True)
class GenerateArguments:
    model: Any
    given: Mapping[str, Any]

    def first(self, *names: str) -> Any:
        return next((self.given[n] for n in names if self.given.get(n) is not None), None)

    def setting(self, name: str) -> Any:
        """As `generate` resolves it: the argument, the given configuration, then the model's."""
        configured = getattr(self.given.get("generation_config"), name, None)
        if configured is None:
            configured = getattr(self.model.generation_config, name, None)
        return self.given.get(name, configured)

    def source(self, *names: str) -> Literal["request", "model"] | None:
        """Who set one of these."""
        config = self.given.get("generation_config")
        if any(self.given.get(name, getattr(config, name, None)) is not None for name in names):
            return "request"
        return "model" if any(self.setting(name) is not None for name in names) else None

    @property
    def token_ids(self) -> Any:
        """The prompts as `[batch, tokens]`, or None if they are not text."""
        ids = self.first("input_ids", "inputs")
        return None if ids is None or ids.ndim != 2 or ids.is_floating_point() else ids

    @property
    def end_ids(self) -> list[int]:
        ends = self.setting("eos_token_id")
        ends = ends.tolist() if hasattr(ends, "tolist") else ends
        return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]

    @property
    def prefix_length(self) -> int:
        """How many tokens of each output row were not generated."""
        if self.model.config.is_encoder_decoder:
            forced = self.given.get("decoder_input_ids")
            if forced is None:
                return 1
            start = self.setting("decoder_start_token_id")
            return int(forced.shape[-1]) + bool((forced[:, 0] != start).all())
        if self.token_ids is None:
            return int(self.given.get("inputs_embeds") is None)
        return int(self.token_ids.shape[-1])

    @property
    def max_tokens(self) -> int:
        if (limit := self.setting("max_new_tokens")) is not None:
            return int(limit)
        total = self.setting("max_length")
        return _DEFAULT_NEW_TOKENS if total is None else total - self.prefix_length

    @property
    def has_beams(self) -> bool:
        return (self.setting("num_beams") or 1) > 1

    def generated(self, ids: list[int], max_tokens: int) -> GeneratedRow:
        """A row's generated ids, up to its end token."""
        ends = self.end_ids
        if (end := next((at for at, token in enumerate(ids) if token in ends), None)) is not None:
            return GeneratedRow(ids[: end + 1], "stop", has_end_token=True)
        return GeneratedRow(ids, "length" if len(ids) >= max_tokens else "stop")
