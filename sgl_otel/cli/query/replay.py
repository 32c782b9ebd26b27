"""Send recorded calls again. For one, show what differs. For many, count passes and failures."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.text import Text

import sgl_otel
from sgl_otel._core.errors import SettingError
from sgl_otel._core.names.replay import REGION, REPLAY_OF
from sgl_otel.cli.arguments import ID_HELP, add_filter_arguments, key_and_value, read_filter
from sgl_otel.cli.render.differences import diff_json, diff_lines
from sgl_otel.cli.render.table import table
from sgl_otel.cli.render.terminal import (
    counted,
    excerpt,
    one_line,
    print_json,
    print_notes,
    print_report,
)
from sgl_otel.cli.scanning import Scan
from sgl_otel.query.calls import Call, list_calls
from sgl_otel.query.diff import COMPLETION, OUTCOME, diff_runs
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import own_folder
from sgl_otel.query.ids import Selection, is_own_source, resolve
from sgl_otel.query.messages import parsed
from sgl_otel.query.replay.checks import ReplayResult, send_all
from sgl_otel.query.replay.prepared import Replay, prepare
from sgl_otel.query.replay.server import DEFAULT_TIMEOUT, ModelServer

_LIMIT = 100
_MOST_JOBS = 256
_MOST_ROWS = 20
_ANSWER_WIDTH = 70
_NOT_RECORDED = "The new answer was not kept, since the program's redact callback cannot run here."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", nargs="?", help=f"{ID_HELP}. With none, all that the filters find")
    add("--url", required=True, help="the server's root, with or without /v1")
    add("--call", type=int, metavar="N", help="which of each trace's calls; -1 is the last")
    add("--model", help="send it to this model")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    changing = "change a field of the body, such as temperature=0; null removes it; may be repeated"
    add("--set", metavar="FIELD=VALUE", type=key_and_value, help=changing, **repeated)
    add("--replace", nargs=2, metavar=("OLD", "NEW"), help="change the prompts' text", **repeated)
    add("--expect", metavar="TEXT", help="an answer fails without this text", **repeated)
    add("--reject", metavar="TEXT", help="an answer fails with this text", **repeated)
    add("--jobs", type=int, default=8, metavar="N", help="calls at once (default: 8)")
    add("--force", action="store_true", help="send a record that is inexact, or makes a server act")
    add("--dry-run", action="store_true", help="print the body, and send nothing")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="default: 600")
    add_filter_arguments(parser, limit=_LIMIT)


def run(args: Namespace) -> int:
    server = ModelServer(args.url, args.timeout)
    if not 1 <= args.jobs <= _MOST_JOBS:
        raise SettingError(f"--jobs must be from 1 to {_MOST_JOBS}")
    if not all([*args.expect, *args.reject, *(old for old, _ in args.replace)]):
        raise SettingError("--replace, --expect and --reject each need a text to look for")
    if (args.id is None) == (read_filter(args) == Filter.parse(None)):
        raise SettingError("give either an ID, or filters such as --region NAME or --since 1h")
    original = resolve(args.id, args.source) if args.id else None
    calls, notes = _chosen(args, original)
    changes = {name: parsed(value) for name, value in args.set}
    replays = [prepare(call, changes, args.replace, args.model) for call in calls]
    for old, _ in args.replace:
        if not any(old in each.replaced for each in replays):
            raise SettingError(f"no prompt has {old!r}, so --replace would do nothing")
    is_own = is_own_source(args.source, args.id)
    if args.dry_run:
        bodies = [
            {"path": r.request.path, "body": r.request.body, "notes": r.objections(is_own=is_own)}
            for r in replays
        ]
        print_json(bodies[0] if original else bodies)
        return 0
    for each in () if args.force else replays:
        each.require_sendable(is_own=is_own)
    notes += dict.fromkeys(note for each in replays for note in each.objections(is_own=is_own))
    if original and not (args.expect or args.reject):
        return _compare(args, server, original, replays[0], notes)
    return _check(args, server, replays, notes)


def _chosen(args: Namespace, original: Selection | None) -> tuple[list[Call], list[str]]:
    if original:
        return [original.call(args.call)], []
    if args.call is not None and (args.call == 0 or args.call < -1):
        raise SettingError("--call counts from 1, and -1 is the last")
    scan, chosen = Scan(args), []
    for region in scan.regions(nested=False):
        if region.head.name != REGION:
            calls = list_calls(region.walk())
            chosen += calls if args.call is None else calls[max(args.call - 1, -1) :][:1]
    if not chosen:
        raise SettingError(scan.miss or "those regions have no such call")
    return chosen, list(scan.notes)


def _compare(
    args: Namespace, server: ModelServer, original: Selection, replay: Replay, notes: list[str]
) -> int:
    with TemporaryDirectory(prefix="sgl-otel-replay-") as scratch:
        folder = Path(scratch) if replay.was_redacted else own_folder()
        endpoint = "" if replay.was_redacted else None
        sgl_otel.configure(directory=folder, endpoint=endpoint, enabled=True)
        try:
            with sgl_otel.region(REGION, {REPLAY_OF: replay.call.span.span_id}) as span:
                if not span.wants_content:
                    raise SettingError(
                        "nothing was sent: replay compares what it records, and content capture "
                        "is off or OTEL_TRACES_SAMPLER dropped its trace"
                    )
                server.ask(replay.request)
        finally:
            sgl_otel.shutdown()
        again = resolve(span.trace_id, folder)
        found = diff_runs([replay.call], again.calls()[:1])
        original = replace(original, span=original.trace.spans[replay.call.span.span_id])
        differs = any(each.kind in (COMPLETION, OUTCOME) for each in found.pairs[0].differences)
        notes += found.notes + [_NOT_RECORDED] * replay.was_redacted
        report = {**diff_json(original, again, found), "same_answer": not differs}
        lines = diff_lines(original, again, found, full=False)
        lines.append(Text(f"The answer {'differs' if differs else 'is the same'}."))
    print_report(args.json, report, lines, notes)
    return int(differs)


def _check(args: Namespace, server: ModelServer, replays: list[Replay], notes: list[str]) -> int:
    print_notes([f"Sending {counted(len(replays), 'call')} to {server.host}."])
    results = send_all(server, replays, args.expect, args.reject, args.jobs)
    if args.replace and (count := sum(not each.replaced for each in replays)):
        notes.append(f"{counted(count, 'call')} had nothing to replace.")
    total, failed = len(results), sum(each.failure is not None for each in results)
    changed = sum(each.changed for each in results)
    counts = {"calls": total, "passed": total - failed, "failed": failed, "changed": changed}
    totals = table([(list(counts), "bold"), ([f"{n:,}" for n in counts.values()], "")], 0)
    report = {**counts, "results": list(map(_json, results))}
    print_report(args.json, report, [*_lines(results), *totals], notes)
    return int(bool(failed or (changed and not (args.expect or args.reject))))


def _json(result: ReplayResult) -> dict[str, Any]:
    span = result.replay.call.span
    ids = {"trace_id": span.trace_id, "span_id": span.span_id}
    return {**ids, "failure": result.failure, "changed": result.changed, "answer": result.answer}


def _lines(results: list[ReplayResult]) -> Iterator[Text]:
    """The failures, then the answers that changed."""
    failed = [each for each in results if each.failure]
    changed = [each for each in results if each.changed and not each.failure]
    for word, style, group in (("failed ", "red", failed), ("changed", "yellow", changed)):
        for each in group[:_MOST_ROWS]:
            said = [one_line(each.failure or ""), excerpt(each.answer, _ANSWER_WIDTH)]
            row = f"  {each.replay.call.span.span_id}  {': '.join(filter(None, said))}"
            yield Text.assemble((word, style), row)
        if len(group) > _MOST_ROWS:
            yield Text(f"… and {len(group) - _MOST_ROWS:,} more: --json lists them", "dim")
    if failed or changed:
        yield Text()
