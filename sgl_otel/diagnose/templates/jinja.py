"""Runs a chat template in Jinja's sandbox, with the filters and tags that transformers gives it.

As a script it answers one JSON request a line, for `sandbox`. It imports nothing of ours, so that
it starts quickly.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_BYTES = 1 << 30


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_environment.filters["tojson"] = _to_json
_environment.globals["raise_exception"] = _raise


@lru_cache(maxsize=32)
def _compile(source: str) -> tuple[Template, list[str]]:
    tree = _environment.parse(source)
    read = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    return _environment.from_string(tree), sorted(read)


def run(source: str, variables: dict[str, Any] | None, time: float) -> dict[str, Any]:
    """`text` or `error`. With no variables, `names`: those that the template reads."""
    try:
        template, names = _compile(source)
        if variables is None:
            return {"names": names}
        clock = {"strftime_now": lambda form: datetime.fromtimestamp(time).strftime(form)}
        return {"text": template.render({**clock, **variables})}
    except Exception as error:  # A template can raise whatever Python's operators do.
        return {"error": str(error) or type(error).__name__}


if __name__ == "__main__":
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    for line in sys.stdin:
        *request, seconds = json.loads(line)
        signal.alarm(seconds)  # Its default action ends the process, even inside a C loop.
        print(json.dumps(run(*request)), flush=True)
        signal.alarm(0)
