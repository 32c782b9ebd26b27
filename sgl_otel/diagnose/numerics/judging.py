"""Has the reference score the recorded tokens, here or on a server, and judges the numbers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from sgl_otel._core.errors import Error, require
from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.findings import Finding, unknown
from sgl_otel.diagnose.numerics import recorded, verdicts
from sgl_otel.diagnose.numerics.numbers import Numbers, gather
from sgl_otel.diagnose.reference.queries import Answer, ReferenceFailed, ScoreRequest
from sgl_otel.diagnose.reference.remote import RemoteReference

_Scorer = Callable[[Sequence[ScoreRequest]], Iterator[tuple[ScoreRequest, Answer]]]


def judge_all(cases: Sequence[Case]) -> Iterator[tuple[Case, Finding]]:
    """Together, so that each reference is loaded once and its passes are shared."""
    waiting: dict[object, dict[ScoreRequest, tuple[Case, Numbers]]] = defaultdict(dict)
    for case in cases:
        found = _without_reference(case)
        if isinstance(found, Numbers):
            waiting[case.reference and case.reference.folder][found.query()] = case, found
        else:
            yield case, found
    for group in waiting.values():
        try:
            score, against = _scorer(next(iter(group.values()))[0])
        except Error as error:
            yield from ((case, unknown(str(error))) for case, _ in group.values())
            continue
        for query, answer in score(list(group)):
            case, numbers = group[query]
            if isinstance(answer, ReferenceFailed):
                yield case, unknown(str(answer))
            else:
                yield case, verdicts.judge(case, numbers, answer, against)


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


def _scorer(case: Case) -> tuple[_Scorer, str]:
    """With what findings call it. `--url` may be a server that can answer, but not score ids."""
    reference, inquiry = case.reference, case.inquiry
    if inquiry.url:
        try:
            remote = RemoteReference(inquiry.url)
            return remote.answer, remote.name
        except ReferenceFailed:
            if not (reference and _has_weights(reference)):
                raise
    assert reference is not None
    model = _load(reference, inquiry)
    from sgl_otel.diagnose.reference import local

    return partial(local.answer, model, progress=inquiry.progress), verdicts.LOCAL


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
