"""Tests each trait and size between two groups of runs, and finds whom a difference affects.

A difference counts only if chance would give one like it, among all that are tested, in under one
comparison in a thousand.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean, median

from sgl_otel.query.groups import traits
from sgl_otel.query.groups.traits import ANY_NUMBER, LINE, RunProfile, RunTrait
from sgl_otel.query.messages import SYSTEM_ROLES

_CHANCE = 1e-3
_MOST_TRAITS = 400
_SMALLEST_SHIFT = 0.15
"""Of a size's median."""
_SMALLEST_SECONDS = 0.05
_MOST_VALUES = 20
"""An attribute with more, such as a user's id, names no kind of run."""
_FEWEST_RUNS = 5
_NEARLY_ALL = 0.9
_MOST_SETTINGS = 5
"""A parameter with more values, such as a seed or a tool's query, is data."""
CHANGE, LABEL, CONSEQUENCE = range(3)
"""A setting that one side always or never has, such an attribute, and what may follow from them."""
_SETTINGS = (traits.MODEL, traits.PARAMETER, traits.TOOL, traits.ATTRIBUTE)


@dataclass(frozen=True)
class RunGroup:
    name: str
    runs: frozenset[int]


@dataclass(frozen=True)
class Cohort:
    """The runs in which an attribute has one of these values."""

    key: str
    values: tuple[str, ...]


_Within = tuple[Cohort, frozenset[int]]
_Cohorts = dict[str, dict[str | None, frozenset[int]]]


@dataclass
class Contrast:
    kind: str
    where: str
    before: RunGroup
    after: RunGroup
    """With a `cohort`, they hold only its runs."""
    cohort: Cohort | None
    figures: tuple[float, float]
    """In each group, a size's median, or the share of runs with the first of `now`, or of `was`."""
    rank: tuple[int, float]
    was: list[str] = field(default_factory=list)
    now: list[str] = field(default_factory=list)
    """The values that became rarer, and those that became more common."""
    holders: frozenset[int] = frozenset()


class Runs:
    """Keeps the text of a trait only once a second run has it, since most lines are in one."""

    def __init__(self) -> None:
        self.holders: dict[RunTrait, list[int]] = {}
        self.sizes: dict[str, dict[int, float]] = defaultdict(dict)
        self.attributes: dict[str, dict[int, str]] = defaultdict(dict)
        self.lacks_prompts = False
        self._first_holder: dict[int, int] = {}
        self._count = 0

    def add(self, run: RunProfile) -> None:
        number, self._count = self._count, self._count + 1
        for trait in run.traits:
            if trait in self.holders:
                self.holders[trait].append(number)
            elif (first := self._first_holder.setdefault(hash(trait), number)) != number:
                self.holders[trait] = [first, number]
        for name, values in run.sizes.items():
            self.sizes[name][number] = fmean(values)
        for key, value in run.attributes.items():
            self.attributes[key][number] = value
        self.lacks_prompts |= run.lacks_prompts

    def cohorts(self, group: RunGroup) -> _Cohorts:
        """For each attribute that sorts a group's runs into kinds, all runs of each kind."""
        found: _Cohorts = {}
        for key, values in sorted(self.attributes.items()):
            kinds = {values.get(run) for run in group.runs}
            if 1 < len(kinds) <= _MOST_VALUES:
                found[key] = {
                    kind: frozenset(run for run in range(self._count) if values.get(run) == kind)
                    for kind in kinds
                }
        return found


def contrast(runs: Runs, before: RunGroup, after: RunGroup) -> list[Contrast]:
    threshold = _CHANCE / (len(runs.holders) + len(runs.sizes))
    differing = sorted(_differing(runs, before, after, threshold), key=lambda each: each[:2])
    kept = _without_repeats({trait: holders for _, trait, holders in differing[:_MOST_TRAITS]})
    findings: list[Contrast] = []
    cohorts, varying = runs.cohorts(after), _varying(runs, before, after)
    for trait, holders in kept.items():
        found = _finding(trait, holders, before, after, _cohort(cohorts, holders, before, after))
        # What varies in both groups counts only where it is constant among like runs of each.
        is_constant = found.before != before and -found.rank[1] >= _NEARLY_ALL
        if _family(trait) in varying and not is_constant:
            continue
        if (same := next((each for each in findings if _is_one(each, found)), None)) is None:
            findings.append(found)
        else:
            same.figures = found.figures if found.now and not same.now else same.figures
            same.was += found.was
            same.now += found.now
    return findings + list(_shifted_sizes(runs, before, after, threshold))


