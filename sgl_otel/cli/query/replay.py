"""Send recorded calls again. For one, show what differs. For many, count passes and failures."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sgl_otel
from sgl_otel._core.errors import SettingError
from sgl_otel._core.names.replay import REGION, REPLAY_OF
from sgl_otel.cli.arguments import ID_HELP, add_filter_arguments, key_and_value, read_filter
from sgl_otel.cli.render import replays as render
from sgl_otel.cli.render.differences import diff_json, print_diff
from sgl_otel.cli.render.terminal import counted, print_json, print_lines, print_notes
from sgl_otel.cli.scanning import Scan
from sgl_otel.query.calls import Call, list_calls
from sgl_otel.query.diff import COMPLETION, OUTCOME, diff_runs
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import own_folder
from sgl_otel.query.ids import Selection, is_own_source, resolve
from sgl_otel.query.messages import parsed
from sgl_otel.query.replay.checks import AnswerRules, send_all
from sgl_otel.query.replay.prepared import Replay, prepare
from sgl_otel.query.replay.server import DEFAULT_TIMEOUT, ModelServer

_LIMIT = 100
_MOST_JOBS = 256
_NOT_RECORDED = "The new answer was not kept, since the program's redact callback cannot run here."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", nargs="?", help=f"{ID_HELP}. With none, all that the filters find")
    add("--url", required=True, help="the server's root, with or without /v1")
    add("--call", type=int, metavar="N", help="which of each trace's calls; -1 is the last")
    add("--model", help="send it to this model")
    add(
        "--set",
        metavar="FIELD=VALUE",
        type=key_and_value,
        action="append",
        default=[],
        help="change a field of the body, such as temperature=0; null removes it; may be repeated",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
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
    if args.replace and not any(each.replaced for each in replays):
        raise SettingError(f"no prompt has {args.replace[0][0]!r}, so --replace would do nothing")
    is_own = is_own_source(args.source, args.id)
    if args.dry_run:
        bodies = [render.request_json(each, each.objections(is_own=is_own)) for each in replays]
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
        is_last = args.call == -1 and original.calls()
        return [original.calls()[-1] if is_last else original.call(args.call)], []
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
        if args.json:
            report = diff_json(original, again, found)
            print_json({**report, "same_answer": not differs, "notes": notes})
        else:
            print_diff(original, again, found, full=False)
            print(f"The answer {'differs' if differs else 'is the same'}.")
    print_notes(notes)
    return int(differs)


def _check(args: Namespace, server: ModelServer, replays: list[Replay], notes: list[str]) -> int:
    expected = AnswerRules(args.expect, args.reject)
    print_notes([f"Sending {counted(len(replays), 'call')} to {server.host}."])
    outcomes = send_all(server, replays, expected, args.jobs)
    if args.replace and (count := sum(not each.replaced for each in replays)):
        notes.append(f"{counted(count, 'call')} had nothing to replace.")
    if args.json:
        print_json(render.outcomes_json(outcomes, notes))
    else:
        print_lines(render.outcome_lines(outcomes))
        print_notes(notes)
    has_rules = bool(args.expect or args.reject)
    return int(any(each.failure or (each.changed and not has_rules) for each in outcomes))
