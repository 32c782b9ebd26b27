"""llguidance: a parser that works out each mask when it is asked for.

Where the grammar forces the next bytes, llguidance's mask holds one tokenization of them, though it
accepts any. Ours must hold them all. A Lark grammar can turn forcing off, but reading one takes as
long as compiling a typical schema. So where it can, `ParserState` completes those masks itself.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any

import msgspec
from llguidance import LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance._lib import LLMatcher  # The public name may be our hook, which traces others.

from sgl_otel.grammar.compiled import CompileOptions
from sgl_otel.grammar.tokens import TokenTable
from sgl_otel.schema.errors import GrammarError, excerpt
from sgl_otel.schema.nodes import Node

# The defaults refuse, in mid-output, objects with a few hundred optional properties. Verbose
# errors would quote the output.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)

# llguidance wraps an error message in a position and a listing of our generated grammar.
_WRAPPING = re.compile(r"^(at \S+ )?failed to compile JSON schema: |\n +\d+ \| .*", re.DOTALL)
_NO_FORCING = '%llguidance {"no_forcing": true}'
_MOST_FORCED = 1000


def may_force(nodes: list[Node], options: CompileOptions) -> bool:
    """Whether forcing can stay on. For a mask, llguidance then writes out all that is forced.

    An optional space ends a forced run. Without one, a count or a recursive array can force
    gigabytes. And only Lark can put a space first.
    """
    if options.compact or options.leading_space:
        return False
    keywords = set().union(*[node.rules for node in nodes])
    if {"minItems", "$ref"} <= keywords:
        return False
    return all(node.rules.get("minLength", 0) <= _MOST_FORCED for node in nodes)


def write_grammar(
    options: CompileOptions, unicode_escapes: bool, forcing: bool, schema: dict[str, Any]
) -> str:
    space = "" if options.compact else " ?"
    spelling: dict[str, Any] = {
        "whitespace_flexible": False,
        "item_separator": "," + space,
        "key_separator": ":" + space,
    }
    if not unicode_escapes:
        spelling["json_allowed_escapes"] = 'nrbtf\\"'
    text = msgspec.json.encode(schema | {"x-guidance": spelling}).decode()
    if forcing:
        return f'{{"grammars":[{{"json_schema":{text}}}]}}'
    first = '" "?' if options.leading_space else ""
    return f"{_NO_FORCING}\nstart: {first} value\nvalue: %json {text}"


def refusal(grammar: str) -> str | None:
    """Builds a parser, as the host will, but for single bytes."""
    matcher = _byte_matcher(grammar)
    return _WRAPPING.sub("", matcher.get_error()) if matcher.is_error() else None


@cache
def can_forbid_escaped_keys() -> bool:
    """Older releases apply `json_allowed_escapes` to values only."""
    schema = {"properties": {"a": False}, "x-guidance": {"json_allowed_escapes": "n"}}
    matcher, text = _byte_matcher(LLMatcher.grammar_from_json_schema(schema)), rb'{"\u'
    return not matcher.is_error() and matcher.validate_tokens(list(text)) < len(text)


def _byte_matcher(grammar: str) -> Any:
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)


@cache
def _byte_tokenizer() -> Any:
    return LLTokenizer("byte")


@lru_cache(maxsize=4096)
def accepts_pattern(pattern: str) -> bool:
    said = refusal(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern}))
    return said is None or said.startswith("Unsatisfiable")


class _TokenSource:
    """What llguidance's TokenizerWrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, table: TokenTable, eos: int) -> None:
        self.eos_token_id, self._table = eos, table
        # llguidance marks special tokens with the byte 0xFF, which UTF-8 never holds.
        self.special_token_ids = [i for i, token in enumerate(table.pieces) if token[:1] in b"\xff"]
        self.tokens = list(table.pieces)
        for number in self.special_token_ids:
            self.tokens[number] = b"<[%d]>" % number

    def __call__(self, text: bytes) -> list[int]:
        """It is asked for forced text alone, and needs an answer only where that is one token."""
        prefixes, _ = _tokens_along(self._table, text)
        return [token for token in prefixes[-1:] if self.tokens[token] == text]


def make_tokenizer(table: TokenTable, eos: int) -> Any:
    return LLTokenizer(TokenizerWrapper(_TokenSource(table, eos)))


class LlguidanceParser:
    def __init__(self, grammar: str, tokenizer: Any, table: TokenTable) -> None:
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        if self._start.is_error():
            raise _gave_up(self._start)
        self.table, self.forces = table, not grammar.startswith(_NO_FORCING)
        self.mask_bytes = (len(table.pieces) + 31) // 32 * 4

    def start(self) -> ParserState:
        return ParserState(self, self._start.deep_copy())


class ParserState:
    def __init__(self, parser: LlguidanceParser, matcher: Any) -> None:
        self._parser, self._matcher = parser, matcher

    def advance(self, token: int) -> bool:
        # `consume_token` would leave the matcher unusable after a token that does not fit.
        if self._matcher.try_consume_tokens([token]):
            return True
        if self._matcher.is_error():
            raise _gave_up(self._matcher)
        return False

    def rollback(self, count: int) -> None:
        if not self._matcher.rollback(count):
            raise _gave_up(self._matcher)

    def accepting(self) -> bool:
        return bool(self._matcher.is_accepting())

    def exhausted(self) -> bool:
        return bool(self._matcher.is_stopped())

    def forced(self) -> bytes:
        return bytes(self._matcher.compute_ff_bytes())

    def write_mask(self, mask: Any) -> None:
        forced = self._matcher.compute_ff_bytes() if self._parser.forces else b""
        table = self._parser.table
        allowed, to_try = (
            _tokens_along(table, forced[: table.longest + 1]) if forced else ((), None)
        )
        if to_try is None:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, self._parser.mask_bytes)
        else:
            mask.fill(0)
            allowed += tuple(token for token in to_try if self._matcher.validate_tokens([token]))
        if allowed:
            octets = mask.data.cast("B")
            for token in allowed:
                octets[token >> 3] |= 1 << (token & 7)
        if self._matcher.is_error():
            raise _gave_up(self._matcher)


@lru_cache(maxsize=4096)
def _tokens_along(table: TokenTable, forced: bytes) -> tuple[tuple[int, ...], list[int] | None]:
    """The tokens that spell the start of forced text, and those that spell all of it and more.

    Thousands of the latter may extend a text that is one short token. They are then None, and left
    to llguidance, which finds those that fit, since it never forces a token that could be longer.
    """
    prefixes, longer = table.prefixes(forced), table.extensions(forced)
    is_token = forced.isascii() and prefixes and table.pieces[prefixes[-1]] == forced
    return tuple(prefixes), None if is_token and longer else longer


def _gave_up(matcher: Any) -> GrammarError:
    said = excerpt(matcher.get_error().partition("\n")[0], 200)
    return GrammarError(f"llguidance gave up ({said}). Simplify the schema.", kind="engine")