def _differing(
    runs: Runs, before: RunGroup, after: RunGroup, threshold: float
) -> Iterator[tuple[float, RunTrait, frozenset[int]]]:
    a, b = len(before.runs), len(after.runs)
    for trait, holders in runs.holders.items():
        in_a, in_b = len(before.runs.intersection(holders)), len(after.runs.intersection(holders))
        gap = abs(in_b / b - in_a / a)
        # A few runs prove little, but a setting that all have on one side only is worth showing.
        is_plain = gap == 1 and min(a, b) > 1 and _is_setting(trait)
        if is_plain or (gap and _fisher(in_a, a, in_b, b) < threshold):
            yield -gap - _is_setting(trait), trait, frozenset(holders) & (before.runs | after.runs)


def _family(trait: RunTrait) -> RunTrait:
    """What is left of it without the part that can vary."""
    return trait._replace(value=traits.without_numbers(trait.value) if trait.kind == LINE else "")


def _varying(runs: Runs, before: RunGroup, after: RunGroup) -> set[RunTrait]:
    """The families, such as a line with the date, that have no usual value in either group."""
    members: dict[RunTrait, list[list[int]]] = defaultdict(list)
    for trait, holders in runs.holders.items():
        is_data = trait.kind in (LINE, traits.ATTRIBUTE, traits.PARAMETER)
        if is_data and (family := _family(trait)) != trait:
            members[family].append(holders)

    def varies(group: RunGroup, values: list[list[int]]) -> bool:
        each = [group.runs.intersection(holders) for holders in values]
        return max(map(len, each)) < len(frozenset().union(*each)) * _NEARLY_ALL

    return {
        family
        for family, values in members.items()
        if len(values) > (_MOST_SETTINGS if family.kind == traits.PARAMETER else 1)
        and varies(before, values)
        and varies(after, values)
    }


def _is_setting(trait: RunTrait) -> bool:
    return trait.kind in _SETTINGS or (trait.kind == LINE and trait.where in SYSTEM_ROLES)


def _without_repeats(found: dict[RunTrait, frozenset[int]]) -> dict[RunTrait, frozenset[int]]:
    """A line, its sentences and their forms without numbers often tell of one change.

    The one that most runs have stays, and of those the line as it was written.
    """

    def is_told_by(trait: RunTrait, other: RunTrait) -> bool:
        if trait.kind == traits.TOOL and other.where == traits.OFFERED:
            return trait.where.startswith(f"tool {other.value}:") and found[trait] == found[other]
        if trait == other or trait[:2] != other[:2] or trait.kind != LINE:
            return False
        own, others = masked[trait], masked[other]
        if found[trait] != found[other]:
            return found[trait] < found[other] and others in own
        is_written = ANY_NUMBER not in other.value
        return own in others and (own != others or (is_written and ANY_NUMBER in trait.value))

    masked = {trait: traits.without_numbers(trait.value) for trait in found}
    return {k: v for k, v in found.items() if not any(is_told_by(k, other) for other in found)}


def _finding(
    trait: RunTrait,
    holders: frozenset[int],
    before: RunGroup,
    after: RunGroup,
    within: _Within | None,
) -> Contrast:
    cohort = None
    if within is not None:
        cohort, members = within
        if len(before.runs & members) >= _FEWEST_RUNS:
            before = RunGroup(before.name, before.runs & members)
        after = RunGroup(after.name, after.runs & members)
    old, new = (len(holders & group.runs) / len(group.runs) for group in (before, after))
    is_change = _is_setting(trait) and any(min(share, 1 - share) < 0.02 for share in (old, new))
    tier = CONSEQUENCE if not is_change else LABEL if trait.kind == traits.ATTRIBUTE else CHANGE
    rank = (tier, -abs(new - old))
    finding = Contrast(trait.kind, trait.where, before, after, cohort, (old, new), rank)
    finding.holders = holders
    (finding.now if new > old else finding.was).append(trait.value)
    return finding


