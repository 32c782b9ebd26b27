"""`sgl-otel prune`: delete traces from the data folder, with their long texts and dumps."""

import argparse
import os
import re
import time
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from sgl_otel._core.environment import env
from sgl_otel._core.errors import SettingError
from sgl_otel._core.files import write_atomically
from sgl_otel.cli.render.terminal import counted, print_json, safe
from sgl_otel.dumps import locations
from sgl_otel.dumps.errors import DumpError
from sgl_otel.dumps.reader import DumpReader
from sgl_otel.dumps.subset import subset
from sgl_otel.journal import index
from sgl_otel.journal.pruning import Pruning, last_activity
from sgl_otel.query.filters import parse_duration
from sgl_otel.query.find import open_source
from sgl_otel.query.ids import resolve
from sgl_otel.query.journal.source import JournalSource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--trace", metavar="ID", help="one trace, by its id or one of its spans'")
    which.add_argument(
        "--older-than", metavar="AGE", help="every trace that ended longer ago, such as 7d or 12h"
    )
    parser.add_argument(
        "--source", metavar="DIR", help="default: SGL_OTEL_DIR, or the nearest .sgl-otel"
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would be deleted")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")


def run(args: argparse.Namespace) -> int:
    """Exits 1 if something of the traces remains that a later step must remove."""
    directory = _data_folder(args.source)
    before_ns, latest = 0, {}
    if args.trace is not None:
        doomed = {_trace_id(args.trace, directory)}
    else:
        before_ns, latest = time.time_ns() - _age(args.older_than), last_activity(directory)
        doomed = {trace_id for trace_id, end in latest.items() if end < before_ns}

    # Dumps go first, since the spans are what links those outside the data folder.
    journal = Pruning(directory, doomed, dry_run=True, before_ns=before_ns)
    journal.run()
    dumps = Counter(
        _prune_dump(path, doomed, latest, before_ns, dry_run=args.dry_run)
        for path in _dump_files(directory, journal.dump_uris, is_default=args.source is None)
    )
    if not args.dry_run:
        journal = Pruning(directory, doomed, dry_run=False, before_ns=before_ns)
        journal.run()
        index.discard(directory)

    counts = {
        "traces": len(doomed),
        "spans": len(journal.span_ids),
        "content_files": journal.texts,
        "dumps": dumps["deleted"] + dumps["undivided"],
        "dumps_rewritten": dumps["rewritten"],
    }
    if args.trace is not None and sum(counts.values()) + journal.open_spans == 1:
        raise SettingError(f"no trace {args.trace} in {directory}: `sgl-otel search` lists them")
    remaining, notes = _remaining(journal), _notes(journal, dumps)
    if args.json:
        print_json({"dry_run": args.dry_run, **counts, "remaining": remaining, "notes": notes})
    else:
        what = f"trace {min(doomed)}" if args.trace is not None else counted(len(doomed), "trace")
        parts = [counted(counts[key], key[:-1].replace("_", " ")) for key in list(counts)[1:4]]
        verb = "Would delete" if args.dry_run else "Deleted"
        print(safe(f"{verb} {what} from {directory}: {', '.join(parts)}."))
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
        "Content files kept because another trace has the same text": journal.shared_texts,
    }
    lines = [f"{note}: {count:,}." for note, count in notes.items() if count]
    return lines + [f"{each} keeps what it was already sent." for each in sorted(journal.endpoints)]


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
