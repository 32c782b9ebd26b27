"""Finds the first tap whose error is more than noise, given each tap's error in each row."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from sgl_otel.dumps.compare.judge.noise import RunConditions
from sgl_otel.dumps.compare.judge.rules import JUMP, Judge, TapFault
from sgl_otel.dumps.compare.judge.windows import median
from sgl_otel.dumps.compare.measure import RowErrors

_UNRELATED, _RELATED = 0.3, 0.1
"""Median errors above which two tensors are different quantities, and below which they are one."""


def find_faults(taps: Sequence[RowErrors], conditions: RunConditions) -> list[TapFault]:
    """The earliest comes first: by step, then in execution order."""
    findings: list[TapFault] = []
    included = np.ones(len(conditions.steps), bool)
    while included.any():
        judged = Judge(taps, conditions, included).verdicts()
        if (finding := next((found for _, found in judged if found), None)) is None:
            break
        findings.insert(0, finding)
        # A later tap may have gone wrong in an earlier step, and caused this.
        included &= conditions.steps < conditions.steps[finding.rows].min()
    return findings


def noise_levels(
    taps: Sequence[RowErrors], conditions: RunConditions, stop: int | None
) -> list[float]:
    """The median error that noise explains at each tap. It is held from the tap `stop` on."""
    judge = Judge(taps, conditions, np.ones(len(conditions.steps), bool))
    levels: list[float] = []
    for at, (level, _) in enumerate(judge.verdicts()):
        levels.append(level)
        if at == stop:
            return levels + [max(level, tap.rounding) for tap in taps[at + 1 :]]
    return levels


def related_taps(taps: Sequence[RowErrors]) -> list[RowErrors]:
    """Leaves out a name that holds different quantities in two engines, such as with and without
    the residual. Its taps are far off in most layers, and yet the next tap agrees."""
    errors = {tap: median(tap.relative) for tap in taps}
    by_name: dict[str, list[RowErrors]] = defaultdict(list)
    for tap in taps:
        if tap.is_converted:
            by_name[tap.tap.name].append(tap)
    far = {
        name: same
        for name, same in by_name.items()
        if sum(_UNRELATED < errors[tap] < math.inf for tap in same) >= 0.75 * len(same)
    }
    unrelated: set[RowErrors] = set()
    for same in far.values():
        first = taps.index(next(tap for tap in same if errors[tap] > _UNRELATED))
        after = next((t for t in taps[first:] if t.tap.name not in far and t.rounding), None)
        if after is not None:
            noise = None if after.noise is None else max(median(after.noise), after.rounding)
            if errors[after] < (_RELATED if noise is None else max(JUMP * noise, 0.01)):
                unrelated.update(same)
    return [tap for tap in taps if tap not in unrelated]


def consequences(taps: Sequence[RowErrors], cause: TapFault) -> Iterator[TapFault]:
    """The later taps that are still above the noise in the rows that went wrong."""
    for at in range(cause.tap + 1, len(taps)):
        errors, noise = taps[at].relative, max(cause.noise, taps[at].rounding)
        rows = cause.rows & (errors > JUMP * noise)
        if 2 * rows.sum() > (cause.rows & ~np.isnan(errors)).sum():
            yield TapFault(at, rows, noise, f"it follows {taps[cause.tap].tap.key}")
