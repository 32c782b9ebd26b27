"""Reading conversations: `show`, the listing, and records in a notebook."""

import contextlib
import json
import re

import pytest
import requests

import sgl_otel
from sgl_otel.spans.span import start_span
from tests.support.conversations import assistant, call, chat, prose, system, tool, user

pytestmark = pytest.mark.usefixtures("tracing")

HISTORIES = {
    "appended": lambda history, turn: history,
    "windowed": lambda history, turn: [history[0], *history[1:][-5:]],
    "stamped": lambda history, turn: [system(f"It is 09:{turn}. {prose(200)}"), *history[1:]],
    "as one text": lambda history, turn: "".join(each["content"] for each in history),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_show_grows_in_line_with_the_turns(cli, history):
    short, long = (cli("show", chat(turns, rewrite=HISTORIES[history])).out for turns in (10, 30))
    assert len(long) < 3.3 * len(short)
    assert long.count("question-15.") == 1
    assert re.findall(r"─ #(\d+) ", long) == [str(number) for number in range(1, 31)]


def test_show_says_what_was_changed_in_the_history(cli):
    first = [system("Be brief."), user("one"), assistant("1"), user("two")]
    with sgl_otel.region("R"):
        call(first, "2")
        call([*first, assistant("2"), user("three")], "3")
        call([system("Be kind."), user("two"), assistant("2"), user("three"), user("four")], "4")
    rows = [" ".join(line[2:].split()) for line in cli("show", "last").out.splitlines()]
    assert rows[9:12] == ["history continues #1", "user three", "completion 3"]
    assert rows[13:] == [
        "system changed since #2:",
        "Be kind.",
        "history 2 messages of #2 dropped",
        "history 3 messages as in #2",
        "user four",
        "completion 4",
    ]


def test_interleaved_conversations_each_continue_their_own(cli):
    with sgl_otel.region("R"):
        for name in "ab":
            call([system("S"), user(name)], f"{name}!")
        for name in "ab":
            call([system("S"), user(name), assistant(f"{name}!"), user("more")])
    assert re.findall("continues (.*)", cli("show", "last").out) == ["#1", "#2"]


def test_one_call_is_shown_alone_and_whole(cli):
    long = prose(1000)
    with sgl_otel.region("R") as region:
        call([system(long), user("one")], "1")
        span_id = call([system(long), user("two")], "2", tools=[tool("price")])
    shown = cli("show", region.trace_id, "--call", 2).out
    assert shown == cli("show", span_id[:10]).out
    assert long in shown
    assert json.dumps(tool("price")) in shown
    assert "#1" not in shown
    assert "there is no call 3" in cli("show", "last", "--call", 3).err


def test_the_tools_on_offer_are_shown_once_and_again_when_they_change(cli):
    with sgl_otel.region("R"):
        for tools in ("ab", "ab", "ba", "bc"):
            call([user("hi")], tools=[tool(name) for name in tools])
    shown = cli("show", "last").out
    assert shown.count("a(stock_code)  Does a thing.") == 1
    assert "in another order than in #2: b, a" in shown
    assert re.search(r"new tools +c\(stock_code\).*\n.*no longer offered: a", shown)


ARGUMENTS = {"name": "price", "arguments": '{"sku":"Q7"}'}
TOOL_TURNS = {
    "chat": [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": ARGUMENTS}]},
        {"role": "tool", "tool_call_id": "c", "content": "9 EUR"},
    ],
    "responses": [
        {"type": "function_call", "call_id": "c", "id": "fc_1", **ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": "9 EUR"},
    ],
    "anthropic": [
        assistant([{"type": "tool_use", "id": "c", "name": "price", "input": {"sku": "Q7"}}]),
        user([{"type": "tool_result", "tool_use_id": "c", "content": [{"text": "9 EUR"}]}]),
    ],
}


@pytest.mark.parametrize("api", TOOL_TURNS)
def test_a_tool_call_is_shown_once_with_its_result(cli, api):
    with sgl_otel.region("R"):
        with sgl_otel.generation(prompt=[user("How much?")]) as first:
            first.completion(None, message={**TOOL_TURNS["chat"][0], "reasoning": "Look it up."})
        call([user("How much?"), *TOOL_TURNS[api]])
    shown = cli("show", "last").out
    assert shown.count("Q7") == 1
    assert re.search(r"continues #1\n +result +price → 9 EUR", shown)
    exported = json.loads(cli("search", "--json").out)["regions"][0]["generations"][0]
    expected = {"choice": 0, "id": "c", "name": "price", "arguments": {"sku": "Q7"}}
    assert exported["tool_calls"] == [expected]


def test_a_reply_in_several_blocks_that_is_sent_back_is_no_change_of_history(cli, model):
    blocks = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Let me look."},
        {"type": "tool_use", "id": "c", "name": "price", "input": {}},
        {"type": "text", "text": " One moment."},
    ]
    model.otherwise = lambda _: {"content": blocks, "stop_reason": "tool_use"}
    with sgl_otel.region("R"):
        for messages in (
            [user("How much?")],
            [user("How much?"), assistant(blocks), user("Well?")],
        ):
            requests.post(f"{model.url}/v1/messages", json={"model": "m", "messages": messages})
    assert re.search(r"continues #1\n +user +Well\?", cli("show", "last").out)


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.tool.call.arguments": "asked", "gen_ai.tool.call.result": "found"},
        {"gen_ai.retrieval.query.text": "asked", "gen_ai.retrieval.documents": [{"id": "found"}]},
        {"openinference.span.kind": "TOOL", "input.value": "asked", "output.value": "found"},
        {
            "openinference.span.kind": "RETRIEVER",
            "input.value": "asked",
            "retrieval.documents.0.document.content": "found",
        },
        {
            "traceloop.span.kind": "tool",
            "traceloop.entity.input": "asked",
            "traceloop.entity.output": "found",
        },
    ],
)
def test_other_instrumentors_tool_and_retrieval_spans_are_shown(cli, attributes):
    with sgl_otel.region("R"):
        start_span("lookup", attributes).end()
    assert re.search(r"lookup.*\n.*asked\n.*found\n", cli("show", "last").out)


