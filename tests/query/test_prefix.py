"""`sgl-otel prefix`. tests/server/test_explain.py checks its estimate on a real server."""

import json
import uuid

import pytest
import requests

import sgl_otel
from tests.support.conversations import assistant, call, chat, prose, system, tool, user

pytestmark = pytest.mark.usefixtures("tracing")

POLICY = prose(400, 50)


def ask(instructions, number, **options):
    with sgl_otel.region("R"):
        call([system(instructions), user(prose(20, 100 + number))], **options)


def places(cli, *flags):
    done = cli("prefix", "--json", *flags)
    found = json.loads(done.out)["places"]
    assert done.status == bool(found)
    return found


@pytest.mark.parametrize(
    ("changing", "after"),
    [
        (lambda n: f"It is 09:{n * 3:02}:{n:02}.", "It is 09:"),
        (lambda n: f"Now: 2026-01-31T{8 + n // 9:02}:{n:02}Z", "Now: 2026-01-31T"),
        (lambda n: f"Request {uuid.uuid5(uuid.NAMESPACE_OID, str(n))}", "Request "),
        (lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))), ""),
    ],
)
def test_calls_that_part_at_a_changing_value_are_one_place(cli, changing, after):
    for number in range(20):
        ask(f"{changing(number)} {POLICY}", number, usage=(620, 1))
    (place,) = places(cli)
    assert (place["kind"], place["after"], place["calls"]) == ("edit", after, 19)
    assert 520 < place["tokens_per_call"] < 600
    assert "The system message differs" in cli("prefix").out
    assert cli("diff", *place["example"]).status == 1


def test_a_stable_prefix_and_conversations_that_only_grow_have_no_finding(cli):
    for number in range(5):
        ask(f"{POLICY} It is 09:{number}", number)
    chat(10)
    chat(10)
    assert places(cli) == []
    assert "--enable-cache-report" in cli("prefix").err


def test_places_are_ranked_by_cost_and_the_filters_apply(cli):
    for number in range(4):
        ask(f"Hello {number}. {prose(50, 1)}", number, model="small")
        ask(f"Time {number}. {POLICY}", number)
    assert [place["after"] for place in places(cli)] == ["Time ", "Hello "]
    assert len(places(cli, "--attribute", "gen_ai.request.model=small")) == 1


def test_reordered_tools_are_told_from_an_edited_one(cli):
    tools = [tool(name, prose(40, seed)) for seed, name in enumerate("abc")]
    for number in range(3):
        ask("S", number, tools=tools[number:] + tools[:number])
        ask("S", number, tools=[tool("clock", f"Now {number}"), *tools], model="other")
    found = {place["model"]: place for place in places(cli)}
    assert (found["m"]["kind"], found["m"]["now"]) == ("reordered_tools", "b, c, a")
    assert found["other"]["summary"].startswith("the tool clock differs")


def test_a_sliding_window_is_a_rewritten_history(cli):
    chat(12, rewrite=lambda history, turn: [history[0], *history[1:][-7:]])
    (place,) = places(cli)
    assert (place["kind"], place["calls"]) == ("rewritten_history", 8)


@pytest.mark.parametrize("role", ["tool", "user"])
@pytest.mark.parametrize("is_recorded_whole", [True, False])
def test_separate_conversations_that_fetch_the_same_documents_have_no_finding(
    cli, role, is_recorded_whole
):
    for number in range(6):
        messages = [system("Be brief."), user(f"How long can I return order {number // 2}?")]
        with sgl_otel.region("R"):
            for turn in range(4):
                if is_recorded_whole or turn == 3:
                    call(list(messages), f"search {number}" if turn < 3 else "30 days")
                document = {"role": role, "content": prose(200, (number + turn) % 3)}
                messages += [assistant(f"search {number}"), document]
    assert places(cli) == []


def test_examples_behind_a_system_message_that_changes_are_lost_too(cli):
    for number in range(4):
        with sgl_otel.region("R"):
            call([system(f"It is {number}."), user("Example"), assistant(POLICY), user("Well?")])
    (place,) = places(cli)
    assert (place["kind"], place["tokens_per_call"] > 400) == ("edit", True)


MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(
    ("on_system", "on_question", "on_body", "reason"),
    [
        ({}, MARK, {}, "cache_control is on text that changes"),
        ({}, {}, MARK, "cache_control is on text that changes"),
        ({}, {}, {}, "the request has no cache_control"),
        ({}, {}, {"tools": [{"name": "t", **MARK}]}, "cache_control comes before most"),
        (MARK, MARK, {}, "the server no longer had it"),
    ],
)
def test_a_misplaced_cache_control_is_told_from_an_eviction(
    cli, model, on_system, on_question, on_body, reason
):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 3000}
    model.otherwise = lambda _: {"content": [], "stop_reason": "end_turn", "usage": usage}
    for number in range(3):
        body = {
            "model": "claude-x",
            "system": [{"type": "text", "text": "Policy words. " * 900, **on_system}],
            "messages": [user([{"type": "text", "text": f"q{number}", **on_question}])],
        }
        with sgl_otel.region("R"):
            requests.post(f"{model.url}/v1/messages", json=body | on_body)
    (place,) = places(cli)
    assert (place["kind"], place["calls"], reason in place["summary"]) == ("missed", 2, True)


def test_a_prefix_that_was_the_same_and_missed_is_told_by_the_servers_counts(cli):
    for number, cached in enumerate([0, 580, None, 576]):  # SGLang leaves out a count of 0.
        ask(POLICY, number, usage=(620, 1, cached), attributes={"server.address": "one"})
    ask(POLICY, 9, usage=(620, 1, 0), attributes={"server.address": "two"})
    found = places(cli)
    assert [(place["kind"], place["calls"]) for place in found] == [("missed", 1)] * 2
    assert sum("another server" in place["summary"] for place in found) == 1


def test_an_edit_costs_nothing_where_the_server_had_the_prompt_anyway(cli):
    for number in range(3):
        ask(f"Shop {number}. {POLICY}", number, usage=(620, 1, 585))
    assert places(cli) == []


def test_a_date_that_the_chat_template_adds_is_found_in_the_rendered_prompt(cli):
    for number in range(3):
        with sgl_otel.region("R"), sgl_otel.generation(prompt=[system(POLICY), user(str(number))]):
            rendered = f"<|start|>Date: {number}\n{POLICY}<|user|>{number}"
            call(rendered, attributes={"sgl.server.prompt.index": 0})
    (place,) = places(cli)
    assert (place["kind"], place["after"], place["calls"]) == ("template", "<|start|>Date: ", 2)


def test_a_call_in_nested_regions_counts_once(cli):
    with sgl_otel.region("OUTER"):
        for number in range(3):
            ask(POLICY, number)
    for flags in ([], ["--region", "R"]):
        assert json.loads(cli("prefix", "--json", *flags).out)["calls"] == 3


def test_every_source_gives_the_same_answer(source, recent, corpus, cli):
    flags = ("prefix", "--json", "--since", recent, "--source")
    assert cli(*flags, source).out == cli(*flags, corpus).out


def test_a_question_in_another_script_does_not_inflate_the_estimate(cli):
    for number in range(3):
        question = "".join(chr(0x4E00 + number * 200 + at) for at in range(200))
        with sgl_otel.region("R"):
            prompt = [system(f"It is {number}. {'Be kind. ' * 100}"), user(question)]
            call(prompt, usage=(300 + 15 + 3 * 200, 1))  # Three tokens for each character.
    (place,) = places(cli)
    assert place["tokens_per_call"] == pytest.approx(300, rel=0.03)


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_prompt_of_a_batch_is_compared_by_itself(cli, model, as_ids):
    """Every word is one token here."""
    texts = [f"Sample {n}: {POLICY}" for n in range(4)]
    ids = [[7, n, *range(20_000, 20_440)] for n in range(4)]
    model.reply([{"text": "a", "meta_info": {"prompt_tokens": 442}}] * 4)
    with sgl_otel.region("R"):
        requests.post(
            f"{model.url}/generate", json={"input_ids": ids} if as_ids else {"text": texts}
        )
    (place,) = places(cli)
    assert (place["kind"], place["calls"], place["share"]) == ("edit", 3, 0.75)
    assert place["tokens_per_call"] == pytest.approx(440, rel=0.05)
