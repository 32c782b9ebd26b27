"""Opens a source, and finds regions and traces in it."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.files import DEFAULT_DIRECTORY
from sgl_otel._core.guard import warn_once
from sgl_otel._core.settings import data_directory, env
from sgl_otel.journal import segments
from sgl_otel.query.export.source import MANIFEST, SPANS, ExportSource
from sgl_otel.query.filters import Duration, Filter, Moment
from sgl_otel.query.journal.source import JournalSource
from sgl_otel.query.records import Generation, Region, Results, Span
from sgl_otel.query.source import Source, SourceError
from sgl_otel.query.traces import Candidate, is_region
from sgl_otel.spans import runtime

Location = str | os.PathLike[str] | None

_MOST_SUGGESTIONS = 5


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

    `name` is exact or a glob, and None means every region. `source` is a data folder, an export,
    or the URL of a Jaeger or a Tempo. `text` is looked for in prompts, completions and tools, in
    any case, and each of `attributes` on the region and the spans below it. Times are datetimes or
    ages such as "15m". The result is a list whose `complete` is false where more regions may match.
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
    has_cut_text = False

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


def scan(source: Source, wanted: Filter, *, nested: bool) -> Iterator[Candidate]:
    """Every matching region. Without `nested`, those inside another match are left out."""
    source.verify(wanted)
    for candidate in matching(source, wanted):
        source.on_progress(0)
        # An outer region holds the inner one's text and attributes, so those filters pass too.
        outer = (span for span in candidate.ancestors() if is_region(span))
        if nested or not any(map(wanted.accepts_head, outer)):
            yield candidate


def explain_miss(source: Source, wanted: Filter) -> str:
    """Says why nothing was found. A name that the source does not have is an error."""
    known = source.region_names()
    by_name_alone = wanted == Filter(wanted.name)
    if wanted.name is not None and (by_name_alone or not any(map(wanted.accepts_name, known))):
        if trace_id := source.trace_below(wanted.name):
            advice = (
                "it is still running, or ran in a program that records elsewhere. "
                f"`sgl-otel show {trace_id}` draws the spans that are here."
            )
        else:
            advice = _suggestion(wanted.name, known - {wanted.name})
        problem = f"no region named {wanted.name!r} in {source.label}"
        raise Error(" ".join([f"{problem}: {advice}", *source.notes]))
    if not known or by_name_alone:
        return (
            f"No regions in {source.label}. Run `sgl-otel demo`, or look elsewhere with --source."
        )
    return f"No region in {source.label} passes every filter."


def _suggestion(name: str, known: set[str]) -> str:
    if not known:
        return "a region is listed once it has ended, and --source looks elsewhere."
    folded = {each.casefold(): each for each in sorted(known)}
    asked = name.casefold().strip("*")
    near = difflib.get_close_matches(asked, folded, _MOST_SUGGESTIONS)
    near += [each for each in folded if asked in each and each not in near]
    if near:
        return f"did you mean {' or '.join(repr(folded[each]) for each in near[:3])}?"
    return "`sgl-otel search` with no --region lists the newest."


@contextmanager
def open_source(location: Location = None, *, must_exist: bool = True) -> Iterator[Source]:
    if not isinstance(location, str | os.PathLike | None):
        raise SettingError(f"source must be a path or a URL, not {location!r}")
    text = os.fspath(location or "").strip()
    if "://" in text:
        source = _backend(text)
    elif re.fullmatch(r"[^/\s]+:\d+(/.*)?", text) and not os.path.exists(text):
        source = _backend(f"http://{text}")
    elif os.path.isfile(path := os.path.expanduser(text)):
        source = ExportSource(path)
    else:
        source = JournalSource(_folder(text, must_exist) if text else own_folder())
    with closing(source):
        yield source


def own_folder() -> Path:
    """The configured data folder, SGL_OTEL_DIR, or the nearest one from the working directory up.

    As in git, a folder further up is used only if it belongs to this user.
    """
    if (current := runtime.current) is not None:
        return current.settings.directory
    default = data_directory()
    if not env("SGL_OTEL_DIR") and not (default / segments.FOLDER).is_dir():
        for folder in (parent / DEFAULT_DIRECTORY for parent in default.parent.parents):
            if os.path.isdir(folder / segments.FOLDER) and folder.stat().st_uid == os.getuid():
                return folder
    return default


def _folder(text: str, must_exist: bool) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    if not folder.is_dir() and (must_exist or folder.exists()):
        raise SourceError(
            f"source {text!r} is not a folder or a file: name the folder in SGL_OTEL_DIR, an "
            "export, or a URL such as http://localhost:16686"
        )
    # People also name the folder above the data folder, or the journal within it.
    for candidate in (folder, folder / DEFAULT_DIRECTORY):
        if (candidate / segments.FOLDER).is_dir():
            return candidate
    if (folder / MANIFEST).is_file() and (folder / SPANS).is_file():  # Safari unpacks downloads.
        raise SourceError(
            f"{text} is an export that was unpacked: name the zip file, or make it again with "
            "`zip -r0 ../bug.zip .` in that folder"
        )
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
                return backend(api, own_folder())
        raise SourceError(
            f"{api.url} answers, but not as the query API of Jaeger or Tempo: {QUERY_PORTS}"
        )
    except BaseException:
        api.close()
        raise
