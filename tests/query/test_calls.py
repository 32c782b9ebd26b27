"""`sgl-otel calls`: inherited attributes, prices, and other instrumentors' calls."""

import contextlib
import json
import random

import genai_prices
import pytest
import requests
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import sgl_otel
from sgl_otel.spans.span import start_span
from tests.support import scripted
from tests.support.conversations import call, tool, user


def rows(cli, *flags):
    return [json.loads(line) for line in cli("calls", "--json", *flags).out.splitlines()]


def stats(cli, *flags):
    return json.loads(cli("stats", "--json", *flags).out)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    for version in ("1.0", "1.1"):
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"service.version={version}")
        sgl_otel.configure(directory=tmp_path)
        with sgl_otel.region("OUTER", {"user.id": "Ann Smith", "plan": "free", "score": 0.2}):
            call("first", usage=(10, 1))
            with sgl_otel.region("INNER", {"plan": "paid"}):
                call("second", usage=(2000, 2), model="big", attributes={"step": "two words"})


def test_a_call_is_one_compact_row_with_what_it_inherits(releases, cli):
    found = rows(cli)
    assert [(each["region"], each["model"], each["attributes"]["plan"]) for each in found] == [
        ("INNER", "big", "paid"),
        ("OUTER", "m", "free"),
    ] * 2
    inherited = {"user.id": "Ann Smith", "service.version": "1.1", "step": "two words"}
    assert inherited.items() <= found[0]["attributes"].items()
    assert "second" not in json.dumps(found).replace("first_chunk", "")
    assert rows(cli, "--full", "--limit", 1)[0]["prompt"] == "second"
    assert len(cli("calls").out.splitlines()) == 5


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (["--region", "INNER", "--attribute", "user.id=Ann Smith"], 2),
        (["--attribute", "plan=free", "--attribute", "service.version=1.0"], 1),
        (["--attribute", "plan=free", "--attribute", "plan=paid"], 0),
        (["--attribute", "plan!=free", "--attribute", "step=two words"], 2),
        (["--attribute", "gen_ai.usage.input_tokens>=2000"], 2),
        (["--attribute", "score > 0.1", "--attribute", "score<0.2"], 0),
        (["--attribute", "score > 0.1", "--attribute", "score<=0.2"], 4),
        (["--text", "SECOND"], 2),
        (["--status", "error"], 0),
    ],
)
def test_filters_choose_calls_by_their_own_and_inherited_attributes(releases, cli, flags, count):
    assert len(rows(cli, *flags)) == count


def test_regions_are_found_and_grouped_by_what_they_inherit(releases, cli):
    wanted = {"user.id": "Ann Smith", "service.version": "1.1"}
    assert [each.name for each in sgl_otel.search(attributes=wanted)] == ["INNER", "OUTER"]
    assert len(sgl_otel.search("INNER", attributes=["score<0.5", "plan=paid"])) == 2
    assert sgl_otel.search("INNER", attributes={"plan": "free"}) == []
    found = stats(cli, "--by", "service.version", "--by", "plan")["regions"]
    assert [(*row["name"], row["calls"]) for row in found] == [
        (version, plan, 1) for version in ("1.0", "1.1") for plan in ("free", "paid")
    ]
    (row,) = stats(cli, "--region", "INNER", "--by", "user.id")["regions"]
    assert (row["name"], row["input_tokens"]) == ("Ann Smith", 4000)


def test_every_source_gives_the_same_rows(source, recent, corpus, cli):
    assert rows(cli, "--source", source, "--since", recent) == rows(cli, "--source", corpus)


def test_the_calls_of_a_running_region_are_listed_and_stats_says_that_it_lacks_them(tracing, cli):
    with sgl_otel.region("SERVICE"):
        call("p")
        with sgl_otel.region("DONE"):
            call("p")
        assert [each["region"] for each in rows(cli)] == ["DONE", "SERVICE"]
        assert len(rows(cli, "--region", "SERVICE")) == 1
        assert "in a running one" in cli("stats").err


@pytest.mark.parametrize(
    ("name", "sent"),
    [("gpt-4o-mini", 9000), ("claude-sonnet-4-5", 9000), ("gemini-2.5-pro", 300_000)],
)
def test_a_call_costs_what_genai_prices_says_with_cache_reads_and_writes(tracing, cli, name, sent):
    with sgl_otel.region("R"):
        written = {"gen_ai.usage.cache_creation.input_tokens": 1000}
        call("p", model=name, usage=(sent, 500, 4000), attributes=written)
    usage = genai_prices.Usage(
        input_tokens=sent, output_tokens=500, cache_read_tokens=4000, cache_write_tokens=1000
    )
    expected = pytest.approx(float(genai_prices.calc_price(usage, name).total_price))
    assert rows(cli)[0]["cost"] == expected
    assert stats(cli)["regions"][0]["cost"] == expected


