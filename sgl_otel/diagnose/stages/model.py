"""Whether the logits are the reference's and, with a fingerprint, the layer where they depart."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, unknown
from sgl_otel.diagnose.numerics import recorded
from sgl_otel.diagnose.numerics.configs import differing_keys


def prepare(cases: Sequence[Case]) -> None:
    waiting = []
    for case in cases:
        if case.choice.output_tokens == 0:
            case.inquiry.cache["model", case] = None
        elif reason := _nothing_to_judge(case):
            case.inquiry.cache["model", case] = unknown(reason)
        else:
            waiting.append(case)
    if waiting:
        # Its imports take longer than all the other stages.
        from sgl_otel.diagnose.numerics.judging import judge_all

        for case, finding in judge_all(waiting):
            case.inquiry.cache["model", case] = finding


def check(case: Case) -> Finding | None:
    if ("model", case) not in case.inquiry.cache:
        prepare([case])
    finding: Finding | None = case.inquiry.cache.pop(("model", case))
    if finding is None:
        return None
    if (finding.kind, finding.token) == ("logits differ", 0) and _may_lack_prompt(case):
        return unknown("the server cut the prompt, and the record may not hold the part it kept")
    served = case.record.files.config if case.record.files else {}
    keys = differing_keys(served, case.reference.config) if case.reference else []
    cached, length = case.record.cached_tokens, case.record.prompt_tokens
    source = f"{cached or 'none'} of the prompt's {length} tokens came from the prefix cache"
    if finding.verdict == "fault":
        return replace(finding, details=(*finding.details, *keys, *[source] * (cached is not None)))
    if finding.verdict == "ok" and cached:
        finding = replace(finding, summary=f"{finding.summary}; {source}")
    return replace(finding, notes=(*finding.notes, *keys))


def _may_lack_prompt(case: Case) -> bool:
    """A scheduler that cuts a prompt reports only the length that is left."""
    return case.was_truncated and not case.record.parameters.get("truncate_prompt_tokens")


def _nothing_to_judge(case: Case) -> str | None:
    if recorded.fingerprint_texts(case):
        return None
    if isinstance(scores := recorded.scores(case), str):
        return scores
    is_finite = all(math.isfinite(each.logsumexp) for each in scores if each)
    return recorded.why_no_reference(case) if is_finite else None
