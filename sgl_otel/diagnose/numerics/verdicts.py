"""Judges one answer's logprobs and fingerprint against the reference's, and words the result."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault, ok, unknown
from sgl_otel.diagnose.numerics.numbers import Numbers
from sgl_otel.diagnose.reference.queries import ReferenceScores
from sgl_otel.diagnose.wording import counted
from sgl_otel.dumps.compare import lost_layers
from sgl_otel.dumps.compare.judge.logits import Departure, find_departure, typical
from sgl_otel.dumps.compare.judge.noise import RunConditions
from sgl_otel.dumps.compare.judge.taps import find_faults, noise_levels, related_taps
from sgl_otel.dumps.compare.judge.windows import median
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import Array

LOCAL = "the reference"
"""What a request is judged against, unless that is another server."""
_FEWEST_TOKENS = 4
_DOUBTFUL = 1.7
"""A ratio of the logprobs' error to their noise. Healthy servers give about 1."""
_DOUBTFUL_TAP, _DOUBTFUL_ROWS = 2.5, 12
"""The same for a tap's median error, over at least so many tokens."""
_TOO_NOISY = 0.1
"""Noise that would hide most faults. Healthy models have as much in a tap or two."""
_NEEDS_FINGERPRINT = (
    "a fingerprint would name the layer: run with SGLANG_GRAPH_DEBUG=1 "
    "SGLANG_GRAPH_DEBUG_MODE=flight"
)
_UNSURE = "more than is usual, but too little to be sure of"
_NEEDS_LOCAL = "without --url, the fingerprint would name the layer"
_WORDS = {"B's": "the served", "A's": "the reference's", "rows": "tokens"}
"""The judge speaks of two runs and their rows."""


@dataclass(frozen=True)
class _Located:
    """Where a fingerprint departs."""

    key: str
    layer: int | None
    token: int
    """The first output token that it touched."""
    evidence: str


def not_finite(case: Case, numbers: Numbers) -> Finding | None:
    """This needs no reference."""
    entries = enumerate(numbers.scores)
    token = next((at for at, each in entries if each and not math.isfinite(each.logsumexp)), None)
    dtype = f"the model ran in {numbers.precision.dtype}"
    if fingerprint := numbers.fingerprint:
        values, present = fingerprint.values[numbers.rows], fingerprint.present[numbers.rows]
        for row, column in np.argwhere(~np.isfinite(values).all(axis=2) & present)[:1]:
            tap = fingerprint.taps[column]
            token = max(int(numbers.tokens[row]), 0) if token is None else token
            summary = f"{_place(tap.layer, tap.key)} is the first with NaN or Inf."
            return fault("not finite", summary, dtype, layer=tap.layer, token=token)
    if token is None:
        return None
    summary = f"The logits of output token {token} hold NaN or Inf."
    return fault("not finite", summary, dtype, token=token)


def judge(case: Case, numbers: Numbers, answer: ReferenceScores, against: str) -> Finding:
    errors, noise = numbers.logprob_errors(answer)
    departure = find_departure(errors, noise, is_routed=answer.has_experts)
    taps, conditions = numbers.tap_errors(answer)
    taps = related_taps(taps)
    located = _locate(numbers, answer, taps, conditions, departure is None) if taps else None
    layers = len({tap.tap.layer for tap in taps} - {None})
    agreement = bool(taps) * (
        f"the fingerprint agrees in {layers} of {answer.layers or layers} layers, "
        f"at {len(numbers.rows)} tokens"
    )
    hint = _NEEDS_LOCAL if numbers.fingerprint and against != LOCAL else _NEEDS_FINGERPRINT
    if located or departure:
        details = [located.evidence] if located else []
        if departure:
            details += _departure(case, numbers, answer, departure, against)
            if not located and _first(departure.rows) and errors[0] < 2 * noise[0]:
                details.append("output token 0, which the prefill gave, agrees")
        details += _wrong_inputs(case, numbers)
        if not located:
            where = f"{agreement}: the fault is after the last layer, or in other tokens"
            details.append(where if agreement else hint)
        return _fault(case, numbers, located, departure, details, against)
    known = ~np.isnan(errors + noise)
    if (count := int(known.sum())) < max(len(errors) / 2, 1):
        if all(numbers.scores):
            return unknown(f"the reference itself gives NaN under {numbers.precision}")
        missing = f"{len(errors) - count} of {len(errors)} tokens have no logprobs"
        return unknown(f"{agreement}, but {missing}" if agreement else missing)
    if answer.has_experts and (outlier := find_departure(errors, noise, is_routed=False)):
        return unknown(
            f"output token {_first(outlier.rows)} is off by {outlier.error:.2g} nats, but a "
            "router's close call can do that to a few tokens"
        )
    tokens = counted(count, "token")
    if max(count, len(numbers.rows) if agreement else 0) < _FEWEST_TOKENS:
        return unknown(f"the logprobs agree, but over only {tokens}")
    ratio = max(typical(np.maximum(errors[known], 1e-6)) / typical(noise[known]), 0.1)
    if ratio > _DOUBTFUL and not agreement:
        return unknown(
            f"top-5 logprobs are off by {ratio:.1f}× {numbers.precision} over {tokens}: "
            f"{_UNSURE}; {hint}"
        )
    if doubt := next(_doubts(numbers, taps, conditions), None):
        return unknown(doubt)
    assumed = "" if against == LOCAL else f" as assumed, against {against}"
    parts = [f"top-5 logprobs within {ratio:.1f}× of {numbers.precision}{assumed}, over {tokens}"]
    notes = [] if against == LOCAL else [f"A fault that {against} has too cannot be seen."]
    if numbers.precision.is_quantized:
        notes.append(
            f"With {numbers.precision}, the top logprobs are off by about {median(errors):.2g} "
            "nats. A smaller fault cannot be seen."
        )
    return ok("; ".join(filter(None, [*parts, agreement])), notes=tuple(notes))


