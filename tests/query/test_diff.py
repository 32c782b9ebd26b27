"""`sgl-otel diff`."""

import json
import random

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import sgl_otel
from sgl_otel.query.messages.align import align_words
from tests.support.conversations import assistant, call, chat, prose, system, tool, user

pytestmark = pytest.mark.usefixtures("tracing")


def run(*prompts, **options):
    with sgl_otel.region("R") as region:
        for prompt in prompts:
            call(prompt, **options)
    return region.trace_id


def differences(cli):
    calls = json.loads(cli("diff", "--region", "R", "--json").out)["calls"]
    return [[(d["where"], d.get("changes")) for d in each["differences"]] for each in calls]


def test_equal_runs_exit_0_from_every_source(source, cli):
    (region,) = sgl_otel.search("TEXT_QA", source)
    done = cli("diff", region.trace_id, region.span_id, "--source", source)
    assert (done.status, done.out.splitlines()[-1]) == (0, "No difference in 1 call.")


def test_model_parameters_tools_messages_and_completion_are_compared_to_the_word(cli):
    run([user("Fly to Oslo today")], reply="It is cold", tools=[tool("a"), tool("b")])
    changed = {"tools": [tool("b"), tool("a", "Does a task.")], "model": "n", "finish": "length"}
    hot = {"gen_ai.request.temperature": 0.7}
    run([user("Fly to Rome today")], reply="It is warm", attributes=hot, **changed)
    (found,) = differences(cli)
    assert [where for where, _ in found] == [
        *("model", "temperature", "tool a", "order of tools", "user (message 1)", "completion"),
        "finish reason",
    ]
    assert dict(found)["tool a"] == [["thing", "task"]]
    done = cli("diff", "--region", "R")
    assert done.status == 1
    assert done.out.splitlines()[2] == "First difference: call 1, model"
    assert "Fly to [-Oslo-]{+Rome+} today" in done.out


@pytest.mark.parametrize(
    ("after", "shown"),
    [
        ("Be brief. ", "brief.{+·+}"),
        ("Be\tbrief.", "Be[-·-]{+→+}brief"),
        ("Be\xa0brief.", "{+\\xa0+}"),
        ("Be br\u200bief.", "\\u200b"),
        ("Be brief.\r\n", "{+\\r↵"),
        ("Be \x1b[2J.", "\\x1b[2J"),
    ],
)
def test_a_change_of_whitespace_is_visible(cli, after, shown):
    assert shown in cli("diff", run("Be brief."), run(after)).out


def test_a_difference_that_every_turn_repeats_is_shown_once(cli):
    chat(30)
    chat(30, rewrite=lambda history, turn: [system("Be very accurate."), *history[1:]])
    lines = cli("diff", "--region", "R").out.splitlines()
    assert len(lines) < 10
    assert lines[-1] == "#2 to #30  no new difference"


def test_calls_are_paired_although_threads_reorder_them_and_one_is_extra(cli):
    run("capital of Peru", "height of Everest", "author of Emma")
    run("author of Ulysses", "something else", "height of Everest", "capital of Chile")
    assert differences(cli) == [
        [("prompt", [["Peru", "Chile"]])],
        [],
        [("prompt", [["Emma", "Ulysses"]])],
        [("call", [["", "text_completion m"]])],
    ]


def agent(question, topics, answer):
    """Returns the span ids of its turns."""
    messages, turns = [system("Be brief."), user(question)], []
    for topic in topics:
        turns.append(call(list(messages), f"search {topic}"))
        call(f"query {topic}", model="embedder")
        messages += [assistant(f"search {topic}"), user(prose(30, ord(topic)))]
    return [*turns, call(messages, answer)]


def partners(cli):
    calls = json.loads(cli("diff", "--region", "R", "--json").out)["calls"]
    return {each["a"]: each["b"] for each in calls}


@pytest.mark.parametrize("topics", ["edcba", "eda", "badcfeg"])
def test_the_turns_of_each_conversation_stay_in_order_and_the_answers_meet(cli, topics):
    with sgl_otel.region("R"):
        a = [agent("Return order 1?", "abcde", "30 days"), agent("Ship to Peru?", "ba", "Yes")]
    with sgl_otel.region("R"):
        b = [agent("Ship to Chile?", "ab", "No"), agent("Return order 2?", topics, "14 days")]
    found = partners(cli)
    for left, right in zip(a, b[::-1], strict=True):
        paired = [found[each] for each in left if found[each]]
        assert paired == [*right[: len(paired) - 1], right[-1]]
        assert found[left[-1]] == right[-1]


