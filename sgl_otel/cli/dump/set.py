"""`sgl-otel dump set`: changes the dump options of running processes."""

from __future__ import annotations

from argparse import Namespace

from sgl_otel._core.errors import SettingError
from sgl_otel.cli.dump.save import send, who
from sgl_otel.cli.render.terminal import safe


def run(args: Namespace) -> int:
    changes = {}
    for setting in args.settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise SettingError(f"{setting!r} is not a setting: use NAME=VALUE, such as mode=flight")
        changes[name.strip()] = value
    replies = send(args, {"set": changes})
    if all("error" in reply for reply in replies):
        raise SettingError(replies[0]["error"])
    for reply in replies if not args.json else ():
        upcoming = 0 if reply.get("last_step") is None else reply["last_step"] + 1
        outcome = reply.get("error") or f"set, in {reply['mode']} mode from step {upcoming}"
        print(safe(f"{who(reply)}: {outcome}"))
    return int(any("error" in reply for reply in replies))
