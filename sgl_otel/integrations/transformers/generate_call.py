"""The generations of one `generate` call."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from sgl_otel._core.guard import contained, warn_once
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.parameters import record_parameters, token_ids_as_text
from sgl_otel.integrations.transformers.generate_record import RECORD_KEY, GenerateRecord
from sgl_otel.integrations.transformers.tokenizers import find_tokenizer
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import BATCH_KEY, LiveGeneration, start_generation
from sgl_otel.spans.regions import region_name, start_region
from sgl_otel.spans.span import OFF

_DEFAULT_NEW_TOKENS = 20
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_PARAMETERS = (
    *("max_new_tokens", "min_new_tokens", "stop_strings", "num_return_sequences", "do_sample"),
    *("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"),
)


class GenerateCall:
    def __init__(self, model: Any, given: Mapping[str, Any], parent: Context) -> None:
        self._model = model
        self._given = given
        self._tokenizer: Any = None
        self._ids = self._first("input_ids", "inputs")
        inputs = self._first("input_ids", "inputs", "inputs_embeds", model.main_input_name)
        rows = 1 if inputs is None or inputs.ndim < 2 else max(len(inputs), 1)
        if self._ids is not None and (self._ids.ndim != 2 or self._ids.is_floating_point()):
            self._ids = None
        name = getattr(model, "name_or_path", "") or type(model).__name__
        self._region = OFF
        if region_name(parent) is None:
            self._region = start_region(f"{genai.TEXT_COMPLETION} {name}", parent=parent)
            parent = self._region.context
        self._rows = [
            start_generation(
                None,
                model=name,
                provider="transformers",
                attributes={clients.BATCH_INDEX: row if rows > 1 else None},
                parent=parent,
                kind=SpanKind.INTERNAL,
            )
            for row in range(rows)
        ]
        # What happens once for the whole batch, such as a graph's step, goes below its first row.
        self.context = contexts.set_value(BATCH_KEY, self._rows, self._rows[0].span.context)
        self._is_recording = self._rows[0].span.recording
        self._prompts: list[list[int]] = []
        self._record = GenerateRecord(model, given)
        if self._is_recording:
            self.context = contexts.set_value(RECORD_KEY, self._record, self.context)
            self._record_prompts()

    @contained
    def first_token(self) -> None:
        for generation in self._rows:
            generation.chunk("")

    @contained
    def complete(self, output: Any) -> None:
        if not self._is_recording:
            return
        whole = getattr(output, "sequences", output)
        self._record.write(self._rows, self._prompts, whole, self._tokenizer)
        sequences = whole[:, self._prefix_length() :].tolist()
        choices = len(sequences) // len(self._rows)
        for row, generation in enumerate(self._rows):
            made = [self._cut(ids) for ids in sequences[row * choices : (row + 1) * choices]]
            for index, (ids, _, reason) in enumerate(made):
                generation.token_ids[index] = ids
                generation.completion(self._text(generation, ids, special=False), reason, index)
            generation.usage(output_tokens=sum(count for _, count, _ in made))

    @contained
    def fail(self, error: BaseException) -> None:
        for span in (self._region, *(generation.span for generation in self._rows)):
            span.fail(error)

    @contained
    def end(self) -> None:
        for generation in self._rows:
            generation.end()
        self._region.end()

    @contained
    def _record_prompts(self) -> None:
        names = _PARAMETERS + (_SAMPLING if self._setting("do_sample") else ())
        parameters = {name: self._setting(name) for name in names}
        parameters["stream"] = self._given.get("streamer") is not None
        for generation in self._rows:
            record_parameters(generation.span, parameters)
        rows = [] if self._ids is None else self._ids.tolist()
        if self._rows[0].span.wants_content:
            self._tokenizer = find_tokenizer(self._model, self._given, rows[0] if rows else [])
        mask = self._given.get("attention_mask")
        if rows and mask is not None and mask.shape == self._ids.shape:
            pairs = map(zip, rows, mask.tolist())
            rows = [[token for token, is_seen in pair if is_seen] for pair in pairs]
        self._prompts = rows
        for generation, ids in zip(self._rows, rows, strict=False):
            generation.usage(input_tokens=len(ids))
            if (text := self._text(generation, ids, special=True)) is not None:
                generation.prompt(text)

    def _text(self, generation: LiveGeneration, ids: list[int], *, special: bool) -> str | None:
        span = generation.span
        if not span.wants_content:
            return None
        if self._tokenizer is not None:
            text: str = self._tokenizer.decode(
                ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
            return text
        warn_once(
            "no tokenizer",
            "no tokenizer was found for this model, so its text is recorded as token ids: "
            "pass tokenizer= to generate()",
        )
        return token_ids_as_text(span, ids)

    def _prefix_length(self) -> int:
        """How many tokens of each output row were not generated."""
        if self._model.config.is_encoder_decoder:
            forced = self._given.get("decoder_input_ids")
            if forced is None:
                return 1
            start = self._setting("decoder_start_token_id")
            return int(forced.shape[-1]) + bool((forced[:, 0] != start).all())
        if self._ids is None:
            return int(self._given.get("inputs_embeds") is None)
        return int(self._ids.shape[-1])

    def _cut(self, ids: list[int]) -> tuple[list[int], int, str]:
        """A row without its end token and padding, how many tokens it took, and why it ended."""
        ends = self._setting("eos_token_id")
        ends = ends.tolist() if hasattr(ends, "tolist") else ends
        ends = set(ends) if isinstance(ends, list | tuple) else {ends}
        for position, token in enumerate(ids):
            if token in ends:
                return ids[:position], position + 1, "stop"
        padding = self._setting("pad_token_id")
        while ids and ids[-1] == padding:
            ids = ids[:-1]
        limit = self._setting("max_new_tokens")
        if limit is None:
            total = self._setting("max_length")
            limit = _DEFAULT_NEW_TOKENS if total is None else total - self._prefix_length()
        return ids, len(ids), "length" if len(ids) >= limit else "stop"

    def _first(self, *names: str) -> Any:
        return next((self._given[n] for n in names if self._given.get(n) is not None), None)

    def _setting(self, name: str) -> Any:
        """As `generate` resolves it: the argument, the given configuration, then the model's."""
        configurations = (self._given.get("generation_config"), self._model.generation_config)
        found = (self._given.get(name), *(getattr(c, name, None) for c in configurations))
        return next((value for value in found if value is not None), None)
