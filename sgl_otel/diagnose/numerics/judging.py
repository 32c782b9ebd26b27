"""Has the reference score the recorded tokens, here or on a server, and judges the numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sgl_otel._core.errors import Error, require
from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.findings import Finding, unknown
from sgl_otel.diagnose.numerics import recorded, verdicts
from sgl_otel.diagnose.numerics.numbers import Numbers, gather
from sgl_otel.diagnose.reference.queries import ReferenceFailed, ReferenceScores
from sgl_otel.diagnose.reference.remote import RemoteReference

_Waiting = list[tuple[Case, Numbers]]
_Result = tuple[Case, Finding]


def judge_all(cases: Sequence[Case]) -> Iterator[_Result]:
    """Together, so that each reference is loaded once and its passes are shared."""
    waiting: dict[object, _Waiting] = defaultdict(list)
    for case in cases:
        found = _without_reference(case)
        if isinstance(found, Numbers):
            waiting[case.reference and case.reference.folder].append((case, found))
        else:
            yield case, found
    for group in waiting.values():
        yield from _with_reference(group)


def _without_reference(case: Case) -> Numbers | Finding:
    """The numbers, if a reference is to judge it."""
    numbers = gather(case)
    if isinstance(numbers, str):
        return unknown(numbers)
    if broken := verdicts.not_finite(case, numbers):
        return broken
    if case.record.adapter:
        return unknown(f"it ran with the adapter {case.record.adapter}, which the reference lacks")
    if case.record.media:
        return unknown("the prompt has an image, a video or a sound, which the reference lacks")
    if reason := recorded.why_no_reference(case):
        return unknown(reason)
    return numbers


def _with_reference(group: _Waiting) -> Iterator[_Result]:
    reference, inquiry = group[0][0].reference, group[0][0].inquiry
    try:
        if inquiry.url:
            try:
                remote = RemoteReference(inquiry.url)
            except ReferenceFailed:
                if not (reference and _has_weights(reference)):
                    raise
            else:
                yield from _ask(remote, group)
                return
        assert reference is not None
        yield from _run(_load(reference, inquiry), group)
    except Error as error:
        yield from ((case, unknown(str(error))) for case, _ in group)


def _ask(remote: RemoteReference, group: _Waiting) -> Iterator[_Result]:
    for case, numbers in group:
        try:
            answer: ReferenceScores | ReferenceFailed = remote.answer(numbers.query())
        except ReferenceFailed as error:
            answer = error
        yield case, _judge(case, numbers, answer, remote.name)


def _run(model: Any, group: _Waiting) -> Iterator[_Result]:
    from sgl_otel.diagnose.reference import local

    asked = {numbers.query(): (case, numbers) for case, numbers in group}
    for query, answer in local.answer(model, list(asked), group[0][0].inquiry.progress):
        case, numbers = asked[query]
        yield case, _judge(case, numbers, answer, verdicts.LOCAL)


def _judge(
    case: Case, numbers: Numbers, answer: ReferenceScores | Exception, against: str
) -> Finding:
    if isinstance(answer, Exception):
        return unknown(str(answer))
    return verdicts.judge(case, numbers, answer, against)


def _load(reference: Checkpoint, inquiry: Inquiry) -> Any:
    if (key := ("model", reference.folder)) not in inquiry.cache:
        if reference.is_served and not _has_weights(reference):
            raise ReferenceFailed(f"{reference.name} has no weights here: give --model or --url")
        inquiry.progress(f"Loading {reference.name}")
        require("torch", "all")
        from sgl_otel.diagnose.reference.loading import load_model

        source = str(reference.folder) if _has_weights(reference) else reference.name
        inquiry.cache[key] = load_model(source)
    return inquiry.cache[key]


def _has_weights(reference: Checkpoint) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in reference.folder.iterdir())
