"""Finds which request of B is which request of A, by their tokens."""

from bisect import bisect_left
from collections import defaultdict, deque

from sgl_otel.dumps.tokens import TokenSequence

Partners = tuple[TokenSequence, TokenSequence]

_RAREST, _CANDIDATES = 8, 32
"""Bounds on the search for one request's partner, which keep the time linear."""


def match_sequences(a: list[TokenSequence], b: list[TokenSequence]) -> list[Partners]:
    """Pair by identical tokens, then by the same prompt; else take the closest pair."""
    known_a, known_b = ([each for each in side if each.ids] for side in (a, b))
    if not (known_a and known_b):
        return _in_order(*([each for each in side if each.is_traced] or side for side in (a, b)))
    twins: dict[object, deque[TokenSequence]] = defaultdict(deque)
    for left in known_a:
        twins[tuple(left.ids.items())].append(left)
    found, rest_b = [], []
    for right in known_b:
        if same := twins.get(tuple(right.ids.items())):
            found.append((same.popleft(), right))
        else:
            rest_b.append(right)
    similar = _most_similar([left for same in twins.values() for left in same], rest_b)
    found += (partners for partners in similar if _share_a_prompt(*partners))
    return found or similar[:1] or [(known_a[0], known_b[0])]


def first_mismatch(a: TokenSequence, b: TokenSequence) -> int | None:
    return min((at for at, token in b.ids.items() if a.ids.get(at, token) != token), default=None)


def _share_a_prompt(a: TokenSequence, b: TokenSequence) -> bool:
    stop = first_mismatch(a, b)
    return stop is None or stop >= min(a.first_output, b.first_output)


def _most_similar(a: list[TokenSequence], b: list[TokenSequence]) -> list[Partners]:
    """Pairs with the longest runs of equal tokens come first."""
    holders: dict[tuple[int, int], list[int]] = defaultdict(list)
    for at, left in enumerate(a):
        for token in left.ids.items():
            holders[token].append(at)
    scored = []
    for at_b, right in enumerate(b):
        lists = sorted(filter(None, map(holders.get, right.ids.items())), key=len)[:_RAREST]
        for at_a in {at for each in lists for at in _around(each, at_b)}:
            stop = first_mismatch(a[at_a], right)
            shared = sum(at in a[at_a].ids and (stop is None or at < stop) for at in right.ids)
            if shared:
                scored.append((not _share_a_prompt(a[at_a], right), -shared, at_b, at_a))
    taken_a: set[int] = set()
    partners: dict[int, Partners] = {}
    for *_, at_b, at_a in sorted(scored):
        if at_a not in taken_a and at_b not in partners:
            taken_a.add(at_a)
            partners[at_b] = a[at_a], b[at_b]
    return list(partners.values())


def _around(holders: list[int], at: int) -> list[int]:
    """Of many requests with one prompt, those that began at about the same turn."""
    start = max(bisect_left(holders, at) - _CANDIDATES // 2, 0)
    return holders[start : start + _CANDIDATES]


def _in_order(a: list[TokenSequence], b: list[TokenSequence]) -> list[Partners]:
    """Without token ids: by request id where the sides share some, and otherwise by turn."""
    ids_a, ids_b = ({each.request for each in side} for side in (a, b))
    if shared := ids_a & ids_b:
        a, b = (
            sorted((each for each in side if each.request in shared), key=lambda s: s.request or "")
            for side in (a, b)
        )
    return list(zip(a, b, strict=False))
