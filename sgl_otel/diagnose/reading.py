"""Turns a recorded call into cases: from the server's record, or else from the client's trace."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from sgl_otel._core import logprobs
from sgl_otel._core.errors import SettingError
from sgl_otel._core.names import diagnose, server
from sgl_otel._core.settings import CAPTURE_CONTENT
from sgl_otel.diagnose import checkpoint, clients, storage
from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.checkpoint import Checkpoint
from sgl_otel.diagnose.record import Record
from sgl_otel.diagnose.wording import listed
from sgl_otel.query.calls import Call, is_server_span
from sgl_otel.query.records import Span
from sgl_otel.query.traces import Trace

_PROMPTS_OFF = "start the server with SGL_OTEL_SERVER_PROMPTS=1"
_REDACTED = "record it with no redact callback and no credential in its text"
_NOT_REACHED = "the request ended before that was recorded"
_ONLY_CLIENT = "it takes the server's record (SGL_OTEL=1 on SGLang or vLLM)"
_CONTENT_OFF = f"the client recorded no text (capture_content=False, or {CAPTURE_CONTENT})"


class WrongReference(SettingError):
    """`--model` is not the kind of model that was served."""


@dataclass(frozen=True)
class Evidence:
    """All that is known of one call."""

    call: Call
    cases: list[Case]
    """One for each choice of each prompt."""
    notes: list[str] = field(default_factory=list)
    damage: str | None = None
    """What was recorded but did not arrive."""


def read_call(call: Call, trace: Trace, inquiry: Inquiry) -> Evidence:
    """Raises RecordError or WrongReference."""
    index = call.span.attributes.get(server.PROMPT_INDEX)
    request = None if index is None else trace.spans.get(call.span.parent_id or "")
    spans = [call.span, *call.served] if request is None else [request]
    holders = [each for each in spans if diagnose.RECORD in each.attributes]
    stored = storage.read(trace.with_content(trace.spans[holders[-1].span_id])) if holders else None
    if stored is None:
        return _without_record(call, trace, inquiry)
    records = stored.records
    if isinstance(index, int):
        records = records[index : index + 1] or records
    lost = list(stored.lost)
    missing = _REDACTED if stored.redacted else _PROMPTS_OFF
    cases: list[Case] = []
    notes: list[str] = []
    for record in records:
        lost += _add_worker_spans(record, holders[-1], trace)
        if stored.redacted:  # Redaction changes each copy of a text in its own way.
            choices = [replace(each, text=None) for each in record.choices]
            record = replace(record, text=None, choices=choices)
        reference = _reference(record, inquiry, notes)
        reason = "the record is not whole" if lost else _NOT_REACHED if record.text else missing
        indexes = range(len(record.choices) or 1)
        cases += [Case(record, at, reference, inquiry, reason, call, trace) for at in indexes]
    damage = lost and (
        f"The record's {listed(dict.fromkeys(lost))} did not arrive whole: the backend cut them, "
        "or they are in a content file on the server. Run `why` on the server's own data folder, "
        "or on an export of it."
    )
    return Evidence(call, cases, list(dict.fromkeys(notes)), damage or None)


def _without_record(call: Call, trace: Trace, inquiry: Inquiry) -> Evidence:
    record = clients.record_of(call)
    notes, missing = [], _ONLY_CLIENT
    if any(map(is_server_span, (call.span, *call.served))):
        if record.error:
            missing = _NOT_REACHED
        else:
            notes.append("The server kept no record of it: it ran an older sgl-otel, or died.")
    elif record.choices and not any(each.text for each in record.choices):
        notes.append(f"Little could be checked, since {_CONTENT_OFF}.")
    indexes = range(len(record.choices) or 1)
    reference = inquiry.reference
    cases = [Case(record, at, reference, inquiry, missing, call, trace) for at in indexes]
    return Evidence(call, cases, notes, call.span.incomplete)


def _add_worker_spans(record: Record, request: Span, trace: Trace) -> list[str]:
    """The process that samples writes a child span for each choice. Returns what was cut."""
    lost = []
    by_id = {each.id: each for each in record.choices}
    for _, span in trace.walk(request.span_id):
        ids = span.attributes.get(server.REQUEST_IDS)
        if span.name != server.LOGPROBS_SPAN or not ids or (choice := by_id.get(ids[0])) is None:
            continue
        choice.batch_size = span.attributes.get(server.BATCH_SIZE, choice.batch_size)
        choice.retractions = span.attributes.get(server.RETRACTIONS, choice.retractions)
        span = trace.with_content(span)
        text = next((e.attributes.get(server.LOGPROBS) for e in span.events if e.attributes), None)
        if choice.tokens is None or not isinstance(text, str):
            continue
        try:
            entries = logprobs.from_text(text)
        except ValueError:
            entries = b"?"
        if span.incomplete or len(entries) % logprobs.SIZE:
            lost.append("logprobs")
        else:  # vLLM samples on for a step or more after a stop string.
            choice.tokens.logprobs = entries[: len(choice.tokens.ids) * logprobs.SIZE]
    return lost


def _reference(record: Record, inquiry: Inquiry, notes: list[str]) -> Checkpoint | None:
    served = record.server
    if reference := inquiry.reference:
        if mismatch := _mismatch(record, reference):
            raise WrongReference(f"--model {reference.name} is not what was served: {mismatch}")
        return reference
    if served is None or not served.model:
        return None
    if (key := ("served checkpoint", served.model, served.revision)) not in inquiry.cache:
        inquiry.cache[key] = checkpoint.served(served.model, served.revision)
    found: Checkpoint | None = inquiry.cache[key]
    if found and (mismatch := _mismatch(record, found)):
        notes.append(f"{served.model} has changed since it was served: {mismatch}.")
        return None
    return found


def _mismatch(record: Record, reference: Checkpoint) -> str | None:
    """A fault changes none of these: with another value, the weights would not have loaded."""
    config = reference.config
    inner = config.get("text_config") or config
    served = record.files.config if record.files else {}
    pairs = {
        "model_type": (record.server and record.server.model_type, config.get("model_type")),
        "vocab_size": (record.server and record.server.vocabulary_size, inner.get("vocab_size")),
        "hidden_size": (
            (served.get("text_config") or served).get("hidden_size"),
            inner.get("hidden_size"),
        ),
    }
    if served.get("architectures") and served["architectures"] == config.get("architectures"):
        del pairs["model_type"]  # Engines rename some types as they load them.
    return next(
        (
            f"it has {key} {theirs}, and the server had {ours}"
            for key, (ours, theirs) in pairs.items()
            if ours and theirs and ours != theirs
        ),
        None,
    )