def _locate(
    numbers: Numbers,
    answer: ReferenceScores,
    taps: list[RowErrors],
    conditions: RunConditions,
    logprobs_agree: bool,
) -> _Located | None:
    assert numbers.fingerprint is not None
    found = next(iter(find_faults(taps, conditions)), None)
    served = numbers.fingerprint.model.layers
    lost = lost_layers(served, answer.layers, "the server", LOCAL)
    if lost and (found is None or (taps[found.tap].tap.layer is None and found.tap)):
        first = min(served or 0, answer.layers or 0)
        return _Located(f"layers.{first}", first, 0, lost)
    if found is None or (logprobs_agree and _is_scaled_for_head(numbers, taps, taps[found.tap])):
        return None
    tap, tokens = taps[found.tap].tap, numbers.tokens[found.rows]
    decoded = numbers.fingerprint.decoded[numbers.rows]
    reworded = re.sub("|".join(_WORDS), lambda word: _WORDS[word[0]], found.evidence)
    evidence_line = f"in the fingerprint, {reworded}"
    if not (found.rows & ~decoded).any() and not decoded.all():
        evidence_line += "; the prefill agrees"
    return _Located(tap.key, tap.layer, max(int(tokens.min()), 0), evidence_line)


def _is_scaled_for_head(numbers: Numbers, taps: list[RowErrors], tap: RowErrors) -> bool:
    """Engines differ in whether the final norm's output is scaled for the head already."""
    is_final = tap is taps[-1] and tap.tap.layer is None
    return is_final and any(numbers.scores) and median(tap.relative) > 0.3


def _doubts(numbers: Numbers, taps: list[RowErrors], conditions: RunConditions) -> Iterator[str]:
    """Why a fingerprint in which no fault was found is no all-clear."""
    levels = noise_levels(taps, conditions, None)
    for tap, level in zip(taps, levels, strict=True):
        ratio = median(tap.relative) / (level or 1)
        is_unusual = ratio > _DOUBTFUL_TAP and len(numbers.rows) >= _DOUBTFUL_ROWS
        if is_unusual and not _is_scaled_for_head(numbers, taps, tap):
            yield f"{tap.tap.key} is off by {ratio:.1f}× {numbers.precision}: {_UNSURE}"
    noisy = sum(level > _TOO_NOISY for level in levels)
    if 4 * noisy > len(taps) and not numbers.precision.is_quantized:
        yield (
            f"no fault shows, but on this input {numbers.precision} alone changes {noisy} of "
            f"{len(taps)} taps by over {_TOO_NOISY:.0%}, which would hide most"
        )


def _fault(
    case: Case,
    numbers: Numbers,
    located: _Located | None,
    departure: Departure | None,
    details: list[str],
    against: str,
) -> Finding:
    starts = [located.token] if located else []
    token = min(starts + ([_first(departure.rows)] if departure else []))
    start = f"from output token {token}, {case.token(numbers.output[token])}"
    if located is None:
        return fault(
            "logits differ", f"The logits depart from {against} {start}.", *details, token=token
        )
    summary = f"{_place(located.layer, located.key)} departs from {against}, {start}."
    return fault("logits differ", summary, *details, layer=located.layer, token=token)


def _departure(
    case: Case, numbers: Numbers, answer: ReferenceScores, departure: Departure, against: str
) -> Iterator[str]:
    yield (
        f"the top-5 logprobs are off by {departure.error:.2g} nats in {departure.rows.sum()} of "
        f"{len(numbers.output)} tokens, {departure.error / departure.noise:.3g} times "
        f"{numbers.precision}"
    )
    for at in np.flatnonzero(departure.rows):
        scores, best = numbers.scores[at], int(answer.exact.top_ids[at, 0])
        if scores and scores.top_ids[0] != best:
            yield (
                f"at output token {at} the server's likeliest was {case.token(scores.top_ids[0])}, "
                f"and {against} has {case.token(best)}"
            )
            break


def _wrong_inputs(case: Case, numbers: Numbers) -> Iterator[str]:
    """The first output token that the model did not get back as its next input."""
    if fingerprint := numbers.fingerprint:
        tokens = (fingerprint.positions - len(numbers.prompt)).tolist()
        for at, given in zip(tokens, fingerprint.token_ids.tolist(), strict=True):
            if 0 <= at < len(numbers.output) - 1 and given != numbers.output[at]:
                yield f"the model was fed {case.token(given)} in place of output token {at}"
                return


def _place(layer: int | None, key: str) -> str:
    name = key.removeprefix(f"layers.{layer}").strip(".").removesuffix(".0").removesuffix(".output")
    if layer is None:
        return f"The output of {name}"
    return f"Layer {layer}'s {name}" if name not in ("", "output") else f"Layer {layer}"


def _first(rows: Array) -> int:
    return int(rows.argmax())
