"""The exact bytes of every token of a Hugging Face fast tokenizer."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from sgl_otel.grammar.tokens import TokenTable
from sgl_otel.schema.errors import GrammarError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_by_tokenizer: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()
_by_digest: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Built once for all tokenizers with the same tokens, and again if tokens are added."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise _unusable(
            f"Expected a Hugging Face fast tokenizer, not {type(tokenizer).__name__}. "
            "Pass the result of transformers.AutoTokenizer.from_pretrained(name)."
        )
    eos = tokenizer.eos_token_id
    if eos is None:
        raise _unusable("The tokenizer has no end token. Set tokenizer.eos_token.")
    known = _by_tokenizer.get(tokenizer)
    if known is None or known.eos != eos or backend.id_to_token(known.size) is not None:
        fresh = Vocabulary(backend, eos, tokenizer.all_special_ids)
        known = _by_tokenizer[tokenizer] = _by_digest.setdefault(fresh.digest, fresh)
    return known


class Vocabulary:
    """All but the digest is lazy, since a hit in the disk cache needs nothing else."""

    def __init__(self, backend: Any, eos: int, special_ids: list[int]) -> None:
        added = backend.get_added_tokens_decoder()
        self.eos = eos
        self.size: int = max(backend.get_vocab_size(False) - 1, eos, *added) + 1
        while backend.id_to_token(self.size) is not None:
            self.size += 1
        self._backend = backend
        self._pieces: list[str | None] = list(map(backend.id_to_token, range(self.size)))
        self._special = {eos, *special_ids, *(i for i, token in added.items() if token.special)}
        state = backend.decoder.__getstate__() if backend.decoder else b"{}"
        decoders = list(_flattened(json.loads(state)))
        self._decode = _decoder(decoders)
        # SentencePiece starts a text with a space, and takes it off again in decoding.
        self.leading_space = any(step["type"] in ("Metaspace", "Strip") for step in decoders)
        pieces = "\0".join([piece or "" for piece in self._pieces])
        identity = json.dumps([eos, sorted(self._special), decoders], sort_keys=True)
        self.digest = hashlib.sha256((identity + pieces).encode()).hexdigest()

    @cached_property
    def table(self) -> TokenTable:
        special, decode = self._special, self._decode
        pieces = enumerate(self._pieces)
        return TokenTable(
            [decode(piece) if piece and i not in special else b"" for i, piece in pieces]
        )

    @property
    def tokens(self) -> list[bytes]:
        return self.table.pieces

    @cached_property
    def tokens_with_special(self) -> list[bytes]:
        """Each token's bytes, where a special token is its own name, such as `</think>`."""
        pairs = zip(self.tokens, self._pieces, strict=True)
        return [token or (piece or "").encode() for token, piece in pairs]

    def text(self, ids: Iterable[int]) -> str:
        tokens = self.tokens
        return b"".join(tokens[i] for i in ids if 0 <= i < self.size).decode(errors="replace")

    @cached_property
    def for_llguidance(self) -> Any:
        from sgl_otel.grammar.engines.llguidance import make_tokenizer

        return make_tokenizer(self.table, self.eos)

    def spell(self, text: bytes) -> list[int]:
        """Tokens for exactly this text (or the start of it), the tokenizer's own if possible."""
        # After a newline, SentencePiece adds no space of its own.
        for lead in ("", "\n"):
            ids = self._backend.encode(lead + text.decode(), add_special_tokens=False).ids
            spelt = [self.tokens[i] if i < self.size else b"" for i in ids]
            for skipped in range(3):
                if all(spelt[skipped:]) and b"".join(spelt[skipped:]) == text:
                    return list(ids[skipped:])
        longest_first = []
        while fitting := self.table.prefixes(text):
            longest_first.append(fitting[-1])
            text = text[len(self.tokens[fitting[-1]]) :]
        return longest_first


def _flattened(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for step in decoder.get("decoders", ()):
        yield from _flattened(step)
    if "type" in decoder:
        yield decoder


def _decoder(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _from_byte_level
    spaces = [step["replacement"] for step in steps if step["type"] == "Metaspace"]
    spaces += [
        step["pattern"].get("String")
        for step in steps
        if step.get("content") == " " and step["type"] == "Replace"
    ]
    if not any(spaces) and "ByteFallback" not in kinds:
        raise _unusable(
            f"The tokenizer's decoder ({', '.join(sorted(kinds)) or 'none'}) does not give each "
            "token fixed bytes. Use a byte-level or SentencePiece tokenizer."
        )
    space = next(filter(None, spaces), " ")
    has_bytes = "ByteFallback" in kinds

    def from_sentencepiece(piece: str) -> bytes:
        if has_bytes and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(space, " ").encode()

    return from_sentencepiece


def _byte_level_alphabet() -> list[int]:
    """Printable bytes stand for themselves, and the others take code points from 256 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = [byte for byte in range(256) if byte not in printable]
    # An unprintable character that appears as itself marks a token outside the alphabet.
    return [byte if byte in printable else 0xFFFD for byte in range(256)] + others


_BYTE_LEVEL = _byte_level_alphabet()


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()  # an added token, which is kept as plain text


def _unusable(message: str) -> GrammarError:
    return GrammarError(message, kind="tokenizer")
