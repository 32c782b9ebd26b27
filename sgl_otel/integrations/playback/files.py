"""A test's recorded calls as a YAML file, laid out for a code review."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from sgl_otel import wire
from sgl_otel.integrations.playback.exchanges import Exchange, PlaybackError

FORMAT = 1
SUFFIXES = (".yaml", ".yml")

_HEADING = "# Model calls for sgl_otel.playback. `pytest --record-calls` writes this file again.\n"
_NOT_FOR_A_BLOCK = re.compile(r"[^\t\n\x20-\x7e\xa0-\u2027\u202a-\ud7ff\U00010000-\U0010fffe]")


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def analyze_scalar(self, text: str) -> Any:
        """PyYAML would quote a whole prompt for one tab, or one space at the end of a line."""
        analysis = super().analyze_scalar(text)
        analysis.allow_block = bool(text.strip()) and not _NOT_FOR_A_BLOCK.search(text)
        return analysis

    def text(self, text: str) -> Any:
        style = '"' if _NOT_FOR_A_BLOCK.search(text) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def items(self, items: list[Any]) -> Any:
        is_numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, is_numbers)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


def write(path: Path, exchanges: Sequence[Exchange]) -> None:
    """A turn of a conversation lists only the messages that it adds to the call it `continues`."""
    calls = []
    for index, exchange in enumerate(exchanges):
        call = {"call": index + 1, **msgspec.to_builtins(exchange)}
        for earlier in range(index - 1, -1, -1):
            if added := _added(exchanges[earlier], exchange):
                rest = {k: v for k, v in call.items() if k not in ("protocol", "path", "request")}
                call = {"call": index + 1, "continues": earlier + 1, "request": added, **rest}
                break
        calls.append(call)
    document = {"format": FORMAT, "calls": calls}
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(_HEADING + text, encoding="utf-8")
    partial.replace(path)


def read(path: Path) -> list[Exchange]:
    try:
        document = yaml.safe_load(path.read_bytes())
        if (version := document["format"]) != FORMAT:
            raise ValueError(f"its format is {version!r}, and this release reads {FORMAT}")
        exchanges: dict[object, Exchange] = {}
        for call in document["calls"]:
            if (number := call.pop("call")) in exchanges:
                raise ValueError(f"two calls have the number {number}")
            if "continues" in call:
                call |= _continued(exchanges[call.pop("continues")], call["request"])
            exchanges[number] = msgspec.convert(call, Exchange)
            if call["protocol"] not in wire.PROTOCOLS:
                raise ValueError(f"{call['protocol']!r} is not a known protocol")
    except OSError as error:
        raise PlaybackError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, *wire.documents.WRONG_SHAPE) as error:
        cause = (
            f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        )
        raise PlaybackError(f"{path} is not a file of recorded calls: {cause}") from None
    return list(exchanges.values())


def _added(earlier: Exchange, later: Exchange) -> dict[str, Any] | None:
    field = later.sent.prompt_field or ""
    old, new = earlier.request.get(field), later.request.get(field)
    if not (isinstance(old, list) and isinstance(new, list) and len(old) < len(new)):
        return None
    is_same = (earlier.protocol, earlier.path) == (later.protocol, later.path)
    is_same = is_same and earlier.request == {**later.request, field: new[: len(old)]}
    return {field: new[len(old) :]} if is_same else None


def _continued(earlier: Exchange, added: dict[str, Any]) -> dict[str, Any]:
    longer = {field: earlier.request[field] + messages for field, messages in added.items()}
    return {"protocol": earlier.protocol, "path": earlier.path, "request": earlier.request | longer}
