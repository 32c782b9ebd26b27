"""The other runs of a call's region, whose prompts show what is usual."""

import glob
from contextlib import suppress
from dataclasses import dataclass

from sgl_otel._core import names
from sgl_otel._core.errors import Error
from sgl_otel._core.names import replay
from sgl_otel.diagnose.prompt.lines import Prompt
from sgl_otel.diagnose.prompt.quotes import Quote, answers_of
from sgl_otel.query.calls import Call, list_calls
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import Location, Search, open_source
from sgl_otel.query.replay.prepared import prepare

_MOST_RUNS = 200


@dataclass(frozen=True)
class Sibling:
    lines: frozenset[str]
    has_quote: bool


def siblings_of(call: Call, quote: Quote, source: Location) -> list[Sibling]:
    found = []
    name = call.span.attributes.get(names.REGION_NAME)
    wanted = Filter.parse(glob.escape(name) if isinstance(name, str) else None)
    with open_source(source) as opened:
        for region in Search(opened, wanted, _MOST_RUNS, nested=False):
            calls = list_calls(region.walk(brief=True))
            is_other = all(each.span.span_id != call.span.span_id for each in calls)
            if calls and is_other and region.head.name != replay.REGION:
                with suppress(Error):  # It has no prompt.
                    found.append(_sibling(calls, call, quote))
    return found


def _sibling(calls: list[Call], like: Call, quote: Quote) -> Sibling:
    """A run's lines are those of its last call, and of the one with about as many messages."""
    nearest = min(calls, key=lambda each: abs(_size(each) - _size(like)))
    prompts = [Prompt(prepare(each).request) for each in (nearest, calls[-1])]
    lines = frozenset(line.text for each in prompts for line in (*each.lines, *each.question))
    return Sibling(lines, any(quote.find(answers_of(each)) for each in calls))


def _size(call: Call) -> int:
    return len(call.span.prompt) if isinstance(call.span.prompt, list) else 1
