"""Send a recorded call again, record it, and show what differs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace

import sgl_otel
from sgl_otel._core.errors import Error, SettingError
from sgl_otel.cli.arguments import ID_HELP, add_source_arguments, key_and_value
from sgl_otel.cli.render.differences import diff_json, print_diff
from sgl_otel.cli.render.terminal import print_json, print_notes
from sgl_otel.query.explain.diff import COMPLETION, OUTCOME, diff_runs
from sgl_otel.query.explain.replay import prepare, server_root
from sgl_otel.query.find import own_folder
from sgl_otel.query.ids import resolve
from sgl_otel.query.messages import parsed


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help=ID_HELP)
    add("--url", required=True, help="the server's root, with or without /v1")
    add("--call", type=int, metavar="N", help="which of the trace's calls, as `show` numbers them")
    add("--model", help="send it to this model")
    add(
        "--set",
        metavar="FIELD=VALUE",
        type=key_and_value,
        action="append",
        default=[],
        help="change a field of the body, such as temperature=0; null removes it; may be repeated",
    )
    add("--force", action="store_true", help="send a record that is not exactly what was sent")
    add("--dry-run", action="store_true", help="print the body, and send nothing")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="default: 600")
    add_source_arguments(parser)


def run(args: Namespace) -> int:
    root = server_root(args.url)
    if not 0 < args.timeout < 1e6:
        raise SettingError("--timeout must be a number of seconds above 0")
    changes = {name: parsed(value) for name, value in args.set}
    original = resolve(args.id, args.source)
    call = original.call(args.call)
    replay = prepare(call, changes if args.model is None else {**changes, "model": args.model})
    if args.dry_run:
        print_json({"path": replay.route, "body": replay.body, "notes": replay.missing})
        return 0
    if replay.missing and not args.force:
        raise Error(
            f"nothing was sent, since the record is not the exact request. "
            f"{' '.join(replay.missing)} Check it with --dry-run, and send it with --force."
        )

    folder = own_folder()
    sgl_otel.configure(directory=folder, enabled=True)
    try:
        trace_id = replay.send(root, args.timeout)
    finally:
        sgl_otel.shutdown()
    again = resolve(trace_id, folder)
    found = diff_runs([call], again.calls()[:1])
    original = replace(original, span=original.trace.sent[call.span.span_id])
    answer_differs = any(each.kind in (COMPLETION, OUTCOME) for each in found.pairs[0].differences)
    notes = [*replay.missing, *found.notes]
    if args.json:
        report = diff_json(original, again, found)
        print_json({**report, "same_answer": not answer_differs, "notes": notes})
    else:
        print_diff(original, again, found, full=False)
        print(f"The answer {'differs' if answer_differs else 'is the same'}.")
    print_notes(notes)
    return 1 if answer_differs else 0
