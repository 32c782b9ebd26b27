"""`sgl-otel why --quote`: the line of the prompt that led to some words."""

import json
import random

import pytest
import requests

import sgl_otel
from sgl_otel import wire
from sgl_otel.cli import main
from sgl_otel.diagnose.chats import for_scoring
from sgl_otel.diagnose.prompt.lines import Prompt
from tests.support import scripted
from tests.support.grammars import MODEL

pytestmark = pytest.mark.usefixtures("tracing")

USUAL, STALE = "Refunds are possible within 30 days.", "Refunds are possible within 14 days."
QUESTION = "How long do I have to return it?"
FILLER = [f"Aisle {number} has product line {number * 7}." for number in range(120)]


@pytest.fixture
def model():
    with scripted.Server() as server:
        yield server


@pytest.fixture
def why(tracing, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["why", "--source", str(tracing), "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, json.loads(printed.out or "null"), printed.err

    return run


def conversation(*chunks, system="Be brief."):
    result = [{"id": f"doc-{at}", "text": text} for at, text in enumerate(chunks)]
    search = {"name": "search", "arguments": '{"q": "refund"}'}
    return [
        {"role": "system", "content": system},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": search}]},
        {"role": "tool", "tool_call_id": "c", "content": json.dumps(result)},
    ]


def record(messages, answer, **fields):
    with scripted.Server() as first, sgl_otel.region("SUPPORT") as region:
        first.reply(scripted.chat("Let me look."), scripted.chat(answer))
        for sent in (messages[:2], messages):
            body = {"model": "m", "messages": sent, **fields}
            requests.post(first.url + "/v1/chat/completions", json=body)
    return region.trace_id


def says_two_weeks(when):
    def answer(request):
        text = json.dumps(request.body["messages"])
        return scripted.chat("You have two weeks." if when(text) else "You have a month.")

    return answer


def prompt_stage(report):
    return next(each for each in report["stages"] if each["stage"] == "prompt")


def test_with_no_model_a_rare_variant_of_a_common_line_is_the_suspect(why):
    chance = random.Random(0)
    for _ in range(12):
        record(conversation(USUAL, *chance.sample(FILLER, 8)), "You have a month.")
    bad = record(conversation(*chance.sample(FILLER, 8), STALE), "You have **two  weeks**.")
    status, report, _ = why(bad, "--quote", "Two weeks")
    cause = report["cause"]
    assert (status, cause["stage"], cause["line"], cause["message"]) == (1, "prompt", STALE, 3)
    details = "\n".join(cause["details"])
    assert all(each in details for each in ('search({"q": "refund"})', USUAL, "not a proof"))


def test_with_no_model_and_no_sibling_only_the_words_can_point_to_a_line(why):
    trace = record(conversation(*FILLER[:9], "Returns take 2 week at most."), "Two weeks, in Oslo.")
    assert why(trace, "--quote", "two weeks")[1]["cause"]["line"] == "Returns take 2 week at most."
    status, report, _ = why(trace, "--quote", "Oslo")
    assert (status, prompt_stage(report)["verdict"]) == (0, "unknown")


def test_a_quote_that_is_in_no_answer_shows_the_nearest_text(why):
    status, _, errors = why(record(conversation(STALE), "You have two weeks."), "--quote", "2 weks")
    assert (status, "nearest text is 'You have two weeks.'" in errors) == (2, True)


def test_asking_finds_the_line_and_every_request_is_valid(why, model):
    trace = record(conversation(*FILLER[:70], STALE, *FILLER[70:]), "Two weeks.", temperature=0)
    model.otherwise = says_two_weeks(lambda text: STALE in text)
    status, report, progress = why(trace, "--quote", "two weeks", "--url", model.url)
    assert (status, report["cause"]["line"], report["cause"]["kind"]) == (1, STALE, "a line")
    assert "at most 40 calls" in progress.splitlines()[0]
    assert len(model.requests) <= 25
    for request in model.requests:
        _, question, call, result = request.body["messages"]
        assert (question["content"], call) == (QUESTION, conversation()[2])
        assert len(json.loads(result["content"])) == 121
    assert STALE not in json.dumps(model.requests[-1].body)


def test_asking_allows_for_answers_that_vary(why, model):
    trace = record(conversation(*FILLER[:33], STALE, *FILLER[33:]), "Two weeks.")
    found = []
    for seed in range(10):
        chance = random.Random(seed)
        model.otherwise = says_two_weeks(lambda text, c=chance: STALE in text and c.random() < 0.8)
        cause = why(trace, "--quote", "two weeks", "--url", model.url)[1]["cause"]
        found.append(cause and cause["line"])
    assert found.count(STALE) >= 8, found


def test_two_lines_that_each_suffice_are_both_named(why, model):
    other = "A fortnight is the limit for sending things back."
    trace = record(conversation(STALE, *FILLER[:50], other), "Two weeks.", temperature=0)
    model.otherwise = says_two_weeks(lambda text: STALE in text or other in text)
    cause = why(trace, "--quote", "two weeks", "--url", model.url)[1]["cause"]
    assert cause["line"] == STALE
    assert any(other in each and "also suffices" in each for each in cause["details"])


def test_a_line_that_needs_an_instruction_is_named_with_it(why, model):
    rule = "Always round up."
    trace = record(conversation(*FILLER[:20], STALE, system=rule), "Two weeks.", temperature=0)
    model.otherwise = says_two_weeks(lambda text: STALE in text and rule in text)
    cause = why(trace, "--quote", "two weeks", "--url", model.url)[1]["cause"]
    assert all(each in json.dumps(cause) for each in (STALE, rule))


def test_words_that_need_no_line_came_from_the_model(why, model):
    trace = record(conversation(*FILLER, "Two weeks ago it rained."), "Two weeks.")
    model.otherwise = says_two_weeks(lambda text: True)
    status, report, _ = why(trace, "--quote", "two weeks", "--url", model.url)
    assert (status, report["cause"]) == (0, None)
    assert "from the model itself" in prompt_stage(report)["summary"]


def test_the_budget_holds_and_running_out_is_no_all_clear(why, model):
    trace = record(conversation(*FILLER, STALE), "Two weeks.")
    model.otherwise = says_two_weeks(lambda text: STALE in text)
    report = why(trace, "--quote", "two weeks", "--url", model.url, "--budget", 5)[1]
    assert (len(model.requests), prompt_stage(report)["verdict"]) == (5, "unknown")
    assert "--budget" in prompt_stage(report)["summary"]


def test_it_sends_under_the_rules_of_replay(why, model, tracing):
    sgl_otel.configure(directory=tracing, redact=lambda text: text.replace("brief", "#"))
    arguments = (record(conversation(STALE), "Two weeks."), "--quote", "weeks", "--url", model.url)
    status, _, errors = why(*arguments)
    assert (status, "--force" in errors, model.requests) == (2, True, [])
    model.otherwise = says_two_weeks(lambda text: STALE in text)
    assert why(*arguments, "--force")[1]["cause"]["line"] == STALE


ANTHROPIC_TURNS = [
    {"role": "user", "content": "Ask?"},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "signed words", "signature": "s"},
            {"type": "tool_use", "id": "t", "name": "find", "input": {"text": "kept"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "t", "content": '{"days": 14, "a": "b\\nc"}'}
        ],
    },
]
GEMINI_TURNS = [
    {"role": "user", "parts": [{"text": "Ask?"}]},
    {"role": "model", "parts": [{"functionCall": {"name": "find", "args": {"text": "kept"}}}]},
    {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"days": 14}}}]},
]


