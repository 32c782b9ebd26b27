"""`sgl-otel dump save` and `set`: commands to the processes that are recording."""

import shlex
from argparse import Namespace

from sgl_otel._core.errors import SettingError
from sgl_otel._core.settings import data_directory
from sgl_otel.cli.render.terminal import counted, print_json, safe
from sgl_otel.dumps import control


def run_save(args: Namespace) -> int:
    replies = _send(args, {"save": True})
    if not args.json:
        for reply in replies:
            print(safe(f"{_who(reply)}: {_outcome(reply)}"))
        if location := next((reply["location"] for reply in replies if reply.get("saved")), None):
            print(safe(f"next: sgl-otel dump show {shlex.quote(location)}"))
    return int(any(reply.get("error") or reply.get("dropped") for reply in replies))


def run_set(args: Namespace) -> int:
    changes = {}
    for setting in args.settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise SettingError(f"{setting!r} is not a setting: use NAME=VALUE, such as mode=flight")
        changes[name.strip()] = value
    replies = _send(args, {"set": changes})
    if all("error" in reply for reply in replies):
        raise SettingError(replies[0]["error"])
    for reply in replies if not args.json else ():
        upcoming = 0 if reply.get("last_step") is None else reply["last_step"] + 1
        outcome = reply.get("error") or f"set, in {reply['mode']} mode from step {upcoming}"
        print(safe(f"{_who(reply)}: {outcome}"))
    return int(any("error" in reply for reply in replies))


def _send(args: Namespace, command: control.Message) -> list[control.Message]:
    replies = control.send(data_directory(args.source), command)
    replies.sort(key=lambda reply: (reply.get("rank", 0), reply.get("pid", 0)))
    if args.json:
        print_json({"processes": replies})
    return replies


def _who(reply: control.Message) -> str:
    return "rank {rank} (pid {pid} on {host})".format_map(reply) if "pid" in reply else "a process"


def _outcome(reply: control.Message) -> str:
    if "error" in reply:
        return str(reply["error"])
    if reply["dropped"]:
        return f"saved {reply['saved']} steps and lost {reply['dropped']}: its log says why"
    if reply["saved"]:
        return f"saved {counted(reply['saved'], 'step')} in {reply['location']}"
    if reply["mode"] != "flight":
        return f"{reply['mode']} mode holds no steps: run `sgl-otel dump set mode=flight` first"
    return "it has run no step since its last save"