def test_turns_are_paired_with_a_run_that_lost_its_history(cli):
    chat(4)
    chat(4, rewrite=lambda history, turn: [history[0], history[-1]])
    assert [len(each) for each in differences(cli)] == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda side, x, y: [system(f"Be {side}."), user(f"What is {x} + {y}?")],
        lambda side, x, y: [user(f"{side} answer. What is {x} + {y}? Say it {side}.")],
        lambda side, x, y: [system(f"{side}\nThe sum is of {x} and {y}."), user("Well?")],
    ],
)
def test_many_parallel_calls_are_paired_by_content_when_every_prompt_changed(cli, prompt):
    sums, ids = [(x, y) for x in range(16) for y in range(16)], []
    for side in ("short", "long"):
        random.Random(side).shuffle(sums)
        with sgl_otel.region("R"):
            ids.append({each: call(prompt(side, *each)) for each in sums})
    assert partners(cli) == {ids[0][each]: ids[1][each] for each in sums}


@pytest.mark.slow
def test_two_edits_far_apart_in_a_long_line_are_found_and_the_rest_is_folded(cli):
    text = prose(20_000)
    done = cli("diff", run(f"a one {text} two {text[::-1]}"), run(f"a 1 {text} 2 {text[::-1]}"))
    assert differences(cli) == [[("prompt", [["one", "1"], ["two", "2"]])]]
    assert len(done.out) < 800


@given(*[st.lists(st.sampled_from(["a", "bb", " ", "\n", "鳥", "."]), max_size=40)] * 2)
def test_the_pieces_of_a_word_diff_make_up_both_texts(a, b):
    pieces = align_words("".join(a), "".join(b))
    assert ["".join(piece[side] for piece in pieces) for side in (0, 1)] == ["".join(a), "".join(b)]


def test_a_changed_chat_template_is_found_where_the_messages_agree(cli):
    for day in ("Monday", "Tuesday"):
        with sgl_otel.region("R"), sgl_otel.generation(prompt=[user("hi")]):
            call(f"<s>Today is {day}. hi", attributes={"sgl.server.prompt.index": 0})
    assert differences(cli) == [[("rendered prompt", [["Monday", "Tuesday"]])]]


def test_prompts_that_were_not_recorded_are_not_called_equal_in_silence(tracing, cli):
    sgl_otel.configure(directory=tracing, capture_content=False)
    assert "not recorded" in cli("diff", run("a"), run("b")).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("last", "give two ids"),
        ("last last --region R", "give two ids"),
        ("--region R", "only one run"),
        ("--region r", "did you mean 'R'"),
        ("last last", "neither run holds a model call"),
    ],
)
def test_bad_input_is_named(cli, arguments, message):
    run()
    done = cli("diff", *arguments.split())
    assert (done.status, message in done.err) == (2, True)


def post(model, path, *bodies):
    with sgl_otel.region("R"):
        for body in bodies:
            requests.post(model.url + path, json={"model": "m", **body})


def test_ids_and_encrypted_reasoning_that_are_new_in_every_run_are_no_difference(cli, model):
    for n in range(2):
        model.reply(*({"id": f"r{n}{turn}", "status": "completed"} for turn in range(2)))
        hidden = {"type": "reasoning", "id": f"rs{n}", "summary": [], "encrypted_content": f"{n}"}
        first = {"input": [user("a"), hidden], "request_id": f"q{n}"}
        post(model, "/v1/responses", first, {"input": "b", "previous_response_id": f"r{n}0"})
    assert differences(cli) == [[], []]


def test_continuing_a_response_from_outside_the_run_is_a_difference(cli, model):
    for previous in ("x", "y"):
        post(model, "/v1/responses", {"input": "b", "previous_response_id": previous})
    assert differences(cli) == [[("previous_response_id", [["x", "y"]])]]


def test_anthropics_cache_marks_and_failed_results_are_differences(cli, model):
    for mark, flag in (({"cache_control": {"type": "ephemeral"}}, {}), ({}, {"is_error": True})):
        result = {"type": "tool_result", "tool_use_id": "t", "content": "9", **flag}
        body = {"system": [{"type": "text", "text": "s", **mark}], "messages": [user([result])]}
        post(model, "/v1/messages", body)
    [found] = differences(cli)
    assert [where for where, _ in found] == ["system.0.cache_control", "fields (message 1)"]


def test_a_model_that_only_the_url_names_is_compared(cli, model):
    reply = {"output": {"message": {"role": "assistant", "content": [{"text": "ok"}]}}}
    model.otherwise = lambda request: {**reply, "stopReason": "end_turn"}
    for name in ("small", "large"):
        with sgl_otel.region("R"):
            body = {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
            requests.post(f"{model.url}/model/{name}/converse", json=body)
    assert differences(cli) == [[("model", [["small", "large"]])]]
