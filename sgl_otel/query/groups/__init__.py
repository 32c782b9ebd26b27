"""What sets groups of runs apart, such as two releases, and whom each difference affects.

`traits` describes a run, `contrast` tests each trait between two groups, and `GroupComparison`
forms the groups.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from sgl_otel._core.errors import SettingError
from sgl_otel.query.filters import Condition, Filter
from sgl_otel.query.find import LISTS_ATTRIBUTES
from sgl_otel.query.groups.contrast import Contrast, RunGroup, Runs, contrast
from sgl_otel.query.groups.traits import profile_of
from sgl_otel.query.records import moment
from sgl_otel.query.regions import StoredRegion

MOST_GROUPS = 6
FEW_RUNS = 10

_TIME = re.compile(r"[\d.]+\s*[a-z]{1,2}(\s*[\d.]+\s*[a-z]{1,2})*|\d{4}-\d\d-\d\d.*")


@dataclass(frozen=True)
class GroupDiff:
    groups: list[RunGroup]
    """The oldest first. Runs that lack the attribute, or fail the condition, come before those."""
    findings: list[Contrast]
    """The likeliest changes first, and what may follow from them last."""
    notes: list[str]


class GroupComparison:
    def __init__(self, by: str) -> None:
        """`by` is an attribute's name, a condition such as `score<0.5`, or a time."""
        self._by = self._key = by
        self._condition = Condition.parse(by) if re.search("[<>=]", by) else None
        self._time_ns = Filter.parse(since=by).since_ns if _TIME.fullmatch(by) else None
        if self._condition is not None:
            self._key = self._condition.key
        self._runs = Runs()
        self._members: dict[str, set[int]] = defaultdict(set)
        self._starts: list[int] = []
        self._rest = f"no {by}" if self._condition is None else "the rest"

    def add(self, region: StoredRegion) -> None:
        self._members[self._group_of(region)].add(len(self._starts))
        self._starts.append(region.head.start_ns)
        self._runs.add(profile_of(region, self._key))

    def result(self) -> GroupDiff:
        groups = [RunGroup(name, frozenset(members)) for name, members in self._members.items()]
        if len(self._starts) < 2:
            raise SettingError("only one run matches, and --by compares groups of runs")
        if len(groups) < 2:
            raise SettingError(
                f"--by {self._by} puts all {len(self._starts):,} runs in one group "
                f"({groups[0].name}): {LISTS_ATTRIBUTES}"
            )
        if len(groups) > max(MOST_GROUPS, len(self._starts) // 2):
            raise SettingError(
                f"--by {self._by} makes {len(groups):,} groups of {len(self._starts):,} runs: "
                f"split them with a condition, such as --by '{self._by}<0.5'"
            )
        groups.sort(key=lambda g: (g.name != self._rest, median(self._starts[n] for n in g.runs)))
        # Each of the largest groups is compared with the one before it.
        largest = sorted(groups, key=lambda each: -len(each.runs))[:MOST_GROUPS]
        pairs = pairwise(each for each in groups if each in largest)
        findings = [found for pair in pairs for found in contrast(self._runs, *pair)]
        findings.sort(key=lambda each: each.rank)
        return GroupDiff(groups, findings, list(self._notes(groups)))

    def _group_of(self, region: StoredRegion) -> str:
        if self._time_ns is not None:
            side = "before" if region.head.start_ns < self._time_ns else "after"
            return f"{side} {moment(self._time_ns).astimezone():%Y-%m-%d %H:%M:%S}"
        values = region.values(self._key)
        if self._condition is not None:
            return self._by if any(map(self._condition.accepts, values)) else self._rest
        value: Any = next((each for each in values if each is not None), None)
        return self._rest if value is None else f"{self._key}={value}"

    def _notes(self, groups: list[RunGroup]) -> Iterator[str]:
        if len(groups) > MOST_GROUPS:
            yield f"Only the {MOST_GROUPS} largest of {len(groups):,} groups were compared."
        if min(len(each.runs) for each in groups) < FEW_RUNS:
            yield f"A group has under {FEW_RUNS} runs, so only the plainest differences show in it."
        if self._runs.lacks_prompts:
            yield "Some prompts were not recorded, so their lines were not compared."
