"""Narrows a prompt down to the lines that bring the quoted words back.

The top suspect is tried alone first. If it is not the cause, the lines are put in one order: a few
suspects, then the rest as they stand, message by message. A trial keeps the first so many, and
bisection finds the line with which the words first come back. Keeping a start, and not a random
half, finds a line even where a later one says the same, and lets a server's prefix cache answer
most of each trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from sgl_otel.diagnose.prompt.lines import Line
from sgl_otel.diagnose.prompt.suspects import Suspect
from sgl_otel.diagnose.prompt.trials import Trials

_TRIED_FIRST = 4
_WORTH_TRYING = 0.1
_MOST_CAUSES = 3
_SURE = 0.95
_MOST_REPEATS = 3


@dataclass
class Attribution:
    """It fills as the search goes, so that a search that runs out of calls leaves what it had."""

    causes: list[Line] = field(default_factory=list)
    """Each of these brings the words back without the others."""
    partner: Line | None = None
    """A line that the first cause needs beside it, such as an instruction."""
    is_confirmed: bool = False
    """Without the causes the words did not come back. With no causes, they need no line."""


def attribute(
    lines: Sequence[Line], suspects: Sequence[Suspect], trials: Trials, found: Attribution
) -> None:
    first = [each.line for each in suspects[:_TRIED_FIRST] if each.score > _WORTH_TRYING]
    rest = [line for line in lines if line not in first[:1]]
    if first and not (_persists([], trials) or _persists(rest, trials)):
        found.causes, found.is_confirmed = first[:1], True
        return
    scores = {each.line: each.score for each in suspects}
    order = list(dict.fromkeys([*first, *lines]))
    while len(found.causes) < _MOST_CAUSES:
        count = _fewest(order, [], _prior(order, first, none=0.2), trials)
        if count == 0:
            found.is_confirmed = not found.causes
            return
        line, earlier = order[count - 1], order[: count - 1]
        found.causes.append(line)
        # It may be only the instruction that makes an earlier line count.
        may_need_more = len(found.causes) == 1 and line not in first
        if may_need_more and (
            count := _fewest(earlier, [line], _prior(earlier, first, 0.6), trials)
        ):
            pair = sorted([line, earlier[count - 1]], key=lambda each: -scores[each])
            found.causes[0], found.partner = pair
        order.remove(found.causes[-1])
        if not _persists(order, trials):
            break
    else:
        return
    # A line can suffice in a short prompt, and yet count for nothing in the whole one.
    last = found.causes[-1]
    if len(found.causes) > 1 and not _persists([each for each in lines if each != last], trials):
        found.causes, found.partner = [last], None
    found.is_confirmed = True


def _prior(order: list[Line], first: list[Line], none: float) -> list[float]:
    """For each count of lines from 0, the chance that it is the fewest that suffice."""
    weights = [1 / len(order) + (line in first) / (at + 1) for at, line in enumerate(order)]
    total = sum(weights)
    return [none, *((1 - none) * weight / total for weight in weights)] if order else [1.0]


def _fewest(order: list[Line], fixed: list[Line], belief: list[float], trials: Trials) -> int:
    """Bayesian bisection: each trial splits the belief in half, and may be wrong."""
    while max(belief) < _SURE:
        below = list(accumulate(belief))
        count = min(range(len(order)), key=lambda at: abs(below[at] - 0.5))
        rates = trials.hit_rate, trials.false_rate
        enough, short = (
            rates if trials.returns([*fixed, *order[:count]]) else (1 - r for r in rates)
        )
        belief = [each * (enough if at <= count else short) for at, each in enumerate(belief)]
        total = sum(belief)
        belief = [each / total for each in belief]
    return belief.index(max(belief))


def _persists(kept: list[Line], trials: Trials) -> bool:
    """Asks until so many misses in a row would be unlikely with the cause still there."""
    repeats = (n for n in range(1, _MOST_REPEATS) if (1 - trials.hit_rate) ** n < 0.1)
    return any(trials.returns(kept) for _ in range(next(repeats, _MOST_REPEATS)))