def test_a_regions_totals_are_the_sums_of_its_rows(tracing, cli):
    draw = random.Random(0)
    for size in (40, 300):
        with sgl_otel.region("R"):
            for _ in range(size):
                sent = draw.choice([None, 100, 30_000, 190_000, 300_000])
                usage = sent, draw.choice([None, 0, 9]), draw.choice([None, 0, 500])
                call("p", model=draw.choice(["gemini-2.5-pro", "gpt-4o", "m"]), usage=usage)
    (total,), listed = stats(cli)["regions"], rows(cli)
    for key in ("input_tokens", "output_tokens", "cached_tokens", "cost"):
        assert total[key] == pytest.approx(sum(row[key] or 0 for row in listed))
    assert total["calls_without_cost"] == sum(row["cost"] is None for row in listed)


def test_an_unknown_price_or_count_is_never_shown_as_nothing(tracing, cli, tmp_path):
    for name, calls in {"SOME": [(1000, 10), ()], "NONE": [()], "LOCAL": [(1000, 10)]}.items():
        with sgl_otel.region(name):
            for usage in calls:
                call("p", model="ours-7b" if name == "LOCAL" else "gpt-4o", usage=usage)
    found = {row["name"]: row for row in stats(cli)["regions"]}
    assert (found["NONE"]["input_tokens"], found["NONE"]["cost"]) == (None, None)
    assert (found["LOCAL"]["input_tokens"], found["LOCAL"]["cost"]) == (1000, None)
    assert (found["SOME"]["input_tokens"], found["SOME"]["calls_without_cost"]) == (1000, 1)
    done = cli("stats")
    assert "≥$0.0026" in done.out
    assert "no token counts" in done.err
    assert "No price is known for 'ours-7b'" in done.err

    prices = tmp_path / "prices.json"
    prices.write_text('{"ours-*": {"input": 2, "output": 100}}', encoding="utf-8-sig")
    assert rows(cli, "--prices", prices)[0]["cost"] == 0.003
    prices.write_text('{"ours-*": {"input": 2, "ouptut": 100}}')
    assert "unknown field `ouptut`" in cli("stats", "--prices", prices).err


SAID = [{"role": "user", "parts": [{"type": "text", "content": "needle"}]}]
THEIRS = {
    "gen_ai.request.model": "m",
    "gen_ai.operation.name": "chat",
    "gen_ai.usage.input_tokens": 7,
    "gen_ai.usage.output_tokens": 2,
    "gen_ai.input.messages": json.dumps(SAID),
}
OLDER = {
    "gen_ai.request.model": "m",
    "gen_ai.system": "openai",
    "gen_ai.usage.prompt_tokens": 7,
    "gen_ai.prompt.0.role": "user",
    "gen_ai.prompt.0.content": "needle",
}


@pytest.fixture(params=["small", "large"])
def tracer(request, tmp_path, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr("sgl_otel.query.journal.outlines._LARGE_TRACE_SPANS", 1)
    provider = TracerProvider()
    sgl_otel.configure(directory=tmp_path, tracer_provider=provider)
    return provider.get_tracer("other")


@pytest.mark.parametrize("attributes", [THEIRS, OLDER])
def test_another_instrumentors_span_is_a_call(tracer, cli, attributes):
    agent = {**THEIRS, "gen_ai.operation.name": "invoke_agent", "gen_ai.input.messages": "[]"}
    with sgl_otel.region("R"), tracer.start_as_current_span("agent", attributes=agent):
        tracer.start_span("chat m", attributes=attributes).end()
    tracer.start_span("chat m", attributes=attributes).end()
    assert [(each["region"], each["input_tokens"]) for each in rows(cli)] == [(None, 7), ("R", 7)]
    assert len(sgl_otel.search(text="needle")[0].generations) == 1
    assert "user        needle" in cli("show", "last").out


@pytest.mark.parametrize("theirs", ["around", "inside", "beside", "after"])
def test_a_call_that_both_recorded_counts_once(tracer, cli, theirs):
    with sgl_otel.region("R"):
        other = tracer.start_span("chat m", attributes=THEIRS) if theirs[0] in "ab" else None
        if theirs == "after":
            other.end()
        with (
            trace.use_span(other) if theirs == "around" else contextlib.nullcontext(),
            sgl_otel.generation(prompt="p", model="m") as ours,
        ):
            if theirs == "inside":
                tracer.start_span("chat m", attributes=THEIRS).end()
            else:
                ours.usage(7, 2)
        if theirs in ("around", "beside"):
            other.end()
    expected = 2 if theirs == "after" else 1
    assert [each["input_tokens"] for each in rows(cli)] == [7] * expected
    assert len(sgl_otel.search("R")[0].generations) == expected


def reply(finish, name="price", arguments="{}"):
    calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}]
    message = {"role": "assistant", "content": None, "tool_calls": calls}
    return {"id": "r", "choices": [{"index": 0, "message": message, "finish_reason": finish}]}


