"""Write one trace to one file, with its text and its own rows of the dumps."""

import os
import shlex
from argparse import ArgumentParser, Namespace

from rich.filesize import decimal

from sgl_otel._core.errors import SettingError
from sgl_otel.cli.arguments import ID_HELP, add_source_arguments
from sgl_otel.cli.render.terminal import counted, one_line, print_json, print_notes
from sgl_otel.query.export.writer import write_export
from sgl_otel.query.ids import resolve
from sgl_otel.query.records import Generation

_MOST_REASONS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ID_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="such as bug.zip")
    parser.add_argument("--no-dumps", action="store_true", help="leave the tensor dumps out")
    add_source_arguments(parser)


def run(args: Namespace) -> int:
    path = os.path.expanduser(args.output)
    is_special = path == "-" or (os.path.exists(path) and not os.path.isfile(path))
    if is_special or not os.path.isdir(os.path.dirname(path) or "."):
        raise SettingError(f"cannot write {args.output!r}: name a file in a folder that exists")
    selection = resolve(args.id, args.source)
    trace = selection.trace
    contents = write_export(trace, path, with_dumps=not args.no_dumps)

    spans = trace.spans.values()
    prompts = sum(isinstance(span, Generation) and span.prompt is not None for span in spans)
    notes = [*selection.notes, *dict.fromkeys(span.incomplete for span in spans if span.incomplete)]
    reasons = contents.left_out.most_common(_MOST_REASONS)
    notes += [f"Left out {counted(count, 'dump')}: {reason}" for reason, count in reasons]
    if more := contents.left_out.total() - sum(count for _, count in reasons):
        notes.append(f"Left out {counted(more, 'more dump')}.")
    size = os.path.getsize(path)
    if args.json:
        held = {"spans": len(spans), "prompts": prompts, "dumps": contents.dumps}
        written = {"file": path, "trace_id": trace.trace_id, "bytes": size}
        print_json({**written, **held, "notes": notes})
    else:
        print(one_line(f"Wrote trace {trace.trace_id} to {path} ({decimal(size)}). It holds:"))
        print(f"  {counted(len(spans), 'span')}, with their attributes, events and errors")
        if prompts:
            print(f"  {counted(prompts, 'prompt')}, with completions and tools, as readable text")
        if contents.dumps:
            cut = f"; other traces' rows were removed from {contents.shared_dumps}"
            dumps = f"{counted(contents.dumps, 'dump')} ({decimal(contents.dump_bytes)})"
            print(f"  {dumps}, with tensors and token ids{cut * bool(contents.shared_dumps)}")
        command = f"sgl-otel show last --full --source {shlex.quote(path)}"
        print(one_line(f"Read it before you share it: {command}"))
    print_notes(notes)
    return 0
