"""What a stage's check concludes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Verdict = Literal["ok", "fault", "unknown"]
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    summary: str
    """One sentence. For `ok`, what was checked against what. For `unknown`, what would tell."""
    kind: str | None = None
    """Of a fault: a fixed phrase that quotes nothing. Servers record it, and `why` counts by it."""
    details: tuple[str, ...] = ()
    """Lines of evidence, printed below the summary."""
    notes: tuple[str, ...] = ()
    """What is worth knowing, but did not touch this request."""
    by_caller: bool = False
    """The caller ended the answer itself. A fault in a later stage is then the cause."""
    layer: int | None = None
    token: int | None = None
    """A position in the output, from 0."""
    message: int | None = None
    """A position in the request's messages, from 0."""
    line: str | None = None
    """The text of the line at fault, in the prompt or the template."""


def first_fault(findings: Iterable[tuple[_Key, Finding]]) -> tuple[_Key, Finding] | None:
    """The cause, among findings in the order of their stages."""
    faults = (each for each in findings if each[1].verdict == "fault")
    return min(faults, key=lambda each: each[1].by_caller, default=None)


def ok(summary: str, **more: Any) -> Finding:
    return Finding("ok", summary, **more)


def unknown(summary: str, **more: Any) -> Finding:
    return Finding("unknown", summary, **more)


def fault(kind: str, summary: str, *details: str | None, **more: Any) -> Finding:
    """Empty details are left out."""
    return Finding("fault", summary, kind, tuple(filter(None, details)), **more)