@pytest.mark.parametrize(
    ("body", "problem", "column"),
    [
        (reply("tool_calls", name="prize"), "unknown tool", "unknown_tools"),
        (reply("tool_calls", arguments='{"a": '), "broken tool call", "broken_tool_calls"),
        (reply("content_filter"), "filtered output", "filtered_outputs"),
        (reply("tool_calls"), "failed tool", "failed_tools"),
    ],
)
def test_trouble_with_a_tool_or_a_filter_marks_its_run(tracing, cli, model, body, problem, column):
    @sgl_otel.traced(kind="tool")
    def price():
        if problem == "failed tool":
            raise TimeoutError("too slow")

    model.reply(body)
    tools = [{"type": "function", "function": tool("price")}]
    with sgl_otel.region("R"), contextlib.suppress(TimeoutError):
        request = {"model": "m", "messages": [user("hi")], "tools": tools}
        requests.post(f"{model.url}/v1/chat/completions", json=request)
        price()
    assert cli("search").out.splitlines()[0].endswith(f"1 {problem}")
    (region,) = json.loads(cli("search", "--json").out)["regions"]
    assert [each["kind"] for each in region["problems"]] == [problem]
    assert region["generations"][0]["response"] == body
    assert stats(cli)["regions"][0][column] == 1


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_result_that_is_sent_back_as_an_error_is_one_failed_tool(tracing, cli, model, is_traced):
    failed = user([{"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": True}])
    model.otherwise = lambda _: {"content": [], "stop_reason": "end_turn"}
    with sgl_otel.region("R"):
        if is_traced:
            with contextlib.suppress(ZeroDivisionError):
                sgl_otel.traced(kind="tool")(lambda: 1 / 0)()
        for messages in ([failed], [failed, user("Well?")]):
            requests.post(f"{model.url}/v1/messages", json={"model": "m", "messages": messages})
    assert stats(cli)["regions"][0]["failed_tools"] == 1


def test_the_tool_calls_of_a_generation_block_are_checked_too(tracing, cli):
    offered = {"gen_ai.tool.definitions": [tool("price")]}
    with sgl_otel.region("R"):
        for given in ({}, {"name": "prize", "arguments": "{"}):
            with sgl_otel.generation(prompt="p", attributes=offered) as generation:
                generation.completion(None, message=reply("", **given)["choices"][0]["message"])
    assert [each["problems"] for each in rows(cli)] == [["unknown tool", "broken tool call"], []]


def test_a_servers_finding_marks_its_call_and_a_cut_is_not_counted_twice(tracing, cli):
    with sgl_otel.region("R"):
        for stage, kind, finish in (
            ("template", "gone", "stop"),
            ("stop", "token limit", "length"),
        ):
            found = {"sgl.cause.stage": stage, "sgl.cause.kind": kind}
            with sgl_otel.generation(prompt="p") as client:
                start_span("sglang.request", {"sgl.server.request.ids": ["r"], **found}).end()
                client.completion("c", finish)
    assert [each["problems"] for each in rows(cli)] == [["cut output"], ["cause: template"]]
    assert stats(cli)["regions"][0]["causes"] == {"template": 1}
    assert len(rows(cli, "--attribute", "sgl.cause.stage=template")) == 1
    for command in ("search", "show last"):
        assert "template (gone): sgl-otel why " in cli(*command.split()).out


def test_a_refusal_marks_its_call_as_filtered(tracing, cli, model):
    model.reply(scripted.chat({"content": None, "refusal": "I cannot help with that."}))
    with sgl_otel.region("R"):
        requests.post(f"{model.url}/v1/chat/completions", json={"model": "m", "messages": []})
    assert json.loads(cli("calls", "--json", "--source", tracing).out)["problems"] == [
        "filtered output"
    ]


def test_full_rows_end_with_the_last_message_and_a_mistyped_attribute_is_named(tracing, cli):
    with sgl_otel.region("R", {"user.id": 7}):
        call([{"role": "user", "content": [{"type": "text", "text": "Why?"}]}])
    assert cli("calls", "--full").out.splitlines()[2].split() == ["prompt", "Why?"]
    for command in ("calls", "search"):
        assert "None of the newest has 'usr.id'" in cli(command, "--attribute", "usr.id=7").err
        assert "None of" not in cli(command, "--attribute", "user.id=8").err
