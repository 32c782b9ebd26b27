"""`sgl-otel prune`: delete traces from the data folder, with their texts and dumps."""

import argparse
import os
import re
import time
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from sgl_otel._core import names
from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import write_atomically
from sgl_otel._core.names import replay
from sgl_otel.cli.arguments import add_filter_arguments, read_filter
from sgl_otel.cli.render.terminal import counted, print_json, safe
from sgl_otel.dumps import locations
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.subset import subset
from sgl_otel.journal import index, unfinished
from sgl_otel.journal.pruning import Pruning, last_activity
from sgl_otel.query.filters import Filter, parse_duration
from sgl_otel.query.find import Search, matching_trace_ids, open_source
from sgl_otel.query.ids import resolve
from sgl_otel.query.journal.source import JournalSource

_UNTOUCHED = ("kept", "gone", "unreadable")
_FILTERS = (
    *("region", "text", "attribute", "status"),
    *("since", "until", "min_duration", "max_duration"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trace", metavar="ID", action="append", help="by its id or a span's; may be repeated")
    add("--older-than", metavar="AGE", help="traces that ended longer ago, such as 7d or 12h")
    add("--dry-run", action="store_true", help="only say what would be deleted")
    add_filter_arguments(parser, limit=None)


def run(args: argparse.Namespace) -> int:
    """Exits 1 if something of the traces remains that a later step must remove."""
    is_filtered = _check_selection(args)
    directory = _data_folder(args.source)
    before_ns, latest = 0, {}
    missed: list[str] = []
    if args.older_than is not None:
        before_ns, latest = time.time_ns() - _age(args.older_than), last_activity(directory)
    doomed = {trace_id for trace_id, end in latest.items() if end < before_ns}
    if args.trace:
        doomed = {_trace_id(each, directory) for each in args.trace}
    elif is_filtered:
        found, missed = _matching(read_filter(args), directory)
        doomed, before_ns = found & doomed if before_ns else found, 0

    journal = Pruning(directory, doomed, before_ns)
    journal.survey()
    originals = _replayed_calls(directory)
    while replays := {t for t, call in originals.items() if call in journal.span_ids} - doomed:
        doomed |= replays
        journal = Pruning(directory, doomed, before_ns)
        journal.survey()
    paths = list(_dump_files(directory, journal.dump_uris, is_default=args.source is None))
    for trace_id in sorted(doomed - journal.found_traces) if args.trace else ():
        if all(_prune_dump(p, {trace_id}, (), 0, dry_run=True) in _UNTOUCHED for p in paths):
            raise SettingError(f"no trace {trace_id} in {directory}: `sgl-otel search` lists them")
    # Dumps go first, since the spans are what links those outside the data folder.
    dumps = Counter(
        _prune_dump(path, doomed, latest, before_ns, dry_run=args.dry_run) for path in paths
    )
    if not args.dry_run:
        journal.erase()
        index.discard(directory)
    return _report(args, doomed, journal, dumps, missed)


def _check_selection(args: argparse.Namespace) -> bool:
    """Returns whether a filter of `search` is given."""
    given = {name: value for name in _FILTERS if (value := getattr(args, name)) not in (None, [])}
    for name, value in given.items():
        if isinstance(value, str) and not value.strip():  # An unset variable would match all.
            raise SettingError(f"--{name.replace('_', '-')} is empty, so nothing was deleted")
    for condition in args.attribute:
        if condition.rstrip().endswith("=") and condition.count("=") == 1:
            raise SettingError(f"--attribute {condition} has no value, so nothing was deleted")
    if args.trace and (given or args.older_than is not None):
        raise SettingError("--trace cannot be combined with --older-than or a filter")
    if args.limit is not None:
        raise SettingError("prune takes no --limit: it deletes every trace that matches")
    if not (args.trace or given or args.older_than is not None):
        raise SettingError(
            "say what to delete: --trace ID, --older-than AGE, or a filter of search, such as "
            "--attribute user.id=42"
        )
    return bool(given)


def _matching(wanted: Filter, directory: Path) -> tuple[set[str], list[str]]:
    """The traces that a search finds, with those of open regions, and what it may have missed."""
    with open_source(directory) as source:
        found, notes = matching_trace_ids(source, wanted), list(source.notes)
    # Of an open region, only the name and the attributes are known.
    is_known = wanted == Filter(wanted.name, attributes=wanted.attributes)
    unsearched = set()
    for span in unfinished.open_spans(directory, running=True):
        if span.attributes.get(names.KIND) == names.KIND_REGION and wanted.accepts_name(span.name):
            fields = {**span.origin.resource, **span.attributes}
            if is_known and all(each.accepts(fields.get(each.key)) for each in wanted.attributes):
                found.add(span.trace_id)
            elif not (is_known and all(each.key in fields for each in wanted.attributes)):
                unsearched.add(span.trace_id)
    if count := len(unsearched - found):
        notes.append(f"Not searched, since they are still running: {counted(count, 'trace')}.")
    return found, notes


def _replayed_calls(directory: Path) -> dict[str, bytes]:
    """By trace, the id of the call that `replay` sent again there, and so recorded again."""
    with open_source(directory) as source:
        regions = [each.region() for each in Search(source, Filter.parse(replay.REGION))]
    return {each.trace_id: str(each.attributes.get(replay.REPLAY_OF)).encode() for each in regions}


def _report(
    args: argparse.Namespace,
    doomed: set[str],
    journal: Pruning,
    dumps: Counter[str],
    missed: list[str],
) -> int:
    counts = {
        "traces": len(doomed),
        "spans": len(journal.span_ids),
        "unsent_spans": len(journal.unsent),
        "content_files": len(journal.content_files),
        "dumps": dumps["deleted"] + dumps["undivided"],
        "dumps_rewritten": dumps["rewritten"],
    }
    remaining, notes = _remaining(journal), _notes(journal, dumps) + missed
    if args.json:
        print_json({"dry_run": args.dry_run, **counts, "remaining": remaining, "notes": notes})
    else:
        what = f"trace {min(doomed)}" if len(doomed) == 1 else counted(len(doomed), "trace")
        parts = [counted(counts["spans"], "span"), counted(counts["dumps"], "dump")]
        if journal.content_files:
            parts.append(counted(counts["content_files"], "content file"))
        verb = "Would delete" if args.dry_run else "Deleted"
        print(safe(f"{verb} {what} from {journal.directory}: {', '.join(parts)}."))
        for line in (*notes, *remaining):
            print(safe(line))
    return 1 if remaining else 0


def _data_folder(source: str | None) -> Path:
    refusal = SettingError(f"prune works on a data folder, and {source!r} is not one")
    if source is not None and not os.path.isdir(os.path.expanduser(source)):
        raise refusal
    with open_source(source) as opened:
        if not isinstance(opened, JournalSource):
            raise refusal
        return opened.directory


def _age(text: str) -> int:
    if re.fullmatch(r"[\d.\s]*[1-9][\d.\s]*", text):  # Seconds would delete nearly everything.
        raise SettingError(f"--older-than {text} has no unit: use one such as {text.strip()}d")
    return parse_duration("--older-than", text)


def _trace_id(identifier: str, directory: Path) -> str:
    """A whole id is taken as it is: its spans may be open still, or only its dumps be left."""
    text = identifier.strip().lower()
    return text if re.fullmatch("[0-9a-f]{32}", text) else resolve(text, directory).trace.trace_id


def _dump_files(directory: Path, uris: set[str], *, is_default: bool) -> Iterator[Path]:
    """Those in the dump folders, and those that the deleted spans link elsewhere."""
    own = directory / locations.DEFAULT_FOLDER
    roots = {own}
    if is_default and (configured := env(locations.DIRECTORY_VARIABLE)):
        roots.add(Path(locations.normalise(configured)))
    paths = {path for root in roots for path in root.glob(f"*/step-*{locations.SUFFIX}")}
    for uri in uris:
        path = Path(locations.normalise(uri))
        # In a copied data folder the links still lead to the original, which is left alone.
        if (
            not locations.is_remote(locations.normalise(uri))
            and not (own / path.parent.name).exists()
        ):
            paths.add(path)
    return iter(sorted({path.resolve() for path in paths if not path.is_symlink()}))


def _prune_dump(
    path: Path, doomed: set[str], known: Container[str], before_ns: int, *, dry_run: bool
) -> str:
    """Deletes the file, or just the rows of the doomed traces if another trace has rows in it."""
    try:
        with DumpReader(str(path)) as reader:
            info = reader.info
        is_old = min(info.time_ns, path.stat().st_mtime_ns) < before_ns
    except (DumpError, FileNotFoundError):
        return "unreadable" if path.exists() else "gone"

    def is_doomed(trace_id: str | None) -> bool:
        return trace_id in doomed or (is_old and trace_id not in known)

    owners = {info.trace_id, *(request.trace_id for request in info.requests)} - {None}
    if not any(map(is_doomed, owners or {None})):
        return "kept"
    is_shared = not all(map(is_doomed, owners))
    data = subset(str(path), lambda request: not is_doomed(request.trace_id)) if is_shared else None
    if data is not None:
        if not dry_run:
            write_atomically(path, data)
        return "rewritten"
    if not dry_run:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()  # Only if it was the run's last.
    return "undivided" if is_shared else "deleted"


def _notes(journal: Pruning, dumps: Counter[str]) -> list[str]:
    notes = {
        "Dumps shared with other traces, which keep their own rows": dumps["rewritten"],
        "Dumps deleted whole, since other traces' rows could not be told apart": dumps["undivided"],
        "Dumps kept because they cannot be read": dumps["unreadable"],
        "Texts kept because another trace has them too, such as a system prompt": (
            journal.shared_texts
        ),
    }
    lines = [f"{note}: {count:,}." for note, count in notes.items() if count]
    for endpoint, count in sorted(Counter(journal.unsent.values()).items()):
        lines.append(f"Among them are {counted(count, 'unsent span')} that {endpoint} never got.")
    if journal.span_ids:  # An application's own provider sends spans without our knowing.
        backends = ", ".join(sorted(journal.endpoints)) or "A backend"
        lines.append(f"{backends} keeps what it was already sent: delete it there too.")
    return lines


def _remaining(journal: Pruning) -> list[str]:
    lines = []
    if journal.open_spans:
        lines.append(
            f"Still open in a running process: {counted(journal.open_spans, 'span')}. "
            "Run this again when the trace has ended."
        )
    remote = Counter(
        locations.without_credentials(uri).rpartition("/")[0]
        for uri in journal.dump_uris
        if locations.is_remote(locations.normalise(uri))
    )
    for folder, count in sorted(remote.items()):
        lines.append(
            f"Not deleted: {counted(count, 'dump')} in {folder}. Use the store's own tools."
        )
    return lines
