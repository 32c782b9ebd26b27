"""The records that a search returns from any source, and their JSON form."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from sgl_otel._core import names
from sgl_otel._core.names import clients
from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.journal import derived
from sgl_otel.journal.records import STATUS_ERROR, SpanRecord
from sgl_otel.query.messages import TOOL_CALL, parsed, reply_parts
from sgl_otel.query.messages.conversation import Conversation
from sgl_otel.query.messages.notebook import MOST_ROWS, html_table, turn_rows
from sgl_otel.query.request import sent_request
from sgl_otel.query.tool_problems import needs_text, with_tool_problems

Status = Literal["ok", "error", "unfinished"]
Prompt = str | list[dict[str, Any]]

STATUSES: tuple[Status, ...] = get_args(Status)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Event:
    name: str
    time_ns: int
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start_ns: int
    end_ns: int
    status: Status
    error: str | None
    service: str | None
    attributes: dict[str, Any] = field(repr=False)
    events: list[Event] = field(repr=False)
    incomplete: str | None
    """Why some of this span's text is not whole, or None where all of it is."""
    resource: dict[str, Any] = field(repr=False)
    """The attributes of the process that recorded it, such as `service.version`."""

    @property
    def start(self) -> datetime:
        return moment(self.start_ns)

    @property
    def duration(self) -> float:
        """In seconds."""
        return max(self.end_ns - self.start_ns, 0) / 1e9


@dataclass(frozen=True)
class Generation(Span):
    prompt: Prompt | None = field(repr=False)
    completions: list[str] = field(repr=False)
    """One for each choice."""

    @property
    def completion(self) -> str | None:
        return self.completions[0] if self.completions else None

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The tool calls of every choice, each with `choice`, `id`, `name` and `arguments`."""
        return [
            {"choice": index, "id": part.call_id, **parsed(part.text)}
            for index, parts in enumerate(reply_parts(self))
            for part in parts
            if part.kind == TOOL_CALL
        ]

    @property
    def request(self) -> dict[str, Any] | None:
        """The HTTP request's body, after redaction. None where no body was recorded."""
        sent = sent_request(self)
        return None if sent is None else sent.body

    @property
    def response(self) -> Any:
        """The reply's body, after redaction, or what a stream's events add up to. Else None."""
        return parsed(self.attributes.get(clients.RESPONSE_BODY))

    def __repr__(self) -> str:
        said = self.error or self.completion or [call["name"] for call in self.tool_calls]
        return f"<Generation {self.name!r} {self.span_id} {self.status}: {_BRIEF.repr(said or '')}>"

    def _repr_html_(self) -> str:
        rows = turn_rows(self, Conversation().add(self, ""))
        return html_table(f"{self.name}: {self.error or self.status}", rows)


@dataclass(frozen=True)
class Region(Span):
    spans: list[Span] = field(repr=False)
    """Every span below the region, oldest first."""

    @property
    def generations(self) -> list[Generation]:
        return [span for span in self.spans if isinstance(span, Generation)]

    @property
    def dumps(self) -> list[str]:
        return dump_uris([self, *self.spans])

    def __repr__(self) -> str:
        facts = f"{self.status}, {self.duration:.3f} s, {len(self.generations)} generations"
        return f"<Region {self.name!r} {self.trace_id} {facts}>"

    def _repr_html_(self) -> str:
        conversation, rows = Conversation(), []
        for number, generation in enumerate(self.generations[:MOST_ROWS], 1):
            rows.append((f"#{number}", f"{generation.name}  {generation.error or ''}"))
            rows += turn_rows(generation, conversation.add(generation, f"#{number}"))
        title = f"{self.name}: {self.status}, {self.duration:.3f} s, trace {self.trace_id}"
        return html_table(title, rows)


class Head(NamedTuple):
    """What is known of a span before it is read."""

    name: str
    trace_id: str
    span_id: str
    start_ns: int
    end_ns: int
    status: Status


