"""The generations of one `generate` call."""

import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from sgl_otel._core.environment import env, env_flag
from sgl_otel._core.guard import contained, warn_once
from sgl_otel._core.names import clients, genai
from sgl_otel.integrations.parameters import record_parameters, token_ids_as_text
from sgl_otel.integrations.transformers.arguments import GenerateArguments
from sgl_otel.integrations.transformers.tokenizers import find_tokenizer
from sgl_otel.spans import contexts
from sgl_otel.spans.generations import BATCH_KEY, LiveGeneration, start_generation
from sgl_otel.spans.regions import region_name, start_region
from sgl_otel.spans.span import OFF

if TYPE_CHECKING:
    from sgl_otel.integrations.transformers.generate_record import GenerateRecord

CALL_KEY = contexts.create_key("sgl_otel.generate_call")

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_PARAMETERS = (
    *("max_new_tokens", "min_new_tokens", "stop_strings", "num_return_sequences", "do_sample"),
    *("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"),
)


class GenerateCall:
    def __init__(self, arguments: GenerateArguments, parent: Context) -> None:
        self._arguments, model = arguments, arguments.model
        self._tokenizer: Any = None
        inputs = arguments.first("input_ids", "inputs", "inputs_embeds", model.main_input_name)
        rows = 1 if inputs is None or inputs.ndim < 2 else max(len(inputs), 1)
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
        self._record: GenerateRecord | None = None
        self._stops: list[tuple[int, Any]] = []
        """After each step of a batch: the rows' length, and which of them are finished."""
        if self._is_recording:
            self.context = contexts.set_value(CALL_KEY, self, self.context)
            self._record_prompts()
            self._start_record()

    def tapping(self) -> AbstractContextManager[None]:
        return (self._record and self._record.tapping()) or nullcontext()

    def note_processors(self, model: Any, config: Any, processors: list[Any]) -> None:
        if self._record is not None:
            self._record.attach(model, config, processors)

    @contained
    def note_finished(self, sequences: Any, is_finished: Any) -> None:
        if len(sequences) > 1 and not self._arguments.has_beams:
            self._stops.append((sequences.shape[1], is_finished))

    @contained
    def first_token(self) -> None:
        for generation in self._rows:
            generation.chunk("")

    @contained
    def complete(self, output: Any) -> None:
        if not self._is_recording:
            return
        whole = getattr(output, "sequences", output)
        arguments, rows = self._arguments, self._without_padding(whole.tolist())
        if self._record is not None:
            self._record.write(self._prompts, whole, rows, self._tokenizer)
        start, limit = arguments.prefix_length, arguments.max_tokens
        outputs = [arguments.generated(ids[start:], limit) for ids in rows]
        count = len(outputs) // len(self._rows)
        for row, generation in enumerate(self._rows):
            choices = outputs[row * count : (row + 1) * count]
            for index, choice in enumerate(choices):
                ids = choice.ids[:-1] if choice.has_end_token else choice.ids
                generation.token_ids[index] = ids
                text = self._text(generation, ids, special=False)
                generation.completion(text, choice.finish_reason, index)
            generation.usage(output_tokens=sum(len(choice.ids) for choice in choices))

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
    def _start_record(self) -> None:
        if _is_flight_mode() and not self._arguments.model.config.is_encoder_decoder:
            from sgl_otel.integrations.transformers.generate_record import GenerateRecord

            self._record = GenerateRecord(self._arguments, self._rows)

    @contained
    def _record_prompts(self) -> None:
        arguments, given = self._arguments, self._arguments.given
        names = _PARAMETERS + (_SAMPLING if arguments.setting("do_sample") else ())
        parameters = {name: arguments.setting(name) for name in names}
        parameters["stream"] = given.get("streamer") is not None
        for generation in self._rows:
            record_parameters(generation.span, parameters)
        grid, mask = arguments.token_ids, given.get("attention_mask")
        rows = [] if grid is None else grid.tolist()
        if self._rows[0].span.wants_content:
            self._tokenizer = find_tokenizer(arguments.model, given, rows[0] if rows else [])
        if rows and mask is not None and mask.shape == grid.shape:
            pairs = map(zip, rows, mask.tolist())
            rows = [[token for token, is_seen in pair if is_seen] for pair in pairs]
        self._prompts = rows
        for generation, ids in zip(self._rows, rows, strict=False):
            generation.usage(input_tokens=len(ids))
            if (text := self._text(generation, ids, special=True)) is not None:
                generation.prompt(text)

    def _without_padding(self, rows: list[list[int]]) -> list[list[int]]:
        """A finished row is padded while the others go on, often with the end token.

        Only the stopping criteria tell that apart from a model that writes the same token itself.
        """
        padding, ends = self._arguments.setting("pad_token_id"), self._arguments.end_ids
        for length, is_finished in self._stops:
            for ids in compress(rows, is_finished.tolist()):
                if {padding, *ends}.issuperset(ids[length:]):
                    del ids[length:]
        if self._arguments.has_beams and padding not in ends:
            for ids in rows:
                while len(ids) > self._arguments.prefix_length and ids[-1] == padding:
                    ids.pop()
        return rows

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


def _is_flight_mode() -> bool:
    """Importing `gdebug` turns dumps on, so two variables are enough. Only flight mode wants it."""
    is_asked = (env("SGLANG_GRAPH_DEBUG_MODE") or "").lower() == "flight"
    if "sgl_otel.graph.gdebug" in sys.modules or (is_asked and env_flag("SGLANG_GRAPH_DEBUG")):
        from sgl_otel.graph import batch, gdebug

        return gdebug.enabled() and batch.is_flight_mode()
    return False
