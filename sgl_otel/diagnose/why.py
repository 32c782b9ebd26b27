"""Runs every stage's check on a call, and names the first that went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

from sgl_otel.diagnose import stages
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, first_fault, unknown
from sgl_otel.diagnose.reading import Evidence
from sgl_otel.diagnose.stages.parameters import SURPRISING_DEFAULT

_WORST_FIRST = ("fault", "unknown", "ok")


@dataclass(frozen=True)
class Diagnosis:
    evidence: Evidence
    stages: dict[str, Finding]
    """In the order of a request's path, without the stages that it did not use."""

    @property
    def cause(self) -> tuple[str, Finding] | None:
        return first_fault(self.stages.items())

    @property
    def notes(self) -> list[str]:
        own = [note for finding in self.stages.values() for note in finding.notes]
        damage = [self.evidence.damage] if self.evidence.damage else []
        return list(dict.fromkeys([*damage, *self.evidence.notes, *own]))


def diagnose(calls: Sequence[Evidence]) -> list[Diagnosis]:
    found: list[dict[str, Finding]] = [{} for _ in calls]
    for stage in stages.ORDER:
        if stage == "prompt" and not any(each.cases[0].inquiry.quote for each in calls):
            continue
        module = import_module(f"{stages.__name__}.{stage}")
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
    if not stages.passes_through(cases[0].record, stage):
        return None
    if not _can_see(stage, cases[0]):
        return unknown(cases[0].missing) if cases[0].record.chat or stage != "template" else None
    findings = []
    for number, case in enumerate(cases):
        finding = _with_servers_finding(stage, case, module.check(case))
        if finding and finding.verdict == "fault" and len(cases) > 1:
            label = f"Prompt {number}" if once else f"Choice {number}"
            finding = replace(finding, summary=f"{label}: {finding.summary}")
        findings += [finding] if finding else []
    findings.sort(key=lambda each: (_WORST_FIRST.index(each.verdict), each.by_caller))
    worst = findings[0] if findings else None
    if worst and worst.verdict == "ok" and evidence.damage:
        return unknown("the record is not whole", notes=worst.notes)
    return worst


def _with_servers_finding(stage: str, case: Case, own: Finding | None) -> Finding | None:
    """The server ran the cheap checks while it had the text, even if it did not keep it."""
    record, found = case.record, case.record.finding
    has_text = record.text is not None and record.tokens is not None
    if found and (found.stage, found.choice) == (stage, case.index) and not record.error:
        if own and own.verdict == "fault" and (own.kind == found.kind or not own.by_caller):
            return own
        # With the same evidence and a reference too, an `ok` knows better than the server did.
        if own and own.verdict == "ok" and (has_text or found.kind == SURPRISING_DEFAULT):
            return own
        where = "" if found.message is None else f", at message {found.message}"
        where += "" if found.token is None else f", at output token {found.token}"
        summary = f"The server's own check found: {found.kind}{where}."
        hint = None if has_text else f"to see the text, {case.missing}"
        return fault(found.kind, summary, hint, message=found.message, token=found.token)
    # The server keeps only its first finding.
    was_cleared = record.checked and stage in stages.NEED_NO_MODEL and found is None
    if own and own.verdict == "unknown" and was_cleared and record.text is None:
        summary = f"the server's own check found nothing; to see more, {case.missing}"
        return replace(own, summary=summary)
    return own