class Results(list[Region]):
    """Regions, newest first. `notes` says why more may exist than are listed."""

    def __init__(self, regions: Iterable[Region] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(regions)
        self.notes = list(notes)

    @property
    def complete(self) -> bool:
        return not self.notes

    def _repr_html_(self) -> str:
        rows = [["start", "region", "trace", "seconds", "status", "calls", "last completion"]]
        for each in self[:MOST_ROWS]:
            calls, start = each.generations, f"{each.start.astimezone():%Y-%m-%d %H:%M:%S}"
            last = (calls[-1].completion or "")[:120] if calls else ""
            facts = f"{each.duration:.3f}", each.status, str(len(calls)), last
            rows.append([start, each.name, each.trace_id, *facts])
        return html_table(" ".join([f"{len(self):,} regions.", *self.notes]), rows)


def to_span(record: SpanRecord) -> Span:
    """It lacks the attributes that only restate its text, which `with_derived` adds."""
    attributes, resource = record.attributes, record.origin.resource
    if needs_text(attributes):
        attributes = with_tool_problems(attributes, record)
    status: Status = "error" if record.status == STATUS_ERROR else "ok"
    events = [Event(*each) for each in record.events]
    events += [Event(each.event, each.time_ns, {each.key: each.text}) for each in record.contents]
    incomplete = (
        f"{', '.join(record.cut)} of {record.name!r} is not whole: it was cut or damaged, or the "
        "rest is in the data folder of the machine that recorded it (SGL_OTEL_DIR)."
    )
    service = resource.get("service.name")
    fields = (
        *(record.name, record.trace_id, record.span_id, record.parent_id or None),
        *(record.start_ns, record.end_ns),
        "unfinished" if attributes.get(names.UNFINISHED) else status,
        *(record.message or None, service if isinstance(service, str) else None),
        *(attributes, events, incomplete if record.cut else None, resource),
    )
    if attributes.get(names.KIND) != names.KIND_GENERATION:
        return Span(*fields)
    return Generation(*fields, record.prompt, [choice.text for choice in record.choices])


def with_derived(span: Span, record: SpanRecord, *, brief: bool = False) -> Span:
    """`brief` leaves out the conventions' messages where the prompt and the reply say as much."""
    if brief and not any(choice.message for choice in record.choices):
        if clients.REQUEST_BODY not in record.attributes:
            return span
        record = msgspec.structs.replace(record, choices=())
    added = derived.attributes(record, with_input=not brief)
    return replace(span, attributes=span.attributes | added) if added else span


def is_region(span: Span) -> bool:
    return bool(span.attributes.get(names.KIND) == names.KIND_REGION)


def is_annotation(span: Span) -> bool:
    return bool(span.attributes.get(names.KIND) == names.KIND_ANNOTATION)


def dump_uris(spans: Iterable[Span]) -> list[str]:
    uris = (span.attributes.get(DUMP_URI) for span in spans)
    return list(dict.fromkeys(uri for uri in uris if isinstance(uri, str)))


def moment(time_ns: int) -> datetime:
    return _EPOCH + time_ns // 1000 * _MICROSECOND


def nanoseconds(time: datetime) -> int:
    """A time with no zone is local."""
    return (time.astimezone() - _EPOCH) // _MICROSECOND * 1000


def span_json(span: Span) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": span.name,
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "parent_id": span.parent_id,
        "service": span.service,
        "start": span.start.isoformat(),
        "duration": span.duration,
        "status": span.status,
        "error": span.error,
        "incomplete": span.incomplete,
        "attributes": span.attributes,
        "resource": span.resource,
    }
    if isinstance(span, Generation):
        fields |= {
            "prompt": span.prompt,
            "completion": span.completion,
            "completions": span.completions,
            "tool_calls": span.tool_calls,
            "request": span.request,
            "response": span.response,
        }
    fields["events"] = [
        {"name": each.name, "time": moment(each.time_ns).isoformat(), "attributes": each.attributes}
        for each in span.events
    ]
    return fields