@pytest.mark.parametrize("junk", [None, 3, [[]], {"tool_calls": 3}, {"type": []}, {"content": {}}])
def test_a_message_of_any_shape_can_be_read(cli, junk):
    for _ in range(2):
        with sgl_otel.region("R"):
            call([junk, user(junk), user([junk])], tools=[junk])
    for command in ("search", "show last", "diff --region R", "prefix", "search --text x --json"):
        assert cli(*command.split()).status == 0


def test_a_listing_marks_failed_calls_and_invalid_and_cut_outputs(cli):
    with sgl_otel.region("R"):
        for _ in range(4):
            call("fine")
        call("cut", finish="length")
        call("invalid", attributes={"sgl.output.valid": False})
        with contextlib.suppress(ValueError), sgl_otel.generation(prompt="fails"):
            raise ValueError("refused")
    heading, *rest = cli("search").out.splitlines()
    assert heading.endswith("1 cut output  1 invalid output  1 failed call")
    assert "  failed call: ValueError: refused" in rest
    assert "fine" not in "".join(rest)
    (region,) = json.loads(cli("search", "--json").out)["regions"]
    kinds = [each["kind"] for each in region["problems"]]
    assert kinds == ["cut output", "invalid output", "failed call"]


def test_a_text_search_leads_with_the_call_where_the_text_first_appears(cli):
    chat(12)
    _, asked, answered, where = cli("search", "--text", "ANSWER-7.").out.splitlines()
    assert (asked.split()[0], answered.split()) == ("user", ["completion", "answer-7."])
    assert "first in call 8 of 12, then in 4 later ones" in where
    assert "#8 " in cli("show", where.split()[-1]).out


@pytest.mark.parametrize("text", ["dollars", "STOCK_CODE", "price"])
def test_a_text_search_covers_tool_definitions(text):
    with sgl_otel.region("R"):
        call("hi", tools=[tool("price", "In DOLLARS")])
    assert len(sgl_otel.search(text=text)) == 1


def test_commands_find_the_data_folder_from_a_subfolder(tmp_path, cli, monkeypatch):
    sgl_otel.configure(directory=tmp_path / ".sgl-otel")
    trace_id = chat(1)
    sgl_otel.shutdown()
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    assert trace_id in cli("search").out
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path / "other"))
    assert cli("search").out == ""


def test_records_read_well_in_a_notebook_and_their_text_stays_text():
    with sgl_otel.region("<b>R"):
        call([user("<script>")], "<i>\ud800")
        call([user("<script>"), assistant("<i>\ud800"), user("next")], "x" * 10_000)
    found = sgl_otel.search()
    records = found, found[0], found[0].generations[1]
    for page in (each._repr_html_() for each in records):
        assert set(re.findall(r"<(\w+)", page)) == {"table", "caption", "tr", "td"}
        assert len(page.encode()) < 4000
    assert found[0]._repr_html_().count("&lt;script&gt;") == 1
    assert all(len(repr(each)) < 160 for each in records)
