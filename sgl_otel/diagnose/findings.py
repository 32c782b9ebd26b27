"""What a stage's check concludes."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["ok", "fault", "unknown"]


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
    layer: int | None = None
    token: int | None = None
    """A position in the output, from 0."""
    message: int | None = None
    """A position in the request's messages, from 0."""
    line: str | None = None
    """The text of the line at fault, in the prompt or the template."""


def ok(summary: str, **more: Any) -> Finding:
    return Finding("ok", summary, **more)


def unknown(summary: str, **more: Any) -> Finding:
    return Finding("unknown", summary, **more)


def fault(kind: str, summary: str, *details: str, **more: Any) -> Finding:
    return Finding("fault", summary, kind, details, **more)
