"""Finds why prompts miss the server's prefix cache, and what each cause costs in tokens.

Calls are replayed in order against an ideal cache that forgets nothing. A call loses tokens in two
ways: text that an earlier prompt also had comes after the point where they part, or the server
reports fewer cached tokens than the ideal cache had. `causes` says which change is to blame.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from sgl_otel.query.calls import Call
from sgl_otel.query.messages.align import common_prefix
from sgl_otel.query.prefix.causes import Cause, of_miss, of_parting, reach
from sgl_otel.query.prefix.prompts import FlatPrompt, TokenCounts, flatten

_WINDOW_CALLS = 4000
_WINDOW_CHARACTERS = 16 << 20
"""Calls are compared within windows of this size, which bounds the memory."""
_MOST_PLACES = 1000
_FEWEST_TOKENS = 16
"""Servers cache in blocks of about this size, so a smaller loss is not reported."""
_PROBE = 32
"""Two prompts share text where this many characters in a row are equal."""
_SAME_PLACE = 200
_SHORTEST_SENTENCE = 24


@dataclass
class MissPlace:
    """The calls that lose tokens for one reason."""

    cause: Cause
    """As seen in the first of them."""
    example: tuple[str, str]
    """The span ids of an earlier call and of that first call."""
    model: str | None
    region: str | None
    calls: int = 0
    tokens: float = 0.0


class PrefixAnalysis:
    """Takes calls in about the order of time, or its reverse."""

    def __init__(self) -> None:
        self.calls = self.skipped = self.input_tokens = 0
        self.cached_tokens: int | None = None
        self.has_estimated_totals = False
        self._places: dict[Hashable, MissPlace] = {}
        self._window: list[FlatPrompt] = []
        self._characters = 0
        self._counts = TokenCounts()

    def add(self, call: Call) -> None:
        if (prompt := flatten(call, self._counts)) is None:
            self.skipped += 1
            return
        prompts = list(prompt.prompts())
        self.calls += len(prompts)
        self.input_tokens += prompt.input_tokens
        self.has_estimated_totals |= not prompt.is_counted
        if prompt.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + prompt.cached_tokens
        self._window += prompts
        self._characters += len(prompt.text)
        if len(self._window) >= _WINDOW_CALLS or self._characters >= _WINDOW_CHARACTERS:
            self._analyse_window()

    def places(self) -> list[MissPlace]:
        """The most costly first."""
        self._analyse_window()
        return sorted(self._places.values(), key=attrgetter("tokens"), reverse=True)

    def _analyse_window(self) -> None:
        window, self._window, self._characters = self._window, [], 0
        reporting = {(each.model, each.server) for each in window if each.cached_tokens is not None}
        caches: dict[Hashable, _IdealCache] = defaultdict(_IdealCache)
        for prompt in sorted(window, key=attrgetter("start_ns")):
            # SGLang leaves a count of 0 out of its reply.
            if prompt.is_counted and (prompt.model, prompt.server) in reporting:
                prompt.cached_tokens = prompt.cached_tokens or 0
            related = caches[prompt.model, prompt.is_rendered].add(prompt)
            for earlier, cause, tokens in _losses(prompt, related):
                self._count(earlier, prompt, cause, tokens)
        if len(self._places) > _MOST_PLACES:
            ranked = sorted(self._places.items(), key=lambda each: -each[1].tokens)
            self._places = dict(ranked[:_MOST_PLACES])

    def _count(self, earlier: FlatPrompt, prompt: FlatPrompt, cause: Cause, tokens: float) -> None:
        first = MissPlace(cause, (earlier.span_id, prompt.span_id), prompt.model, prompt.region)
        place = self._places.setdefault((prompt.model, cause.kind, cause.key), first)
        place.calls += 1
        place.tokens += tokens
        if (after := place.cause.after) and cause.after is not None:
            place.cause = replace(place.cause, after=after[: common_prefix(after, cause.after)])


class _IdealCache:
    def __init__(self) -> None:
        self._in_order: list[FlatPrompt] = []
        self._sorted: list[FlatPrompt] = []
        self._last_with: dict[int, int] = {}
        self._keys: dict[int, list[int]] = {}

    def add(self, prompt: FlatPrompt) -> list[FlatPrompt]:
        """Returns a few earlier prompts to compare it with.

        They are its neighbours in sorted order, one of which has the longest common prefix, the
        two that share the most sentences with it, and the last one.
        """
        at = bisect_right(self._sorted, prompt.text, key=attrgetter("text"))
        related = [*self._in_order[-1:], *self._sorted[max(at - 1, 0) : at + 1]]
        if turn_before := next(filter(prompt.adds_a_turn_to, related), None):
            known = self._keys[id(turn_before)]
            keys = known + _sentences(prompt.text[len(turn_before.text) :])
            related = related * (prompt.cached_tokens is not None)  # Only a miss can be at fault.
        else:
            keys = _sentences(prompt.text)
        keys[16:-48] = []
        if turn_before is None:
            votes = Counter(self._last_with[key] for key in set(keys) if key in self._last_with)
            related[:0] = [self._in_order[number] for number, _ in votes.most_common(2)]
        self._keys[id(prompt)] = keys
        self._last_with.update(dict.fromkeys(keys, len(self._in_order)))
        self._in_order.append(prompt)
        self._sorted.insert(at, prompt)
        return list({id(each): each for each in related}.values())


def _sentences(text: str) -> list[int]:
    pieces = text.replace("\n", ".").replace("\x1e", ".").split(".")
    return [hash(each) for each in pieces if len(each) >= _SHORTEST_SENTENCE]


def _losses(
    prompt: FlatPrompt, related: list[FlatPrompt]
) -> Iterator[tuple[FlatPrompt, Cause, float]]:
    if not related:
        return
    cached = prompt.cached_tokens
    shared = [(common_prefix(each.text, prompt.text), each) for each in related]
    longest = max(length for length, _ in shared)
    expected = 0.0 if cached is None else prompt.tokens(0, longest)
    # Only prompts that part at about this place show what a change there has cost.
    closest = [(length, each) for length, each in shared if longest - length <= _SAME_PLACE]
    margin = max(2 * _FEWEST_TOKENS, expected / 4)

    if cached is not None and expected - cached > margin:
        holders = [each for length, each in closest if length >= longest * 0.9]
        earlier = max(holders, key=attrgetter("start_ns"))
        yield earlier, of_miss(prompt, holders, longest), expected - cached

    if not prompt.is_rendered and prompt.locate(longest)[0] in prompt.last_reply():
        return  # The history is intact, and all that is new is its last turn.
    repeats = [(_repeated(each, length, prompt, longest), length, each) for length, each in closest]
    tokens, length, earlier = max(repeats, key=lambda each: each[:2])
    if cached is not None:  # The server also has prompts that the filters left out.
        tokens -= cached - expected if cached - expected > margin else 0
        tokens = min(tokens, prompt.input_tokens - cached)
    if tokens >= _FEWEST_TOKENS:
        yield earlier, of_parting(earlier, prompt, length), tokens


def _repeated(earlier: FlatPrompt, earlier_start: int, prompt: FlatPrompt, start: int) -> float:
    """The tokens of `prompt` from `start` on that `earlier` also has after they part."""
    earlier_stop, stop = reach(earlier, prompt, earlier_start)
    old, new = earlier.text[earlier_start:earlier_stop], prompt.text[:stop]
    tokens, at, matched_to, last = 0.0, start, start, 0
    while at + _PROBE <= len(new) and len(old) >= _PROBE:
        probe = new[at : at + _PROBE]
        if (found := old.find(probe, last)) < 0 and (found := old.find(probe, 0, last)) < 0:
            at += max(_PROBE // 4, (at - matched_to) // 16)  # Strides grow over unrelated text.
            continue
        gap = new[matched_to:at]
        back = common_prefix(old[max(found - len(gap), 0) : found][::-1], gap[::-1])
        ahead = common_prefix(old[found:], new[at:])
        tokens += prompt.shared_tokens(at - back, at + ahead)
        at = matched_to = at + ahead
        last = found + ahead
    return tokens
