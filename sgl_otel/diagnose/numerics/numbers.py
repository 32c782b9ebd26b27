"""The numbers that were recorded of one answer, and their errors against the reference's."""

from dataclasses import dataclass

import numpy as np

from sgl_otel._core.logprobs import TOP, TokenScores
from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.numerics import recorded
from sgl_otel.diagnose.reference.queries import Precision, ReferenceScores, Scored, ScoreRequest
from sgl_otel.dumps.compare.judge.noise import RunConditions
from sgl_otel.dumps.compare.measure import RowErrors
from sgl_otel.dumps.dtypes import DTYPES, Array
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.fingerprint import COLUMNS, Fingerprint, read_fingerprints
from sgl_otel.dumps.records import Tap

_STORED = DTYPES["BF16"]
"""The dtype of a fingerprint's values."""
_LOWEST = -60.0
"""Logprobs below this are all alike."""
_OVERTURNED = 0.5
"""The share that counts of the error from overturning all close calls: a server overturns few."""
_ASSUMED_NOISE = {"float32": 2.5e-4, "float16": 7e-4, "bfloat16": 2.75e-3}
"""Where it cannot be measured: in nats, for each unit of the logits' size."""
_LEAST_SIZE = 16


@dataclass(frozen=True, eq=False)
class Numbers:
    prompt: list[int]
    output: list[int]
    scores: list[TokenScores | None]
    """One for each output token."""
    fingerprint: Fingerprint | None
    precision: Precision

    @property
    def rows(self) -> Array:
        """The fingerprint's rows that are of this answer: a server may compute past its end."""
        if self.fingerprint is None:
            return np.zeros(0, int)
        ids, positions = np.array(self.prompt + self.output[:-1]), self.fingerprint.positions
        inside = np.flatnonzero(positions < len(ids))
        return np.asarray(inside[ids[positions[inside]] == self.fingerprint.token_ids[inside]])

    @property
    def tokens(self) -> Array:
        """For each of `rows`, the output token that it led to. Negative inside the prompt."""
        positions = self.fingerprint.positions[self.rows] if self.fingerprint else self.rows
        return np.asarray(positions - len(self.prompt) + 1)

    def query(self) -> ScoreRequest:
        wanted = [each.top_ids if each else (0,) * TOP for each in self.scores]
        return ScoreRequest(
            self.prompt + self.output[:-1],
            np.array(wanted),
            self.precision,
            self.fingerprint.taps if self.fingerprint and len(self.rows) else (),
            (self.tokens + len(self.prompt) - 1).tolist(),
        )

    def logprob_errors(self, answer: ReferenceScores) -> tuple[Array, Array]:
        """For each output token, the rms error of its top logprobs, and its noise."""
        errors, noise = np.full((2, len(self.output)), np.nan)
        for at, scores in enumerate(self.scores):
            if scores is None:
                continue
            served = np.clip(scores.top_logprobs, _LOWEST, 0)
            errors[at] = _rms(_errors(scores, served, answer.exact, at))
            if answer.rounded:
                exact = np.clip(answer.exact.logprobs[at], _LOWEST, 0)
                noise[at] = max(
                    share * _rms(np.clip(run.logprobs[at], _LOWEST, 0) - exact)
                    for run, share in ((answer.rounded, 1), (answer.rerouted, _OVERTURNED))
                    if run
                )
            else:
                size = max(abs(scores.logsumexp), _LEAST_SIZE)
                noise[at] = size * _ASSUMED_NOISE[self.precision.dtype] * self._quantized_factor
            noise[at] = np.maximum(noise[at], DTYPES["F16"].rounding * (_rms(served) + 1))
        return errors, noise

    @property
    def _quantized_factor(self) -> float:
        return 20 if (self.precision.bits or 8) < 8 else 8 if self.precision.is_quantized else 1

    def tap_errors(self, answer: ReferenceScores) -> tuple[list[RowErrors], RunConditions]:
        """Each tap of the fingerprint that the reference has, in the judge's form."""
        fingerprint, rows, taps = self.fingerprint, self.rows, []
        for column, tap in enumerate(fingerprint.taps if fingerprint else ()):
            assert fingerprint is not None
            is_present = fingerprint.present[rows, column]
            if (exact := answer.exact.projections.get(tap)) is None or not is_present.any():
                continue
            served = np.where(is_present[:, None], fingerprint.values[rows, column], np.nan)
            with np.errstate(all="ignore"):
                gain = ((served - exact) * exact).sum(1) / (exact * exact).sum(1)
            errors = RowErrors(
                Tap(tap.key, tap.name, tap.layer, _STORED.code, (len(rows), COLUMNS)),
                section=None,
                rounding=_STORED.rounding,
                sources=(),
                is_converted=fingerprint.model.engine != "transformers",
                distance=np.linalg.norm(served - exact, axis=1),
                norm=np.where(is_present, answer.exact.norms[tap], np.nan),
                gain=np.where(is_present, np.nan_to_num(gain, posinf=0, neginf=0), np.nan),
            )
            scale = np.maximum(errors.scale, 1e-30)
            rounded = answer.rounded.projections[tap] if answer.rounded else exact
            errors.noise = np.linalg.norm(rounded - exact, axis=1) / scale
            if answer.rerouted:
                rerouted = np.linalg.norm(answer.rerouted.projections[tap] - exact, axis=1)
                errors.routing_noise = _OVERTURNED * rerouted / scale
            if tap.layer is not None and tap.layer in answer.margins:
                errors.margin = answer.margins[tap.layer][fingerprint.positions[rows]]
            taps.append(errors)
        conditions = RunConditions(
            steps=np.maximum(self.tokens, 0),
            layers=answer.layers,
            same_dtype=False,
            same_shapes=False,
            has_experts=answer.has_experts,
        )
        return taps, conditions


def gather(case: Case) -> Numbers | str:
    """Or else what is missing."""
    record, tokens, scores = case.record, case.choice.tokens, recorded.scores(case)
    try:
        fingerprint = read_fingerprints(recorded.fingerprint_texts(case)).get(case.choice.id)
    except DumpError as error:
        return str(error)
    if isinstance(scores, str) and not (fingerprint and tokens):
        return scores
    if not (record.server and record.tokens and record.tokens.prompt and tokens and tokens.ids):
        return "the record has no token ids for this prompt, as when it was given as embeddings"
    server, config = record.server, record.files.config if record.files else {}
    return Numbers(
        record.tokens.prompt,
        tokens.ids,
        [None] * len(tokens.ids) if isinstance(scores, str) else scores,
        fingerprint,
        Precision.declared(server.dtype, server.quantization, server.kv_cache_dtype, config),
    )


def _errors(scores: TokenScores, served: Array, exact: Scored, at: int) -> Array:
    """Where one side lists a token and the other does not, its last logprob is a bound."""
    top = np.clip(exact.top_logprobs[at], _LOWEST, 0)
    known = np.clip(exact.logprobs[at], _LOWEST, 0)
    errors = np.where(np.isnan(known), np.maximum(served - top[-1], 0), served - known)
    lost = top[:TOP][~np.isin(exact.top_ids[at, :TOP], scores.top_ids)] - served[-1]
    return np.concatenate([errors, lost[lost > _rms(errors)]])


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
