"""`@traced(kind=...)`: tools and retrieval steps."""

import asyncio
import collections
import dataclasses
import inspect
import itertools
import json
import tracemalloc
import types

import attrs
import msgspec
import pydantic
import pytest

import sgl_otel
from sgl_otel import generation, region, traced

ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


class Shop:
    @traced(kind="tool")
    def price(self, item, currency="EUR", **options):
        """The price of an item."""
        with generation(prompt=item):
            return {"item": item, "price": 3}


def tool_spans(name="R"):
    (found,) = sgl_otel.search(name)
    return [span for span in found.spans if span.attributes.get("sgl.kind") == "tool"]


def test_a_tool_is_the_conventions_span_with_its_arguments_and_result(tracing):
    with region("R"):
        assert Shop().price("tea", size=2) == {"item": "tea", "price": 3}
    (span,) = tool_spans()
    assert (span.name, span.attributes) == (
        "execute_tool price",
        {
            "sgl.kind": "tool",
            "sgl.region.name": "R",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "price",
            "gen_ai.tool.type": "function",
            "gen_ai.tool.description": "The price of an item.",
            ARGUMENTS: '{"item":"tea","size":2}',
            RESULT: '{"item":"tea","price":3}',
        },
    )
    assert sgl_otel.search("R")[0].generations[0].parent_id == span.span_id


def test_an_async_retrieval_outside_a_region_gets_one(tracing):
    @traced("docs", {"index": "faq"}, kind="retrieval")
    async def retrieve(query):
        return [{"id": 1, "text": query}]

    assert inspect.iscoroutinefunction(retrieve)
    asyncio.run(retrieve("refund"))
    (span,) = tool_spans("execute_tool docs")
    assert (span.attributes["gen_ai.tool.type"], span.attributes["index"]) == ("datastore", "faq")
    assert json.loads(span.attributes[RESULT]) == [{"id": 1, "text": "refund"}]


class Price(pydantic.BaseModel):
    euros: int


@pytest.mark.parametrize(
    ("result", "text"),
    [("Zoë", "Zoë"), (["a", "b"], '["a","b"]'), (3, "3"), (Price(euros=3), '{"euros":3}')],
)
def test_a_result_is_text_or_json(result, text, tracing):
    with region("R"):
        traced(lambda: result, kind="tool")()
    assert tool_spans()[0].attributes[RESULT] == text


def test_a_generators_result_is_its_items_up_to_a_limit(tracing):
    @traced(kind="retrieval")
    def rows(count):
        yield from ({"n": n} for n in range(count))

    with region("R"):
        assert (len(list(rows(2))), len(list(rows(1_005)))) == (2, 1_005)
    few, many = (json.loads(span.attributes[RESULT]) for span in tool_spans())
    assert (few, many[999:]) == ([{"n": 0}, {"n": 1}], [{"n": 999}, "[… 5 items left out …]"])


def recorded_result(result):
    with region("R"):
        assert traced(lambda: result, kind="tool")() is result
    return tool_spans()[0].attributes[RESULT]


@dataclasses.dataclass
class Record:
    name: str
    others: list
    pin: str = dataclasses.field(default="Qwyx", repr=False)


@attrs.define
class Defined:
    name: str
    others: list


class Struct(msgspec.Struct):
    name: str
    others: list


class Model(pydantic.BaseModel):
    name: str
    others: list


@pytest.mark.parametrize("kind", [dict, Record, Defined, Struct, Model, types.SimpleNamespace])
def test_objects_that_refer_to_each_other_are_each_recorded_once(kind, tracing):
    team = [kind(name=f"p{n}", others=[]) for n in range(30)]
    for person in team:
        others = person["others"] if kind is dict else person.others
        others.extend(other for other in team if other is not person)

    text = recorded_result(team[0])
    assert [text.count(f'"p{n}"') for n in range(30)] == [1] * 30
    assert "Qwyx" not in text


def test_a_value_that_several_places_share_is_recorded_in_each(tracing):
    tags = ["a", "b"]
    assert json.loads(recorded_result([{"tags": tags}] * 3)) == [{"tags": tags}] * 3


def doubled(times):
    value = ["leaf"]
    for _ in range(times):
        value = [value, value]
    return value


class Endless(collections.UserDict):
    def items(self):
        return ((n, "x" * 100) for n in itertools.count())


HUGE = {
    "shared lists": lambda: doubled(60),
    "text": lambda: "word " * (8 << 20),
    "text as bytes": lambda: b"word " * (8 << 20),
    "binary": lambda: bytearray(40 << 20),
    "deque": lambda: collections.deque(["x" * 1000] * 40_000),
    "in a model": lambda: Model(name="a", others=["x" * 1000] * 40_000),
    "in an exception": lambda: ValueError(["x" * 1000] * 40_000),
    "endless mapping": Endless,
    "integer": lambda: 1 << (80 << 20),
}


@pytest.mark.parametrize("shape", HUGE)
def test_a_huge_value_is_cut_with_a_mark_and_never_copied_whole(shape, tracing):
    result = HUGE[shape]()
    tracemalloc.start()
    try:
        with region("R"):
            traced(lambda value: value, kind="tool")(result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 30 << 20  # Less than one copy of the 40 MiB.
    for key in (ARGUMENTS, RESULT):
        text = tool_spans()[0].attributes[key]
        assert len(text) < 1.1 * 2**20
        assert "left out …]" in text or "<repeated>" in text


def test_no_cut_falls_inside_a_secret(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: text.replace("Qwyx Qwyx!", "*"))
    assert "Q" not in recorded_result("Qwyx Qwyx!" * 200_000)


def test_a_generators_items_are_recorded_as_they_were_yielded_and_are_not_held(tracing):
    @traced(kind="tool")
    def download():
        state = {}
        for n in range(3):
            state["done"] = n
            yield state
        yield from ("x" * (2 << 20) for _ in range(5))

    with region("R"):
        collections.deque(download(), maxlen=0)
    *states, cut, rest = json.loads(tool_spans()[0].attributes[RESULT])
    assert (states, rest) == ([{"done": n} for n in range(3)], "[… 4 items left out …]")
    assert len(cut) < 1.1 * 2**20


def test_a_wrong_call_raises_its_own_error_and_is_recorded(tracing):
    with region("R"), pytest.raises(TypeError, match=r"price\(\) missing"):
        Shop().price(itme="tea")
    (span,) = tool_spans()
    assert (span.status, json.loads(span.attributes[ARGUMENTS])) == ("error", {"itme": "tea"})


def test_an_iterator_is_not_consumed(tracing):
    assert list(traced(iter, kind="tool")(iter("ab"))) == ["a", "b"]


@pytest.mark.parametrize(
    "privacy", [{"capture_content": False}, {"redact": lambda text: text.replace("Qwyx", "")}]
)
def test_arguments_and_results_are_content(privacy, tmp_path):
    sgl_otel.configure(directory=tmp_path, **privacy)
    with region("R"):
        Shop().price("Qwyx")
    assert len(tool_spans()) == 1
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"Qwyx" in f.read_bytes()]


def test_an_unknown_kind_is_refused():
    with pytest.raises(sgl_otel.Error, match="'tool' or 'retrieval', not 'tools'"):
        traced(kind="tools")
