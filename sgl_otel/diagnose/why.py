"""Runs every stage's check on a call, and names the first that went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from sgl_otel.diagnose import stages
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, unknown
from sgl_otel.diagnose.reading import Evidence

_WORST_FIRST = ("fault", "unknown", "ok")


@dataclass(frozen=True)
class Diagnosis:
    evidence: Evidence
    stages: dict[str, Finding]
    """In the order of a request's path, without the stages that it did not use."""

    @property
    def cause(self) -> tuple[str, Finding] | None:
        faults = (each for each in self.stages.items() if each[1].verdict == "fault")
        return next(faults, None)

    @property
    def notes(self) -> list[str]:
        own = [note for finding in self.stages.values() for note in finding.notes]
        damage = [self.evidence.damage] if self.evidence.damage else []
        return list(dict.fromkeys([*damage, *self.evidence.notes, *own]))


def diagnose(calls: Sequence[Evidence]) -> list[Diagnosis]:
    found: list[dict[str, Finding]] = [{} for _ in calls]
    for stage in stages.ORDER:
        if find_spec(name := f"{stages.__name__}.{stage}") is None:
            continue
        module = import_module(name)
        if prepare := getattr(module, "prepare", None):
            prepare([case for each in calls for case in each.cases if _can_see(stage, case)])
        for evidence, findings in zip(calls, found, strict=True):
            if finding := _check(stage, module, evidence):
                findings[stage] = finding
    return [Diagnosis(*pair) for pair in zip(calls, found, strict=True)]


def _can_see(stage: str, case: Case) -> bool:
    return case.record.server is not None or stage in stages.SEEN_BY_CLIENTS


def _check(stage: str, module: ModuleType, evidence: Evidence) -> Finding | None:
    """The worst finding among the call's choices."""
    once = stage in stages.BEFORE_OUTPUT
    cases = [case for case in evidence.cases if case.index == 0 or not once]
    if not _can_see(stage, cases[0]):
        return unknown(cases[0].missing) if cases[0].record.chat or stage != "template" else None
    findings = []
    for number, case in enumerate(cases):
        finding: Finding | None = module.check(case)
        if finding is None or finding.verdict == "unknown":
            finding = _as_the_server_found(stage, case, finding)
        if finding and finding.verdict == "fault" and len(cases) > 1:
            label = f"Prompt {number}" if once else f"Choice {number}"
            finding = replace(finding, summary=f"{label}: {finding.summary}")
        findings += [finding] if finding else []
    worst = min(findings, key=lambda each: _WORST_FIRST.index(each.verdict), default=None)
    if worst and worst.verdict == "ok" and evidence.damage:
        return unknown("the record is not whole", notes=worst.notes)
    return worst


def _as_the_server_found(stage: str, case: Case, finding: Finding | None) -> Finding | None:
    """The server ran the cheap checks while it had the text, even if it did not keep it."""
    record = case.record
    if record.text is not None and record.tokens is not None:
        return finding
    found = record.finding
    if found and found.stage == stage and found.choice == case.index:
        where = "" if found.message is None else f", at message {found.message}"
        where += "" if found.token is None else f", at output token {found.token}"
        summary = f"The server's own check found: {found.kind}{where}."
        hint = f"the text was not seen here: {case.missing}"
        return fault(found.kind, summary, hint, message=found.message, token=found.token)
    order = stages.NEED_NO_MODEL
    if finding and record.checked and stage in order[: order.index(found.stage) if found else None]:
        summary = f"the server's own check found nothing; to see more, {case.missing}"
        return replace(finding, summary=summary)
    return finding