@pytest.mark.parametrize(
    ("path", "body", "lines", "kept"),
    [
        (
            "/v1/messages",
            {"model": "m", "max_tokens": 9, "system": "One.\nTwo.", "messages": ANTHROPIC_TURNS},
            ["One.", "Two.", "days: 14", "a: b", "a: c"],
            ["signed words", "kept", "Ask?", '"tool_use_id": "t"', '"system": "-"'],
        ),
        (
            "/v1beta/models/m:generateContent",
            {"contents": GEMINI_TURNS},
            ["days: 14"],
            ["kept", "Ask?", '"days": null'],
        ),
        ("/v1/completions", {"prompt": 'Use: ["a 14", "b"]\nAsk?'}, ["a 14", "b"], ["Use: ["]),
        (
            "/v1/completions",
            {"prompt": "<|im_start|>user\nOne.\nTwo.\nAsk?<|im_end|>\n<|im_start|>assistant\n"},
            ["One.", "Two."],
            [r"<|im_start|>user\nAsk?<|im_end|>\n<|im_start|>assistant\n"],
        ),
    ],
)
def test_every_protocols_lines_come_out_and_its_structure_stays(path, body, lines, kept):
    prompt = Prompt(wire.request_at(path, body))
    assert [line.text for line in prompt.lines] == lines
    assert prompt.with_only(prompt.lines).body == body
    emptied = json.dumps(prompt.with_only([]).body)
    assert all(each in emptied for each in kept), emptied
    assert "14" not in emptied


def test_a_turn_that_responses_sends_in_items_is_scored_as_one():
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "14"},
    ]
    tools = [{"type": "function", "name": "find"}]
    chat = for_scoring(wire.request_at("/v1/responses", {"input": items, "tools": tools}))
    assert [each["role"] for each in chat["messages"]] == ["system", "assistant", "tool"]
    assert chat["tools"] == [{"type": "function", "function": {"name": "find"}}]


@pytest.mark.slow
def test_a_real_models_logprobs_find_the_line(why):
    facts = ["The shop opens at nine.", "Our van is purple.", "The manager is called Ingrid."]
    facts += ["Parking is free.", "We sell bread."]
    messages = [
        {"role": "system", "content": "\n".join(facts)},
        {"role": "user", "content": "What is the manager called?"},
    ]
    with sgl_otel.region("R"), sgl_otel.generation(prompt=messages) as call:
        call.completion("The manager is called Ingrid.", "stop")
    cause = why("last", "--quote", "Ingrid", "--model", MODEL)[1]["cause"]
    assert (cause["line"], cause["kind"]) == (facts[2], "a line")
    assert "asked once without it, the answer did not have the words" in cause["details"]


def test_a_rare_row_of_a_catalogue_is_no_suspect(why):
    chance = random.Random(0)
    for _ in range(12):
        record(conversation(*chance.sample(FILLER[:12], 8)), "You have a month.")
    bad = record(conversation(*FILLER[6:18]), "You have two weeks.")
    assert prompt_stage(why(bad, "--quote", "two weeks")[1])["verdict"] == "unknown"
