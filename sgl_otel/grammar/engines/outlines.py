"""outlines: a regex, then an index of the tokens that each of its states allows.

The regex is wrapped in a NUL byte at each end, with the end token standing for NUL. Unwrapped,
outlines stops at the first match (`1|12` rejects 12) and blows up on a top-level `maxLength`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from outlines_core import Guide, Index, Vocabulary
from outlines_core.json_schema import STRING_INNER, build_regex_from_schema

from sgl_otel.grammar.compiled import CompileOptions
from sgl_otel.schema.errors import GrammarError, excerpt

# Stands where outlines allows whitespace. No literal can hold it, since JSON escapes it.
_GAP = "\x01"
_SEPARATOR = re.compile(f"{_GAP}[:,]{_GAP}?|,{_GAP}")
# outlines' own string has no way to write most control characters, nor U+007F to U+009F.
_CHARACTER = r'([^"\\\x00-\x1F]|\\["\\/bfnrt]|\\u00[01][0-9a-fA-F])'
_NUL = 0


def build_regex(schema: dict[str, Any], options: CompileOptions) -> str:
    try:
        regex: str = build_regex_from_schema(json.dumps(schema), _GAP)
    except (TypeError, ValueError) as error:
        raise _refused(error) from None
    space = "" if options.compact else " ?"
    regex = _SEPARATOR.sub(lambda found: found[0].strip(_GAP) + space, regex)
    regex = regex.replace(_GAP, "").replace(STRING_INNER, _CHARACTER)
    return rf"\x00{' ?' * options.leading_space}(?:{regex})\x00"


def build_indexes(regex: str, tokens: Sequence[bytes], eos: int) -> tuple[bytes, bytes]:
    """The index over tokens, and one over single bytes that has the same states."""
    ids: dict[bytes, list[int]] = {b"\0": [eos]}
    for number, token in enumerate(tokens):
        if token and _NUL not in token:
            ids.setdefault(token, []).append(number)
    single = {bytes([byte]): [byte] for byte in range(256)}
    try:
        by_token = Index(regex, Vocabulary(len(tokens), ids))
        by_byte = Index(regex, Vocabulary(256, single))
    except ValueError as error:
        raise _refused(error) from None
    return bytes(by_token.__reduce__()[1][0]), bytes(by_byte.__reduce__()[1][0])


def _refused(error: Exception) -> GrammarError:
    return GrammarError(f"outlines refused the schema: {excerpt(str(error), 200)}", kind="engine")


class TokenIndex:
    def __init__(self, parts: Sequence[bytes], eos: int) -> None:
        self.by_token, self.by_byte = map(Index.from_binary, parts)
        self.eos = eos

    def start(self) -> IndexState:
        return IndexState(self)


class IndexState:
    def __init__(self, automaton: TokenIndex) -> None:
        self._by_token, self._by_byte = automaton.by_token, automaton.by_byte
        self._guide = Guide(automaton.by_token, 1)
        self._guide.advance(automaton.eos, False)

    def advance(self, token: int) -> bool:
        if self._by_token.get_next_state(self._guide.get_state(), token) is None:
            return False
        self._guide.advance(token, False)
        return True

    def rollback(self, count: int) -> None:
        """One token at most. Only the server takes back more, and it uses llguidance."""
        self._guide.rollback_state(count)

    def accepting(self) -> bool:
        return self._by_byte.get_next_state(self._guide.get_state(), _NUL) is not None

    def exhausted(self) -> bool:
        return bool(self._by_byte.get_allowed_tokens(self._guide.get_state()) == [_NUL])

    def forced(self) -> bytes:
        state, run = self._guide.get_state(), bytearray()
        while len(exits := self._by_byte.get_allowed_tokens(state)) == 1 and exits != [_NUL]:
            run += bytes(exits)
            state = self._by_byte.get_next_state(state, exits[0])
        return bytes(run)

    def write_mask(self, mask: Any) -> None:
        # The spare bit is for outlines' own end token, which is numbered after the last of ours.
        self._guide.write_mask_into(mask.ctypes.data, len(mask), 4)
