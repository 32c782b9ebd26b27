"""Each text is stored once, and each file stands alone."""

import json
import os

import httpx
import pytest

import sgl_otel
from sgl_otel import generation, region
from sgl_otel.journal.writer import sync
from sgl_otel.journal.writer.budget import used_bytes
from sgl_otel.spans.span import start_span
from tests.support.recorded import everything_in, written
from tests.support.waiting import eventually

SYSTEM = {"role": "system", "content": "You are a careful agent. " * 40}


def text(label):
    return f'{label}: "' + "words " * 100


@sgl_otel.traced(kind="tool")
def look_up(label):
    return text(label)


def converse(name, turns):
    """Returns each call's prompt."""
    prompts, messages = [], [SYSTEM]
    with region(name):
        for turn in range(turns):
            prompts.append(messages)
            with generation(prompt=messages) as call:
                call.completion(answer := text(f"answer {name} {turn}"))
            blocks = [{"type": "tool_result", "content": look_up(f"result {name} {turn}")}]
            messages = [*messages, {"role": "assistant", "content": answer}]
            messages.append({"role": "user", "content": blocks})
    return prompts


def test_a_text_is_written_once_as_a_completion_a_result_and_a_message(tracing):
    prompts = converse("A", 5) + converse("B", 5)
    stored = everything_in(tracing)
    for each in (SYSTEM["content"], "answer A 0:", "result B 2:"):
        assert stored.count(each) == 1
    assert [span.prompt for span in written(tracing) if span.prompt] == prompts


def test_twice_the_turns_take_twice_the_space(tmp_path):
    for turns in (100, 200):
        sgl_otel.configure(directory=tmp_path / str(turns))
        converse("A", turns)
    assert used_bytes(tmp_path / "200") < 2.05 * used_bytes(tmp_path / "100")


def test_tools_are_written_once_whatever_else_of_the_request_changes(tracing):
    tools = [{"type": "function", "function": {"name": f"tool_{n}"}} for n in range(20)]
    transport = httpx.MockTransport(lambda _: httpx.Response(500))
    with httpx.Client(transport=transport) as client, region("R"):
        for seed in range(3):
            body = {"model": "m", "messages": [SYSTEM], "tools": tools, "seed": seed}
            client.post("http://127.0.0.1/v1/chat/completions", json=body)
    assert everything_in(tracing).count("tool_7") == 1
    calls = sgl_otel.search("R", tracing)[0].generations
    assert [(call.request["tools"], call.request["seed"]) for call in calls] == [
        (tools, seed) for seed in range(3)
    ]
    assert len(json.loads(calls[0].attributes["gen_ai.tool.definitions"])) == 20


def test_a_servers_large_text_is_written_once(tracing):
    for _ in range(3):
        span = start_span("request")
        span.add_content("files", "template", "{% for message in messages %}" + " " * 100_000)
        span.end()
    assert everything_in(tracing).count("for message in") == 1


def test_whichever_file_is_deleted_the_spans_of_the_others_are_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "0.25")
    sgl_otel.configure(directory=tmp_path)
    prompts = [prompt for name in "ABCD" for prompt in converse(name, 12)]
    first, *others = sorted(tmp_path.glob("journal/*.jsonl"))
    first.unlink()
    left = [span.prompt for span in written(tmp_path) if span.prompt]
    assert (len(others) > 1, 0 < len(left) < len(prompts)) == (True, True)
    assert left == prompts[-len(left) :]


@pytest.mark.parametrize(
    ("damaged", "incomplete"), [(b"answer A 1:", 2), (b'"text_completion"', 0)]
)
def test_a_changed_byte_is_noticed_and_costs_only_what_it_is_in(tracing, damaged, incomplete):
    converse("A", 3)
    with region("B"), generation(prompt="Q"):
        pass
    sgl_otel.shutdown()
    (path,) = tracing.glob("journal/*.jsonl")
    path.write_bytes(path.read_bytes().replace(damaged, damaged.swapcase()))

    found = sgl_otel.search(None, tracing)
    calls = [call for each in found for call in each.generations]
    assert not found.complete
    assert (len(calls), sum(bool(call.incomplete) for call in calls)) == (
        4 if incomplete else 3,
        incomplete,
    )
    assert damaged.swapcase().decode() not in repr([vars(call) for call in calls])


def test_what_is_written_is_synced_in_the_background_and_at_the_end(tracing, monkeypatch):
    sizes = []
    monkeypatch.setattr(sync, "INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    for _ in range(2):
        region("R").end()
        (path,) = tracing.glob("journal/*.jsonl")
        eventually(lambda: path.stat().st_size in sizes)  # noqa: B023
    monkeypatch.setattr(sync, "INTERVAL_SECONDS", 60)
    region("R").end()
    sgl_otel.shutdown()
    eventually(lambda: path.stat().st_size in sizes)
