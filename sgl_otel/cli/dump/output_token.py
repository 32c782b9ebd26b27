"""`sgl-otel dump show --token`: the step that made one output token, and its top logits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from rich.text import Text

from sgl_otel.cli.render.table import table
from sgl_otel.cli.render.terminal import one_line
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.series import DumpFile
from sgl_otel.dumps.tokens import TokenSequence, join_ranks, logits_for, sequences, token_texts

_TOP = 5
_CONTEXT = 12


@dataclass(frozen=True)
class TopLogit:
    id: int
    text: str | None
    logit: float
    probability: float


@dataclass(frozen=True)
class OutputToken:
    number: int
    position: int
    request: str | None
    row: int
    """The row, in its step, whose logits it was sampled from."""
    id: int | None
    text: str | None
    before: str | None
    """The text that precedes it."""
    top_logits: list[TopLogit] | None


def find_token(
    files: list[DumpFile], number: int, request: str | None
) -> tuple[OutputToken, list[DumpFile]]:
    """Output tokens count from 0, or back from -1. Also returns the step's file on each rank."""
    if request is not None:
        files = [replace(file, request=request) for file in files if file.info.locates(request)]
    steps = join_ranks(files)
    sequence = _only(sequences(steps), request)
    count = sequence.end + 1 - sequence.first_output
    if not -count <= number < count:
        raise DumpError(f"there is no output token {number}: the dumps hold 0 to {count - 1}")
    position = sequence.first_output + number % count
    if (slot := sequence.slots.get(position - 1)) is None:
        raise DumpError(f"the step that made output token {number} was not saved")
    ranks, logits = steps[slot.step], logits_for(steps, sequence, position)
    token = sequence.ids.get(position)
    top = [] if logits is None else np.argsort(-logits)[:_TOP].tolist()
    if logits is not None and token is not None and token not in top and token < logits.size:
        top.append(token)
    before = [sequence.ids[p] for p in range(position - _CONTEXT, position) if p in sequence.ids]
    texts = token_texts(ranks[0].info, {*top, *before, *([] if token is None else [token])})
    likeliest = None
    if logits is not None and top:
        with np.errstate(all="ignore"):
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
        likeliest = [
            TopLogit(at, texts.get(at), float(logits[at]), float(weights[at])) for at in top
        ]
    found = OutputToken(
        number % count,
        position,
        sequence.request,
        slot.row,
        token,
        None if token is None else texts.get(token),
        "".join(texts[at] for at in before) if texts else None,
        likeliest,
    )
    is_named = sequence.request is not None and ranks[0].info.locates(sequence.request)
    return found, [replace(f, request=sequence.request) if is_named else f for f in ranks]


def token_lines(token: OutputToken) -> Iterator[Text]:
    name = "not recorded" if token.id is None else f"id {token.id}"
    name = name if token.text is None else f"{token.text!r} ({name})"
    place = f"position {token.position}, from row {token.row}"
    yield Text(one_line(f"output token {token.number}: {name}, {place}"), "bold")
    if token.before:
        yield Text(one_line(f"after {token.before!r}"), "dim")
    yield Text()
    if token.top_logits is None:
        yield Text("logits were not tapped: watch logits_processor on a server, or lm_head")
    else:
        rows = [(("token", "id", "logit", "probability", ""), "bold")]
        for each in token.top_logits:
            text = "-" if each.text is None else one_line(repr(each.text))
            numbers = str(each.id), f"{each.logit:.4g}", f"{each.probability:.3f}"
            rows.append(((text, *numbers, "◀ sampled" * (each.id == token.id)), ""))
        yield from table(rows, left_aligned=1)
    yield Text()


def _only(found: list[TokenSequence], request: str | None) -> TokenSequence:
    found = [sequence for sequence in found if sequence.ids] or found
    if not found:
        if request is not None:
            raise DumpError(f"no dump has the positions of a request {request!r}")
        raise DumpError(
            "these dumps do not record positions: pass token_ids and positions to gdebug.step, "
            "or choose a step with --step"
        )
    names = list(dict.fromkeys(repr(sequence.request) for sequence in found))
    if len(names) > 1:
        raise DumpError(f"choose a request with --request: {', '.join(names[:8])}")
    return found[-1]
