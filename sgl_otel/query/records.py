"""The records that a search returns from any source, and their JSON form."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, get_args

from sgl_otel._core.names.graph import DUMP_URI
from sgl_otel.query.messages import TOOL_CALL, parsed, reply_parts
from sgl_otel.query.request import sent_request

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

    def __repr__(self) -> str:
        said = self.error or self.completion or [call["name"] for call in self.tool_calls]
        return f"<Generation {self.name!r} {self.span_id} {self.status}: {_BRIEF.repr(said or '')}>"

    def _repr_html_(self) -> str:
        from sgl_otel.query.notebook import generation_html

        return generation_html(self)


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
        from sgl_otel.query.notebook import region_html

        return region_html(self)


class Results(list[Region]):
    """Regions, newest first. `notes` says why more may exist than are listed."""

    def __init__(self, regions: Iterable[Region] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(regions)
        self.notes = list(notes)

    @property
    def complete(self) -> bool:
        return not self.notes

    def _repr_html_(self) -> str:
        from sgl_otel.query.notebook import results_html

        return results_html(self)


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
    }
    if isinstance(span, Generation):
        fields |= {
            "prompt": span.prompt,
            "completion": span.completion,
            "completions": span.completions,
            "tool_calls": span.tool_calls,
            "request": span.request,
        }
    fields["events"] = [
        {"name": each.name, "time": moment(each.time_ns).isoformat(), "attributes": each.attributes}
        for each in span.events
    ]
    return fields


def region_json(region: Region) -> dict[str, Any]:
    return {
        **span_json(region),
        "generations": [span_json(each) for each in region.generations],
        "dumps": region.dumps,
    }
