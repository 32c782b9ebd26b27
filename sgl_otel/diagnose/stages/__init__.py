"""A module for each stage that a request passes through.

Each has `check(case: Case) -> Finding | None`, where None means that the request did not use the
stage. Missing evidence is `unknown`, never `ok`. A module may also have
`prepare(cases: Sequence[Case]) -> None`, which `why` calls once before any `check`, for work that
is cheaper in bulk. Import numpy and torch only to use them, since that takes longer than the rest.
"""

from sgl_otel.diagnose.record import Record

ORDER = (
    *("parameters", "template", "tokenizer", "truncation", "model", "sampler"),
    *("grammar", "stop", "detokenizer", "parser", "prompt"),
)
BEFORE_OUTPUT = ORDER[:4]
"""These are checked once for a prompt. The others are checked for each choice."""
NEED_NO_MODEL = (*BEFORE_OUTPUT, "grammar", "stop", "detokenizer", "parser")
"""A server runs these itself."""
SEEN_BY_CLIENTS = ("parameters", "grammar", "stop", "parser", "prompt")
"""A client's trace holds some evidence of these."""


def passes_through(record: Record, stage: str) -> bool:
    """An embedding samples nothing, and its tokenizer may be meant to lose case or accents."""
    samples = record.server is None or "temperature" in record.parameters
    return (
        samples or stage in ("parameters", "truncation") or bool(record.error and stage == "stop")
    )
