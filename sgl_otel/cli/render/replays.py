"""What `replay` prints for many calls."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from sgl_otel.cli.render.terminal import excerpt, one_line
from sgl_otel.query.replay.checks import Outcome
from sgl_otel.query.replay.prepared import Replay

_MOST_ROWS = 20
_ANSWER_WIDTH = 70


def request_json(replay: Replay, notes: Sequence[str]) -> dict[str, Any]:
    return {"path": replay.request.path, "body": replay.request.body, "notes": notes}


def outcome_lines(outcomes: Sequence[Outcome]) -> list[Text]:
    """The failures, then the answers that changed, and last the counts."""
    failed = [each for each in outcomes if each.failure]
    changed = [each for each in outcomes if each.changed and not each.failure]
    lines = []
    for word, style, group in (("failed ", "red", failed), ("changed", "yellow", changed)):
        for each in group[:_MOST_ROWS]:
            said = [one_line(each.failure or ""), excerpt(each.answer, _ANSWER_WIDTH)]
            row = f"  {each.replay.call.span.span_id}  {': '.join(filter(None, said))}"
            lines.append(Text.assemble((word, style), row))
        if len(group) > _MOST_ROWS:
            lines.append(Text(f"… and {len(group) - _MOST_ROWS:,} more: --json lists them", "dim"))
    counts = _counts(outcomes)
    header = Text("  ".join(counts), "bold")
    totals = Text("  ".join(f"{count:>{len(name)},}" for name, count in counts.items()))
    return [*lines, *[Text()] * bool(lines), header, totals]


def outcomes_json(outcomes: Sequence[Outcome], notes: Sequence[str]) -> dict[str, Any]:
    results = [
        {
            "trace_id": each.replay.call.span.trace_id,
            "span_id": each.replay.call.span.span_id,
            "failure": each.failure,
            "changed": each.changed,
            "answer": each.answer,
        }
        for each in outcomes
    ]
    return {**_counts(outcomes), "results": results, "notes": notes}


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    failed = sum(each.failure is not None for each in outcomes)
    changed = sum(each.changed for each in outcomes)
    total = len(outcomes)
    return {"calls": total, "passed": total - failed, "failed": failed, "changed": changed}
