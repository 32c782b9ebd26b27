"""What `why` prints, for one call and for many."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from sgl_otel.cli.render.terminal import counted, one_line
from sgl_otel.diagnose.groups import Group, Trait
from sgl_otel.diagnose.why import Diagnosis

_STYLES = {"fault": "bold red", "ok": "green", "unknown": "yellow"}
_PLACES = ("layer", "token", "message", "line")


def one_lines(diagnosis: Diagnosis, notes: Sequence[str]) -> list[Text]:
    cause = diagnosis.cause
    if cause:
        stage, finding = cause
        lines = [
            Text.assemble((f"cause: {stage}.", _STYLES["fault"]), " ", one_line(finding.summary))
        ]
        lines += [Text(f"  {one_line(each)}") for each in finding.details]
    else:
        count = sum(each.verdict == "unknown" for each in diagnosis.stages.values())
        but = f", but {counted(count, 'stage')} could not be judged" if count else ""
        lines = [Text(f"no cause found{but}.", "bold")]
    if basis := _basis(diagnosis):
        lines.append(Text(one_line(basis), "dim"))
    lines += [Text(), *_stage_lines(diagnosis)]
    return lines + [Text()] * bool(notes) + [Text(f"note: {one_line(each)}") for each in notes]


def _basis(diagnosis: Diagnosis) -> str | None:
    """What the call could not be checked against."""
    case = diagnosis.evidence.cases[0]
    if case.record.server is None:
        return "With no record from the server, only the reply could be checked."
    if case.reference is None:
        return "There is no reference, since the served checkpoint is not here: --model names one."
    if case.reference.is_served:
        return (
            "The reference is the served checkpoint, so a fault in its own files cannot be seen: "
            "--model names another."
        )
    return None


def _stage_lines(diagnosis: Diagnosis) -> Iterator[Text]:
    """Stages that are unknown for one reason share a line."""
    rows = defaultdict(list)
    cause = diagnosis.cause
    for stage, finding in diagnosis.stages.items():
        if not cause or stage != cause[0]:
            rows[finding.verdict, finding.summary].append(stage)
    for verdict in _STYLES:
        for (own, summary), stages in rows.items():
            if own == verdict:
                label = (f"  {verdict:<9}", _STYLES[verdict])
                names = f"{stages[0]:<13}" if len(stages) == 1 else f"{', '.join(stages)}: "
                yield Text.assemble(label, names, (one_line(summary), "dim"))
                for detail in diagnosis.stages[stages[0]].details:
                    yield Text(f"{'':24}{one_line(detail)}", "dim")


def one_json(diagnosis: Diagnosis, notes: Sequence[str]) -> dict[str, Any]:
    basis = _basis(diagnosis)
    return {
        "cause": _cause_json(diagnosis),
        "stages": [
            {"stage": stage, "verdict": each.verdict, "summary": each.summary}
            for stage, each in diagnosis.stages.items()
        ],
        "notes": [*notes, basis] if basis else list(notes),
    }


def _cause_json(diagnosis: Diagnosis) -> dict[str, Any] | None:
    if diagnosis.cause is None:
        return None
    stage, finding = diagnosis.cause
    places = {name: value for name in _PLACES if (value := getattr(finding, name)) is not None}
    said = {"kind": finding.kind, "summary": finding.summary, "details": finding.details}
    return {"stage": stage, **said, **places}


def many_lines(diagnoses: Sequence[Diagnosis], groups: Sequence[Group]) -> list[Text]:
    faulty = sum(len(group.members) for group in groups)
    lines = [Text(f"{counted(len(diagnoses), 'call')}, {faulty or 'none'} with a cause.", "bold")]
    lines += [Text(each, "dim") for each in dict.fromkeys(filter(None, map(_basis, diagnoses)))]
    width = len(f"{faulty:,}") + 2
    indent = " " * (width + 2)
    for group in groups:
        example = group.members[0]
        title = (f"{group.stage}: {group.kind}", _STYLES["fault"])
        summary = one_line(example.stages[group.stage].summary)
        lines += [Text(), Text.assemble(f"{len(group.members):>{width},}  ", title)]
        lines.append(Text(f"{indent}{example.evidence.call.span.span_id}  {summary}"))
        lines += [Text(f"{indent}{one_line(_sentence(each, group))}") for each in group.traits]
    if unseen := _unknown(diagnoses):
        counts = ", ".join(f"{stage} in {count:,}" for stage, count in unseen.items())
        lines += [Text(), Text(f"Not judged, among the calls with no cause: {counts}.", "yellow")]
    return lines


def _sentence(trait: Trait, group: Group) -> str:
    ours = f"{trait.faulty:,} of these {len(group.members):,}"
    return f"{trait.name}: {ours}, and {trait.others:,} of the other {trait.of_others:,}"


def _unknown(diagnoses: Sequence[Diagnosis]) -> Counter[str]:
    return Counter(
        stage
        for each in diagnoses
        if not each.cause
        for stage, finding in each.stages.items()
        if finding.verdict == "unknown"
    )


def many_json(
    diagnoses: Sequence[Diagnosis], groups: Sequence[Group], notes: Sequence[str]
) -> dict[str, Any]:
    causes = [
        {
            **(_cause_json(group.members[0]) or {}),
            "count": len(group.members),
            "example": group.members[0].evidence.call.span.span_id,
            "trace_ids": [each.evidence.call.span.trace_id for each in group.members],
            "sets_apart": [_sentence(each, group) for each in group.traits],
        }
        for group in groups
    ]
    bases = dict.fromkeys(filter(None, map(_basis, diagnoses)))
    unseen = _unknown(diagnoses)
    return {"calls": len(diagnoses), "causes": causes, "unknown": unseen, "notes": [*notes, *bases]}
