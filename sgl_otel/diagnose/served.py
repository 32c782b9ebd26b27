"""Inside a server: completes a request's record, runs the cheap checks, and writes both."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from sgl_otel._core.guard import contained
from sgl_otel.diagnose import storage
from sgl_otel.diagnose.record import ChoiceText, Delivered, Files, Record, RequestText, Server
from sgl_otel.spans.span import RecordingSpan

_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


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
        self._tokenizer = tokenizer
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        self._special = {token: text for text, token in added.items()}
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        source = backend.to_str() if hasattr(backend, "to_str") else None
        parts = json.loads(source) if source else {}
        pipeline = {key: _without_tables(parts[key]) for key in _PIPELINE if key in parts}
        self._files = Files(config=config, generation_config=generation_config, tokenizer=pipeline)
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

        `template` is the Jinja source that rendered this request, if one did. With content, each
        record's `text.prompt` is afterwards the prompt as the model got it.
        """
        files = replace(self._files, template=template)
        for record in records:
            record.server, record.files = self.server, files
            record.template_digest = template and _template_digest(template)
            self._derive(record, with_content)
        storage.write(span, records, with_content=with_content)

    def _derive(self, record: Record, with_content: bool) -> None:
        text = record.text = record.text or RequestText()
        seen = set(record.end_ids)
        for choice in record.choices:
            choice.text = choice.text or ChoiceText()
            if reply := choice.text.reply:
                sizes = len(reply.content), len(reply.reasoning), len(reply.tool_calls)
                choice.delivered = Delivered(*sizes)
            if choice.tokens:
                seen.update(choice.tokens.ids)
                choice.text.spelled = self._spell(choice.tokens.ids)
        if record.tokens:
            seen.update(record.tokens.prompt)
            record.tokens.special = {id_: self._special[id_] for id_ in seen & self._special.keys()}
            if with_content:
                text.prompt = self._spell(record.tokens.prompt)

    def _spell(self, ids: list[int]) -> str | None:
        try:
            decode = self._tokenizer.decode
            return str(decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
        except Exception:  # The server has no tokenizer, or the client's ids are not tokens.
            return None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Replicas that load one model from different folders get one digest."""
    return {key: value for key, value in config.items() if not key.startswith("_")}


def _without_tables(part: Any) -> Any:
    """SentencePiece's normalizer holds a table of 300 KB."""
    text = json.dumps(part, sort_keys=True)
    return part if len(text) < 4000 else _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


_template_digest = lru_cache(maxsize=16)(_digest)
