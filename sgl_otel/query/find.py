"""Opens a source, and finds regions and traces in it."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from sgl_otel._core.environment import env
from sgl_otel._core.errors import Error, SettingError
from sgl_otel._core.files import DEFAULT_DIRECTORY
from sgl_otel._core.guard import warn_once
from sgl_otel._core.settings import data_directory
from sgl_otel.journal import segments
from sgl_otel.query.filters import Conditions, Duration, Filter, Moment
from sgl_otel.query.journal.source import JournalSource, reading
from sgl_otel.query.records import Results
from sgl_otel.query.regions import StoredRegion
from sgl_otel.query.source import Source, SourceError
from sgl_otel.query.text import TextQuery
from sgl_otel.spans import runtime

Location = str | os.PathLike[str] | None

LISTS_ATTRIBUTES = "`sgl-otel calls --json --limit 1` lists attributes"

_MOST_SUGGESTIONS = 3
_SAMPLED_REGIONS = 100


def search(
    name: str | None = None,
    source: Location = None,
    limit: int | None = 20,
    *,
    text: str | None = None,
    attributes: Conditions | None = None,
    status: str | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    min_duration: Duration | None = None,
    max_duration: Duration | None = None,
) -> Results:
    """Find recorded regions, newest first.

    `name` is exact or a glob, and None means every region. `source` is a data folder, an export,
    or the URL of a Jaeger or a Tempo. `text` is looked for in all recorded text, in any case.
    `attributes` maps names to values, or lists conditions such as "score<0.5". Each must hold for
    the region, what it inherits, or a span below it. Times are datetimes or ages such as "15m". The
    result is a list whose `complete` is false where more regions may match.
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
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise SettingError(f"limit must be a number from 1 up, or None for all, not {limit!r}")
    with open_source(source) as opened:
        found = Search(opened, wanted, limit)
        results = Results([each.region() for each in found], found.notes)
    cut = (span.incomplete for region in results for span in (region, *region.spans))
    for note in (*opened.notes, *filter(None, cut)):
        warn_once(note, note)
    return results


class Search:
    """Gives the regions that pass every filter, newest first. Read each before taking the next."""

    def __init__(
        self, source: Source, wanted: Filter, limit: int | None = None, *, nested: bool = True
    ) -> None:
        """Without `nested`, regions inside another match are left out."""
        self.source, self.wanted = source, wanted
        self.text = None if wanted.text is None else TextQuery(wanted.text)
        self.has_more = False
        """Whether the limit has cut the results short."""
        self._limit, self._nested = limit, nested

    def __iter__(self) -> Iterator[StoredRegion]:
        count, wanted, text = 0, self.wanted, self.text
        for region in self.source.regions(wanted):
            # An outer region holds the inner one's text and attributes, so those filters pass too.
            if not self._nested and any(map(wanted.accepts_head, region.ancestors())):
                continue
            passes = all(any(map(c.accepts, region.values(c.key))) for c in wanted.attributes)
            if passes and (text is None or self._has_text(region, text)):
                if count == self._limit:
                    self.has_more = True
                    return
                count += 1
                yield region

    @property
    def notes(self) -> list[str]:
        """Why regions may be missing from those given so far."""
        more = f"More regions match than the {self._limit} listed: raise the limit to see them."
        return self.source.notes + [more] * self.has_more

    def _has_text(self, region: StoredRegion, text: TextQuery) -> bool:
        is_cut = False
        for node in region.nodes_with(text):
            span = region.read(node, brief=True)
            if any(text.hits(span)):
                return True
            is_cut |= bool(span.incomplete)
        if is_cut:
            self.source.note("Some texts are not whole here, and may hold the one looked for.")
        return False


def matching_trace_ids(source: Source, wanted: Filter) -> set[str]:
    """Those of every region that `search` would find. See `source.notes` for what it may miss."""
    return {region.head.trace_id for region in Search(source, wanted)}


def explain_miss(source: Source, wanted: Filter, noun: str = "region") -> str:
    """Says why nothing was found. A name that the source does not have is an error."""
    known = source.region_names()
    by_name_alone = wanted == Filter(wanted.name)
    is_known = any(map(wanted.accepts_name, known))
    if not is_known or (by_name_alone and noun == "region"):
        loose = next(source.loose_spans(Filter(wanted.name)), None)
        advice = loose and (
            "it is still running, or ran in a program that records elsewhere. "
            f"`sgl-otel show {loose.head.trace_id}` draws the spans that are here."
        )
        if wanted.name is not None:
            advice = advice or _suggestion(wanted.name, known - {wanted.name})
            problem = f"no region named {wanted.name!r} in {source.label}"
            raise Error(" ".join([f"{problem}: {advice}", *source.notes]))
        if advice:
            return f"No region has ended in {source.label}, but one has begun: {advice}"
        return (
            f"No regions in {source.label}. Run `sgl-otel demo`, or look elsewhere with --source."
        )
    miss = f"No {noun} in {source.label} passes every filter."
    for key in (condition.key for condition in wanted.attributes):
        newest = islice(source.regions(Filter(wanted.name)), _SAMPLED_REGIONS)
        if not any(True for region in newest for _ in region.values(key)):
            return f"{miss} None of the newest has {key!r}: {LISTS_ATTRIBUTES}."
    return miss


def _suggestion(name: str, known: set[str]) -> str:
    if not known:
        return "a region is listed once it has ended, and --source looks elsewhere."
    folded = {each.casefold(): each for each in sorted(known)}
    asked = name.casefold().strip("*")
    near = difflib.get_close_matches(asked, folded, _MOST_SUGGESTIONS)
    near += [each for each in folded if asked in each and each not in near]
    if near:
        return (
            f"did you mean {' or '.join(repr(folded[each]) for each in near[:_MOST_SUGGESTIONS])}?"
        )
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
        from sgl_otel.query.export.source import ExportSource  # It loads numpy, for dumps.

        source = ExportSource(path)
    else:
        with reading(text):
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
    from sgl_otel.query.export.source import MANIFEST, SPANS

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
