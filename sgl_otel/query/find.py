"""Opens a source, and finds regions and traces in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import DEFAULT_DIRECTORY
from sgl_otel._core.guard import warn_once
from sgl_otel._core.settings import data_directory
from sgl_otel.exporters.journal import segments
from sgl_otel.query.filters import Duration, Filter, Moment
from sgl_otel.query.journal.source import JournalSource
from sgl_otel.query.records import Generation, Region, Results, Span
from sgl_otel.query.source import Source, SourceError
from sgl_otel.query.traces import Candidate, Trace
from sgl_otel.spans import runtime

Location = str | os.PathLike[str] | None


def search(
    name: str | None = None,
    source: Location = None,
    limit: int | None = 20,
    *,
    text: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    status: str | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    min_duration: Duration | None = None,
    max_duration: Duration | None = None,
) -> Results:
    """Find recorded regions, newest first.

    `name` is exact or a glob, and None means every region. `source` is a data folder or the URL
    of a Jaeger or a Tempo. `text` is looked for in prompts and completions, in any case, and each
    of `attributes` on the region and the spans below it. Times are datetimes or ages such as
    "15m". The result is a list whose `complete` is false where more regions may match.
    """
    wanted = Filter.parse(
        name,
        text=text,
        attributes=attributes,
        status=status,
        since=since,
        until=until,
        min_duration=min_duration,
        max_duration=max_duration,
    )
    with open_source(source) as opened:
        results = find(opened, wanted, limit)
    cut = (span.incomplete for region in results for span in (region, *region.spans))
    for note in (*opened.notes, *filter(None, cut)):
        warn_once(note, note)
    return results


def find(source: Source, wanted: Filter, limit: int | None) -> Results:
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise SettingError(f"limit must be a number from 1 up, or None for all, not {limit!r}")
    if limit is None:
        source.verify(wanted)
    regions, has_more = _first(source, wanted, limit)
    if limit is not None and not has_more and source.verify(wanted):
        regions, has_more = _first(source, wanted, limit)
    more = f"More regions match than the {limit} listed: raise the limit to see them."
    return Results(regions, [*source.notes, more] if has_more else source.notes)


def _first(source: Source, wanted: Filter, limit: int | None) -> tuple[list[Region], bool]:
    """The first `limit` matching regions, and whether there are more."""
    found = matching(source, wanted)
    return [each.region() for each in islice(found, limit)], next(found, None) is not None


def matching(source: Source, wanted: Filter) -> Iterator[Candidate]:
    """Regions that pass every filter, newest first. Read each one before taking the next."""

    def spans(candidate: Candidate) -> Iterator[Span]:
        nonlocal has_cut_text
        for _, span in candidate.walk():
            has_cut_text |= isinstance(span, Generation) and bool(span.incomplete)
            yield span

    for candidate in source.candidates(wanted):
        has_cut_text = False
        if wanted.accepts_contents(spans(candidate)):
            yield candidate
        elif wanted.text is not None and has_cut_text:
            source.note("Some prompts or completions are not whole here, and may hold the text.")


def find_trace(source: Source, identifier: str) -> Trace:
    """The trace with this id, or with an id that starts this way."""
    prefix = identifier.strip().lower()
    ids = source.matching_ids(prefix)
    if len(ids) > 1:
        raise SettingError(f"more than one trace id starts with {prefix}: give more of it")
    trace = source.trace(ids.pop()[0] if ids else prefix.zfill(32))
    if trace is None:
        raise SourceError(f"no trace {prefix} in {source.label}: `sgl-otel search` lists them")
    return trace


@contextmanager
def open_source(location: Location = None, *, must_exist: bool = True) -> Iterator[Source]:
    if not isinstance(location, str | os.PathLike | None):
        raise SettingError(f"source must be a folder or a URL, not {location!r}")
    text = os.fspath(location or "").strip()
    if "://" in text:
        source = _backend(text)
    elif re.fullmatch(r"[^/\s]+:\d+(/.*)?", text) and not os.path.exists(text):
        source = _backend(f"http://{text}")
    else:
        source = JournalSource(_folder(text, must_exist) if text else _own_folder())
    with closing(source):
        yield source


def _own_folder() -> Path:
    current = runtime.current
    return current.settings.directory if current is not None else data_directory()


def _folder(text: str, must_exist: bool) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    if not folder.is_dir() and (must_exist or folder.exists()):
        raise SourceError(
            f"source {text!r} is not a folder: name the one in SGL_OTEL_DIR, or a URL such as "
            "http://localhost:16686"
        )
    # People also name the folder above the data folder, or the journal within it.
    for candidate in (folder, folder / DEFAULT_DIRECTORY):
        if (candidate / segments.FOLDER).is_dir():
            return candidate
    return folder.parent if folder.name == segments.FOLDER else folder


def _backend(url: str) -> Source:
    # Imported here so that a search of the journal does not wait for an HTTP client to load.
    from sgl_otel.query.backends.http import QUERY_PORTS, QueryApi
    from sgl_otel.query.backends.jaeger import Jaeger
    from sgl_otel.query.backends.tempo import Tempo

    api = QueryApi(url)
    try:
        for backend in (Jaeger, Tempo):
            if backend.answers(api):
                return backend(api, _own_folder())
        raise SourceError(
            f"{api.url} answers, but not as the query API of Jaeger or Tempo: {QUERY_PORTS}"
        )
    except BaseException:
        api.close()
        raise
