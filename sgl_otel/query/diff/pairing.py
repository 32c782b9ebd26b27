"""Pairs the calls of two runs, which threads may have put in any order.

Each run is split into conversations. Conversations are paired by their first prompts, and their
turns in order. The calls that are left over are paired by their prompts.
"""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from sgl_otel._core.names import genai
from sgl_otel.query.calls import Call
from sgl_otel.query.messages import PLAIN_PROMPT, SYSTEM_ROLES, FlatPart, prompt_parts
from sgl_otel.query.messages.align import common_prefix

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[-+*/<>=]")
_EDGE_WORDS = 32
"""A long line is described by this many words from each end."""
_MOST_LINES = 40
_COMMON = 50
"""A line or a word that more prompts have does not tell them apart."""
_MOST_CANDIDATES = 5
_OPEN_TEXTS = 32


@dataclass(frozen=True)
class _Prompt:
    parts: tuple[FlatPart, ...]
    operation: object
    has_failed: bool


def pair_calls(a: Sequence[Call], b: Sequence[Call]) -> list[tuple[Call | None, Call | None]]:
    """In A's order, with each of B's extra calls after the call that it followed."""
    partner = _partners([*map(_prompt, a)], [*map(_prompt, b)])
    position = {j: i for i, j in partner.items()}
    rows: list[tuple[tuple[int, int], Call | None, Call | None]] = [
        ((i, -1), call, b[partner[i]] if i in partner else None) for i, call in enumerate(a)
    ]
    after = -1
    for j, call in enumerate(b):
        after = position.get(j, after)
        if j not in position:
            rows.append(((after, j), None, call))
    return [(left, right) for _, left, right in sorted(rows, key=lambda row: row[0])]


def _prompt(call: Call) -> _Prompt:
    span = call.span
    operation = span.attributes.get(genai.OPERATION_NAME)
    return _Prompt(tuple(prompt_parts(span)), operation, span.status != "ok")


def _partners(a: list[_Prompt], b: list[_Prompt]) -> dict[int, int]:
    turns_a, turns_b = _conversations(a), _conversations(b)
    # If one run has more, a conversation may have been cut in two, and its end is not the answer.
    long_a, long_b = (sum(len(each) > 1 for each in run.values()) for run in (turns_a, turns_b))
    partner: dict[int, int] = {}
    for i, j in _by_content({i: a[i] for i in turns_a}, {j: b[j] for j in turns_b}).items():
        left, right = turns_a[i], turns_b[j]
        same = max(common_prefix([a[n].parts for n in left], [b[n].parts for n in right]), 1)
        if long_a == long_b and same < min(len(left), len(right)):
            partner[left.pop()] = right.pop()
        partner.update(zip(left, right, strict=False))
    taken = set(partner.values())
    rest_a = {i: each for i, each in enumerate(a) if i not in partner}
    return partner | _by_content(rest_a, {j: each for j, each in enumerate(b) if j not in taken})


def _conversations(prompts: list[_Prompt]) -> dict[int, list[int]]:
    """The turns of each, by its first. A turn holds the end of the prompt before it."""
    conversations: dict[int, list[int]] = {}
    # Conversations whose last turn has this history, ends with this part, or is this one text.
    waiting: dict[Hashable, list[tuple[list[int], int]]] = defaultdict(list)
    texts: deque[tuple[str, int]] = deque(maxlen=_OPEN_TEXTS)
    for number, prompt in enumerate(prompts):
        history = [part for part in prompt.parts if part.role not in SYSTEM_ROLES]
        prefixes = [0]
        for part in history:
            prefixes.append(hash((prefixes[-1], part)))
        keys: list[Hashable] = [("failed", prompt.parts), *prefixes[-2:0:-1], *history[-2::-1]]
        own: list[Hashable] = [prefixes[-1], *history[-1:]]
        own += [("failed", prompt.parts)] * prompt.has_failed
        if [part.role for part in history] == [PLAIN_PROMPT]:
            text = history[0].text
            keys += [key for old, key in texts if old != text and text.startswith(old)]
            texts.appendleft((text, prefixes[-1]))
        turns = next((found for key in keys if (found := _take(waiting.get(key, [])))), [])
        turns.append(number)
        conversations[turns[0]] = turns
        for key in own:
            waiting[key].append((turns, number))
    return conversations


