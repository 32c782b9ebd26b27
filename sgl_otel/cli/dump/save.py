"""`sgl-otel dump save`: tells running processes to write their flight recorders' recent steps."""

from __future__ import annotations

import shlex
from argparse import Namespace

from sgl_otel._core.settings import data_directory
from sgl_otel.cli.render.terminal import print_json, safe
from sgl_otel.dumps import control


def run(args: Namespace) -> int:
    replies = send(args, {"save": True})
    if not args.json:
        for reply in replies:
            print(safe(f"{who(reply)}: {_outcome(reply)}"))
        if location := next((reply["location"] for reply in replies if reply.get("saved")), None):
            print(safe(f"next: sgl-otel dump show {shlex.quote(location)}"))
    return int(any(reply.get("error") or reply.get("dropped") for reply in replies))


def send(args: Namespace, command: control.Message) -> list[control.Message]:
    replies = control.send(data_directory(args.source), command)
    replies.sort(key=lambda reply: (reply.get("rank", 0), reply.get("pid", 0)))
    if args.json:
        print_json({"processes": replies})
    return replies


def who(reply: control.Message) -> str:
    return "rank {rank} (pid {pid} on {host})".format_map(reply) if "pid" in reply else "a process"


def _outcome(reply: control.Message) -> str:
    if "error" in reply:
        return str(reply["error"])
    if reply["dropped"]:
        return f"saved {reply['saved']} steps and lost {reply['dropped']}: its log says why"
    if reply["saved"]:
        return f"saved {reply['saved']} step{'s' * (reply['saved'] > 1)} in {reply['location']}"
    if reply["mode"] != "flight":
        return f"{reply['mode']} mode holds no steps: run `sgl-otel dump set mode=flight` first"
    return "it has run no step since its last save"
