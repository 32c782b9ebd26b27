"""The other runs of a call's region, whose prompts show what is usual."""

import glob
from collections.abc import Iterator

from sgl_otel._core import names
from sgl_otel._core.names import replay
from sgl_otel.query.calls import Call, list_calls
from sgl_otel.query.filters import Filter
from sgl_otel.query.find import Location, Search, open_source

_MOST_RUNS = 200


def sibling_runs(call: Call, source: Location) -> Iterator[list[Call]]:
    """The calls of each, the newest run first."""
    name = call.span.attributes.get(names.REGION_NAME)
    wanted = Filter.parse(glob.escape(name) if isinstance(name, str) else None)
    with open_source(source) as opened:
        for region in Search(opened, wanted, _MOST_RUNS, nested=False):
            calls = list_calls(region.walk(brief=True))
            is_other = all(each.span.span_id != call.span.span_id for each in calls)
            if calls and is_other and region.head.name != replay.REGION:
                yield calls
