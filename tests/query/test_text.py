"""`--text`, in `search` and in `show`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.query.text import TextQuery
from sgl_otel.spans.span import start_span
from tests.support.conversations import call, prose, user

pytestmark = pytest.mark.usefixtures("tracing")

VALUE = {"city": "Malmö <晴れ> 🐤", "path": 'a/b\\c "d"\ne'}
SPELLINGS = {
    "escaped": json.dumps(VALUE),
    "compact": json.dumps(VALUE, ensure_ascii=False, separators=(",", ":")),
    "indented, as Go and PHP escape": json.dumps(VALUE, indent=2)
    .replace("<", "\\u003C")
    .replace("/", "\\/")
    .replace("al", "\\u0061l"),
    "twice": json.dumps({"body": json.dumps(VALUE)}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_is_found_in_any_spelling_of_json(spelling):
    with sgl_otel.region("R"):
        call([{"role": "tool", "content": SPELLINGS[spelling]}])
    for text in (*VALUE.values(), "MALMÖ", "mal", "晴れ", "Malm\\u00f6", '"city": "Malmö'):
        assert len(sgl_otel.search(text=text)) == 1, text
    assert sgl_otel.search(text="Malmo") == []


@given(st.text(min_size=1), st.text(), st.booleans(), st.booleans())
def test_the_quick_test_passes_whatever_has_the_text(text, rest, is_ascii, is_nested):
    recorded = json.dumps(rest + text + rest, ensure_ascii=is_ascii)
    stored = json.dumps(recorded, ensure_ascii=False) if is_nested else recorded
    assert TextQuery(text).find(recorded)
    assert TextQuery(text).may_be_in(stored.encode())


def test_a_match_in_a_tool_says_where_it_is(cli):
    @sgl_otel.traced(kind="tool")
    def customer(number):
        return {"email": "someone@example.org"}

    with sgl_otel.region("R"):
        history = [user(f"Write to {customer(7)['email']} {prose(500)}")]
        call(history)
        call([*history, user("Again")])
    _, line, where = cli("search", "--text", "SOMEONE@").out.splitlines()
    assert line.split() == ["returned", '{"email":"someone@example.org"}']
    assert "first in execute_tool customer, then in 2 calls" in where
    (region,) = json.loads(cli("search", "--text", "someone@", "--json").out)["regions"]
    assert [each["where"] for each in region["matches"]] == ["gen_ai.tool.call.result", "user"]
    assert all("someone@" in each["excerpt"][:100] for each in region["matches"])


def test_show_lays_out_a_tools_json_and_can_keep_to_the_lines_that_match(cli):
    chunks = [{"id": n, "text": f"{prose(20, n)}\nIt takes {n} días."} for n in range(12, 16)]
    with sgl_otel.region("R"):
        history = [user("How long?"), {"role": "tool", "content": json.dumps({"chunks": chunks})}]
        call(history, "Two weeks.")
        call([*history, user("Sure?")])
    assert f"chunks[2].text: {prose(20, 14)}\n" in cli("show", "last").out
    assert "\\u00eda" in cli("show", "last", "--whitespace").out
    _, heading, line = cli("show", "last", "--text", "14 DÍAS").out.splitlines()
    assert (heading[:7], line.split()) == ("#1 chat", ["result", "It", "takes", "14", "días."])
    assert "No line has 'month'" in cli("show", "last", "--text", "month").out


def test_what_a_server_records_for_each_token_is_summarised_and_not_searched(cli):
    logprobs = {"content": [{"token": "x", "logprob": -1.5}] * 500}
    attributes = {
        "sgl.server.logprobs": "QUJD" * 5000,
        "sgl.response.body": json.dumps({"choices": [{"logprobs": logprobs, "text": "kept"}]}),
    }
    with sgl_otel.region("R"):
        start_span("sample.logprobs", attributes).end()
    shown = cli("show", "last", "--full").out
    assert ("logprobs, in 20,000" in shown, "500 items" in shown, "kept" in shown) == (True,) * 3
    assert len(shown) < 1000
    assert sgl_otel.search(text="QUJD") == []
