"""`@traced(kind=...)`: tools and retrieval steps."""

import asyncio
import inspect
import json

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