def _is_one(first: Contrast, other: Contrast) -> bool:
    """Whether two tell of one change: lines that came together, or one value in another's place."""
    if (first.kind, first.where, first.cohort) != (other.kind, other.where, other.cohort):
        return False
    if first.kind not in (LINE, traits.OUTCOME) and first.where != traits.OFFERED:
        return True
    is_alike = abs(first.rank[1] - other.rank[1]) <= abs(first.rank[1]) / 10
    is_opposite = bool(first.was and other.now) or bool(first.now and other.was)
    is_swap = is_alike and is_opposite and first.holders.isdisjoint(other.holders)
    return is_swap or first.holders == other.holders


def _cohort(
    cohorts: _Cohorts, holders: frozenset[int], before: RunGroup, after: RunGroup
) -> _Within | None:
    """The attribute's values to which the difference is confined, if there are any."""

    def share(members: frozenset[int]) -> float:
        return len(holders & members) / len(members)

    def gap(members: frozenset[int]) -> float:
        old = before.runs & members
        return sign * (
            share(after.runs & members) - share(old if len(old) >= _FEWEST_RUNS else before.runs)
        )

    overall = share(after.runs) - share(before.runs)
    sign, best = math.copysign(1, overall), None
    widest = abs(overall) * 1.2
    for key, by_value in cohorts.items():
        gaps = {value: gap(members) for value, members in by_value.items()}
        values = sorted(
            v for v, each in gaps.items() if v is not None and each > max(gaps.values()) / 2
        )
        inside = frozenset().union(*(by_value[value] for value in values))
        outside = (before.runs | after.runs) - inside
        # So many runs outside it would have shown the difference, if it were there too.
        if min(len(after.runs & outside) * abs(overall), len(after.runs & inside)) < _FEWEST_RUNS:
            continue
        if gap(inside) > widest and abs(gap(outside)) < gap(inside) / 5:
            widest, best = gap(inside), (Cohort(key, tuple(values)), inside)
    return best


def _shifted_sizes(
    runs: Runs, before: RunGroup, after: RunGroup, threshold: float
) -> Iterator[Contrast]:
    told = set()
    for name, sizes in runs.sizes.items():
        old, new = (sorted(sizes[run] for run in g.runs if run in sizes) for g in (before, after))
        if not (old and new) or (name == traits.CHARACTERS and traits.INPUT_TOKENS in told):
            continue
        figures = median(old), median(new)
        smallest = max(max(figures) * _SMALLEST_SHIFT, _SMALLEST_SECONDS * (name == traits.SECONDS))
        lead, chance = _rank_test(old, new)
        if abs(figures[1] - figures[0]) > smallest and chance < threshold:
            told.add(name)
            yield Contrast(
                traits.SIZE, name, before, after, None, figures, (CONSEQUENCE, -abs(lead))
            )


def _rank_test(old: Sequence[float], new: Sequence[float]) -> tuple[float, float]:
    """Mann and Whitney's: how far the new values lead, from -1 to 1, and the chance of that."""
    pairs = len(old) * len(new)
    wins = sum(bisect_left(old, value) + bisect_right(old, value) for value in new) / 2
    deviation = math.sqrt(pairs * (len(old) + len(new) + 1) / 12)
    return 2 * wins / pairs - 1, math.erfc(abs(wins - pairs / 2) / deviation / math.sqrt(2))


@lru_cache(maxsize=4096)
def _fisher(in_a: int, a: int, in_b: int, b: int) -> float:
    """Fisher's exact test: twice the chance of a split at least this uneven in this direction."""
    if in_a * b < in_b * a:
        in_a, a, in_b, b = in_b, b, in_a, a

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    total, chance = log_choose(a + b, in_a + in_b), 0.0
    for moved in range(min(a - in_a, in_b) + 1):
        term = math.exp(log_choose(a, in_a + moved) + log_choose(b, in_b - moved) - total)
        chance += term
        if term <= chance * 1e-6 or chance > _CHANCE:
            break
    return 2 * chance
