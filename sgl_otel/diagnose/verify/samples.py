"""The sampler's check for `dump verify`, on the logits that a server's dumps hold."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.findings import Finding, fault
from sgl_otel.diagnose.numerics.sampling import SamplingRules
from sgl_otel.diagnose.record import ChoiceRecord, ChoiceTokens, Record, RequestTokens
from sgl_otel.diagnose.stages import sampler
from sgl_otel.dumps.compare.choices import chance, output_scores
from sgl_otel.dumps.tokens import Ranks, TokenSequence


def check_samples(
    steps: Sequence[Ranks], requests: Sequence[TokenSequence], records: Sequence[Record]
) -> Iterator[Finding]:
    """A request whose record is not at hand is held only to what temperature 1 could draw."""
    by_id = {choice.id: record for record in records for choice in record.choices}
    sampled = {r.id for file, *_ in steps for r in file.info.requests if r.sampled is not None}
    for sequence in requests:
        if record := by_id.get(sequence.request or ""):
            if finding := _with_parameters(steps, sequence, record):
                yield finding
        elif sequence.request in sampled and chance(output_scores(steps, sequence).values()) < 1e-4:
            yield fault(
                "wrong distribution",
                f"The tokens of request {sequence.request} are too unlikely under its own logits, "
                "unless it had a grammar or a high temperature.",
            )


def _with_parameters(
    steps: Sequence[Ranks], sequence: TokenSequence, record: Record
) -> Finding | None:
    rules = SamplingRules.of(record)
    scores = output_scores(steps, sequence, 1 if rules.is_greedy else rules.temperature)
    if not scores or (record.parameters.get("logit_bias") and not rules.bias):
        return None
    ids = [sequence.ids[position] for position in range(max(scores) + 1)]
    prompt, output = ids[: sequence.first_output], ids[sequence.first_output :]
    # A server may run a step past the end of its answer.
    length = next(each.output_tokens for each in record.choices if each.id == sequence.request)
    record = replace(
        record,
        tokens=record.tokens or RequestTokens(prompt),
        choices=[ChoiceRecord(tokens=ChoiceTokens(output[:length]))],
    )
    return sampler.judge(Case(record), [scores.get(len(prompt) + at) for at in range(len(output))])
