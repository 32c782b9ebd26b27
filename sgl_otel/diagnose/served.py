"""Inside a server: completes a request's record, runs the cheap checks, and writes both."""

import hashlib
import json
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from sgl_otel._core.guard import contained
from sgl_otel._core.names import diagnose as names
from sgl_otel.diagnose import stages, storage
from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.findings import first_fault
from sgl_otel.diagnose.record import (
    ChoiceText,
    Delivered,
    Files,
    Record,
    RequestText,
    Server,
    ServerFinding,
)
from sgl_otel.diagnose.stages.stop import CALLERS_STOP, HUNG_UP
from sgl_otel.diagnose.templates import jinja
from sgl_otel.spans.span import RecordingSpan

_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_CHECKS = [
    (name, import_module(f"{stages.__name__}.{name}").check) for name in stages.NEED_NO_MODEL
]
_NOT_MARKED = (CALLERS_STOP, HUNG_UP, "refused", "failed")
"""`why` names these too, but the first two are ordinary traffic, and the others have a status."""
_MAX_TEMPLATES = 16


class ServedModel:
    """One for each process. Making it hashes the tokenizer, so do that off a request's path."""

    def __init__(
        self,
        server: Server,
        tokenizer: Any,
        config: dict[str, Any],
        generation_config: dict[str, Any],
    ) -> None:
        """`tokenizer` is the engine's own, with transformers' methods, or None."""
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        self._special = {token: text for text, token in added.items()}
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        source = backend.to_str() if hasattr(backend, "to_str") else None
        parts = json.loads(source) if source else {}
        pipeline = {key: _without_tables(parts[key]) for key in _PIPELINE if key in parts}
        variables = getattr(tokenizer, "special_tokens_map", {})
        tokens = {name: text for name, text in variables.items() if isinstance(text, str)}
        self._files = Files(None, tokens, config, generation_config, pipeline)
        self._decode = _decoder(tokenizer, backend, pipeline)
        self._inquiry = Inquiry(run_template=jinja.run)  # The engine runs these templates anyway.
        self._by_template: dict[str | None, tuple[Files, str | None, set[int]]] = {}
        self.server = replace(
            server,
            model_type=config.get("model_type"),
            vocabulary_size=(config.get("text_config") or config).get("vocab_size"),
            bos_id=getattr(tokenizer, "bos_token_id", None),
            eos_id=getattr(tokenizer, "eos_token_id", None),
            tokenizer_digest=source and _digest(source),
            config_digest=_digest(json.dumps(_settings(config), sort_keys=True, default=str)),
        )

    @contained
    def finish(
        self,
        span: RecordingSpan,
        records: Sequence[Record],
        template: str | None,
        *,
        with_content: bool,
    ) -> None:
        """Call it off the request's path, before the request's span ends.

        `template` is the Jinja source that rendered this request, if one did. Each record's
        `text.prompt` is afterwards the prompt as the model got it.
        """
        files, digest, markers = self._for_template(template)
        for record in records:
            record.server, record.files, record.template_digest = self.server, files, digest
            self._derive(record, markers)
            self._check(record)
        found = next((each.finding for each in records if each.finding), None)
        if found and found.kind not in _NOT_MARKED:
            span.set({names.CAUSE_STAGE: found.stage, names.CAUSE_KIND: found.kind})
        storage.write(span, records, with_content=with_content)

    def _for_template(self, source: str | None) -> tuple[Files, str | None, set[int]]:
        if source not in self._by_template:
            if len(self._by_template) >= _MAX_TEMPLATES:  # A request may bring its own.
                self._by_template.clear()
                self._inquiry.cache.clear()
            used = f"{source} {' '.join(self._files.template_tokens.values())}"
            markers = {token for token, text in self._special.items() if text in used}
            files = replace(self._files, template=source)
            self._by_template[source] = files, source and _digest(source), markers
        return self._by_template[source]

    def _derive(self, record: Record, markers: set[int]) -> None:
        text = record.text = record.text or RequestText()
        seen = markers.union(record.end_ids)
        for choice in record.choices:
            choice.text = choice.text or ChoiceText()
            if reply := choice.text.reply:
                sizes = len(reply.content), len(reply.reasoning), len(reply.tool_calls)
                choice.delivered = Delivered(*sizes)
            if choice.tokens:
                seen.update(choice.tokens.ids)
                choice.text.spelled = self._spell(choice.tokens.ids)
            if choice.stop_id is not None and self._special:
                ends_grammar = record.grammar and choice.stop_id not in record.end_ids
                is_marker = self._special.get(choice.stop_id, "").strip()
                choice.stop_is_word = not (ends_grammar or is_marker)
        if record.tokens:
            seen.update(record.tokens.prompt)
            special = sorted(seen & self._special.keys())
            record.tokens.special = {token: self._special[token] for token in special}
            if record.tokens.prompt:
                text.prompt = self._spell(record.tokens.prompt)

    @contained
    def _check(self, record: Record) -> None:
        cases = [Case(record, at, None, self._inquiry) for at in range(len(record.choices) or 1)]
        cause = first_fault(
            ((stage, case.index), finding)
            for stage, check in _CHECKS
            if stages.passes_through(record, stage)
            for case in (cases[:1] if stage in stages.BEFORE_OUTPUT else cases)
            if (finding := check(case))
        )
        if cause:
            (stage, choice), found = cause
            record.finding = ServerFinding(
                stage, found.kind or stage, choice, found.message, found.token
            )
        record.checked = True

    def _spell(self, ids: list[int]) -> str | None:
        try:
            return self._decode(ids)
        except Exception:  # The server has no tokenizer, or the client's ids are not tokens.
            return None


def _decoder(
    tokenizer: Any, backend: Any, pipeline: dict[str, Any]
) -> Callable[[list[int]], str | None]:
    """A byte-level vocabulary spells one text, whatever decoder the served files name."""
    decoder = pipeline.get("decoder")
    is_byte_level = "ByteLevel" in str(pipeline.get("pre_tokenizer"))
    if is_byte_level and not (isinstance(decoder, dict) and decoder.get("type") == "ByteLevel"):
        from tokenizers.decoders import ByteLevel

        return lambda ids: str(
            ByteLevel().decode([backend.id_to_token(each) or "" for each in ids])
        )
    if pipeline:
        return lambda ids: str(backend.decode(ids, skip_special_tokens=False))
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}

    def decode(ids: list[int]) -> str | None:
        text = str(tokenizer.decode(ids, **options))
        return (
            None if "▁" in text else text
        )  # Mistral's own tokenizer gives SentencePiece's pieces.

    return decode


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Replicas that load one model from different folders get one digest."""
    return {key: value for key, value in config.items() if not key.startswith("_")}


def _without_tables(part: Any) -> Any:
    """SentencePiece's normalizer holds a table of 300 KB."""
    text = json.dumps(part, sort_keys=True)
    return part if len(text) < 4000 else _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