def _take(waiting: list[tuple[list[int], int]]) -> list[int] | None:
    """The latest of these conversations that has not gone on since."""
    while waiting:
        turns, last = waiting.pop()
        if turns[-1] == last:
            return turns
    return None


def _by_content(a: Mapping[int, _Prompt], b: Mapping[int, _Prompt]) -> dict[int, int]:
    """Equal prompts first, then the most alike, then those of one operation in order."""
    partner = _in_order(*({n: each.parts for n, each in run.items()} for run in (a, b)))

    def rest() -> tuple[dict[int, _Prompt], dict[int, _Prompt]]:
        taken = set(partner.values())
        return {i: a[i] for i in a if i not in partner}, {j: b[j] for j in b if j not in taken}

    # A prompt whose few candidates all went to better matches gets others in the next round.
    for _ in range(_MOST_CANDIDATES):
        if not all(left := rest()):
            return partner
        taken = set()
        for *_, i, j in sorted(_scored(*map(_features, left))):
            if i not in partner and j not in taken:
                partner[i] = j
                taken.add(j)
        if not taken:
            break
    return partner | _in_order(*({n: each.operation for n, each in run.items()} for run in rest()))


def _in_order(a: Mapping[int, Hashable], b: Mapping[int, Hashable]) -> dict[int, int]:
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for j, key in b.items():
        waiting[key].append(j)
    return {i: waiting[key].popleft() for i, key in a.items() if waiting[key]}


def _features(prompts: Mapping[int, _Prompt]) -> dict[int, set[int]]:
    """Of each prompt: its rarest lines, and their words and pairs of words."""
    lines = {
        number: dict.fromkeys(line for part in each.parts[::-1] for line in part.text.splitlines())
        for number, each in prompts.items()
    }
    counts = Counter(line for each in lines.values() for line in each)
    features: dict[int, set[int]] = {}
    for number, own in lines.items():
        found = features[number] = set()
        for line in sorted(own, key=counts.__getitem__)[:_MOST_LINES]:
            found.add(hash(line))
            if counts[line] <= _COMMON:
                words = _WORD.findall(line.lower())
                words[_EDGE_WORDS:-_EDGE_WORDS] = []
                found.update(map(hash, words), map(hash, pairwise(words)))
    return features


def _scored(
    a: dict[int, set[int]], b: dict[int, set[int]]
) -> Iterator[tuple[float, int, int, int]]:
    """Likely pairs, as a cost, a distance and the two numbers. Rare features weigh more."""
    holders: dict[int, set[int]] = defaultdict(set)
    for j, features in b.items():
        for feature in features:
            holders[feature].add(j)
    weights = {feature: math.log(1 + len(b) / len(each)) for feature, each in holders.items()}
    sizes = {j: sum(map(weights.__getitem__, features)) for j, features in b.items()}
    for i, features in a.items():
        shared = features & weights.keys()
        size = sum(map(weights.__getitem__, shared))
        for j in _candidates(sorted((holders[each] for each in shared), key=len), i):
            both = sum(map(weights.__getitem__, shared & b[j]))
            yield -round(both / (size + sizes[j] - both), 6), abs(i - j), i, j


def _candidates(holders: list[set[int]], near: int) -> set[int]:
    """Those with the most rare features, and those with the rarest combination of common ones."""
    votes = Counter(j for each in holders if len(each) <= _COMMON for j in each)
    pool = holders[0] if holders else set()
    for each in holders:
        if len(pool) <= _MOST_CANDIDATES:
            break
        pool = pool & each or pool
    closest = pool & {near} if len(pool) > _COMMON else sorted(pool, key=lambda j: abs(j - near))
    return {*list(closest)[:_MOST_CANDIDATES], *(j for j, _ in votes.most_common(_MOST_CANDIDATES))}
