"""Draws what sets groups of runs apart."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from rich.text import Text

from sgl_otel.cli.render.terminal import counted, excerpt, one_line
from sgl_otel.query.groups import GroupDiff
from sgl_otel.query.groups.contrast import CONSEQUENCE, Contrast
from sgl_otel.query.groups.traits import LINE, SIZE
from sgl_otel.query.messages.align import common_prefix

_MOST_LINES = 36
_MOST_VALUES = 3
_MOST_ALIKE = 3
_WIDTH = 160
_LONGEST_VALUE = 60


def groups_json(found: GroupDiff) -> dict[str, Any]:
    return {
        "groups": [{"name": each.name, "runs": len(each.runs)} for each in found.groups],
        "same": not found.findings,
        "findings": [
            {
                "kind": each.kind,
                "where": each.where,
                "was": each.was,
                "now": each.now,
                "summary": _summary(each),
                "groups": [each.before.name, each.after.name],
                "affects": each.cohort and {each.cohort.key: each.cohort.values},
                "medians" if each.kind == SIZE else "shares": each.figures,
            }
            for each in found.findings
        ],
    }


def groups_lines(found: GroupDiff, *, full: bool) -> list[Text]:
    sizes = (f"{each.name} ({counted(len(each.runs), 'run')})" for each in found.groups)
    lines = [Text(excerpt(" → ".join(sizes), _WIDTH), "dim")]
    if not found.findings:
        lines.append(Text("Nothing sets the groups apart more than chance would.", "green"))
    shown: list[Contrast] = []
    for each in found.findings:
        own = list(_finding_lines(each, len(shown) + 1, full))
        # A change of retrieval moves the share of every document, and a few say enough.
        alike = sum(other.rank[0] == CONSEQUENCE and other.where == each.where for other in shown)
        if not full and len(lines) + len(own) > _MOST_LINES:
            break
        if full or alike < _MOST_ALIKE:
            lines += own
            shown.append(each)
    if hidden := len(found.findings) - len(shown):
        lines.append(Text(f"… and {counted(hidden, 'smaller difference')}: use --full", "dim"))
    return lines


def _finding_lines(finding: Contrast, number: int, full: bool) -> Iterator[Text]:
    most = None if full else _MOST_VALUES
    was, now = finding.was[:most], finding.now[:most]
    is_short = finding.kind != LINE and all(len(each) <= _LONGEST_VALUE for each in was + now)
    title = Text(f"{number}. {one_line(finding.where)}{' line' * (finding.kind == LINE)}", "bold")
    if is_short and finding.kind != SIZE:
        values = [
            (one_line(", ".join(v)), style) for v, style in ((was, "red"), (now, "green")) if v
        ]
        title.append(": ").append(Text(" → ").join(Text(*each) for each in values))
    yield title
    for old, new in () if is_short else zip_longest(was, now, fillvalue=""):
        at = common_prefix(old, new)
        for sign, text, style in (("-", old, "red"), ("+", new, "green")):
            if text:
                shown = excerpt(text, len(text) if full else _WIDTH, around=(at, at))
                yield Text(f"   {sign} {shown}", style)
    if hidden := len(finding.was) + len(finding.now) - len(was) - len(now):
        yield Text(f"   … and {hidden} more", "dim")
    yield Text(f"   {one_line(_summary(finding))}")


def _summary(finding: Contrast) -> str:
    before, after, (old, new) = finding.before, finding.after, finding.figures
    if finding.kind == SIZE:
        return f"a median of {_figure(new)} in {after.name}, and of {_figure(old)} in {before.name}"
    whom = after.name
    if cohort := finding.cohort:
        whom += f" with {cohort.key}={' or '.join(cohort.values)}"
    whom += f" ({counted(len(after.runs), 'run')})"
    if finding.now or old < 1:
        said = f"in {_runs(new)} of {whom}, and in {_runs(old)} of {before.name}"
        return "the new one is " * bool(finding.was and finding.now) + said
    return f"missing in {_runs(1 - new)} of {whom}, though every one in {before.name} has it"


def _runs(share: float) -> str:
    if share in (0, 1):
        return "every run" if share else "no run"
    return f"{min(max(share, 0.01), 0.99):.0%} of the runs"


def _figure(size: float) -> str:
    return f"{size:,.0f}" if size >= 100 else f"{size:.3g}"
