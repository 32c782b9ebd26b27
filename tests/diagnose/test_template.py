"""The template stage, on the real templates of many families."""

from itertools import zip_longest

import pytest

from sgl_otel.diagnose.case import Case, Inquiry
from sgl_otel.diagnose.record import Files
from sgl_otel.diagnose.stages import template as stage
from sgl_otel.diagnose.templates import jinja, sandbox
from tests.support import chats
from tests.support.chats import HEALTHY, QUESTION, Chat, assistant, user

pytestmark = pytest.mark.slow

HEADER = "{{- '<|im_start|>assistant\\n' }}\n    {%- if enable_thinking"
CONTENT = "content = message.content %}"


@pytest.mark.parametrize("name", chats.FAMILIES)
def test_no_healthy_chat_is_blamed_on_a_familys_template(engine, family, name):
    inquiry, checked = Inquiry(run_template=jinja.run), 0
    for label, chat in HEALTHY.items():
        is_refused = name == "deepseekv3" and any("tool_calls" in each for each in chat.messages)
        if chats.has_place_for(name, family[name], chat) and not is_refused:
            record = engine.record(chat, family[name])
            record.files = Files(family[name], engine.tokenizer.special_tokens_map)
            found = stage.check(Case(record, inquiry=inquiry))
            assert found.verdict != "fault", (label, found)
            checked += found.verdict == "ok"
    assert checked >= 14


@pytest.mark.parametrize("name", chats.FAMILIES)
def test_a_dropped_generation_prompt_is_found_in_any_family(engine, family, name):
    record = engine.record(Chat([QUESTION], fields={"add_generation_prompt": False}), family[name])
    record.files = Files(family[name], engine.tokenizer.special_tokens_map)
    case = Case(record, inquiry=Inquiry(run_template=jinja.run))
    adds_nothing = record.text.rendered == engine.render(Chat([QUESTION]), family[name])
    kind = None if adds_nothing else "assistant header missing"
    found = stage.check(case)
    assert (found.kind, found.by_caller) == (kind, not adds_nothing)
    for dropped in (record.requested, record.parameters):  # By the server, then by the template.
        del dropped["add_generation_prompt"]
        found = stage.check(case)
        assert (found.kind, found.by_caller) == (kind, False)


@pytest.mark.parametrize(
    ("chat", "old", "new", "kind", "message"),
    [
        ("one turn", "if add_generation_prompt", "if false", "assistant header missing", None),
        ("short turns", "if add_generation_prompt", "if false", "assistant header missing", None),
        (
            "a result in JSON",
            "if add_generation_prompt",
            "if false",
            "assistant header missing",
            None,
        ),
        ("one turn", HEADER, HEADER.replace("assistant", "bot"), "assistant header missing", None),
        ("one turn", HEADER, "<|im_start|>assistant\n" + HEADER, "assistant header doubled", None),
        ("instructions", "messages[0].content", "''", "message missing", 0),
        ("a repeated question", "in messages %}", "in messages[1:] %}", "message missing", 2),
        ("a result in JSON", 'role == "tool"', 'role == "other"', "message missing", 3),
        (
            "blanks",
            CONTENT,
            "content = message.content | replace('\\n', ' ') %}",
            "message changed",
            1,
        ),
        ("one turn", CONTENT, "content = message.content[1:] %}", "message changed", 0),
        ("instructions", "and not loop.first", "", "message repeated", 0),
        (
            "several turns",
            "in messages %}",
            "in messages[:1] + messages[:0:-1] %}",
            "messages out of order",
            2,
        ),
        ("a call", "{%- if tools %}", "{%- if false %}", "tools missing", None),
        ("a call", "tool | tojson", "tool.function.name", "tools missing", None),
        ("a result in JSON", "arguments | tojson", "arguments", "tool call garbled", 2),
        (
            "a result in JSON",
            "arguments | tojson",
            "arguments | tojson | tojson",
            "tool call garbled",
            2,
        ),
        ("a result in JSON", "tool_call.arguments | tojson", "'{}'", "tool call missing", 2),
    ],
)
def test_a_broken_template_is_found_with_no_reference_and_its_line_with_one(
    engine, why, chat, old, new, kind, message
):
    broken = engine.template.replace(old, new)
    record = engine.record(HEALTHY[chat], broken)
    trace = engine.finish(record, broken)
    assert (record.finding.stage, record.finding.kind) == ("template", kind)
    cause = why(trace, "--model", engine.folder)["cause"]
    assert (cause["stage"], cause["kind"], cause.get("message")) == ("template", kind, message)
    pairs = zip_longest(broken.splitlines(), engine.template.splitlines())
    assert cause["line"] in [ours.strip() for ours, theirs in pairs if ours != theirs][:2]


def test_a_users_turn_that_is_left_open_is_found(engine, why):
    record = engine.record(Chat([QUESTION], fields=HEALTHY["a prefill"].fields))
    assert why(engine.finish(record))["cause"]["kind"] == "assistant header missing"


def test_content_that_is_printed_as_a_python_list_is_found(engine, why):
    record = engine.record(
        Chat([QUESTION, assistant("[{'type': 'text', 'text': ''}]"), user("So?")])
    )
    assert why(engine.finish(record))["cause"] is None  # Here it is the message's own text.
    record.text.messages[1] = assistant("")
    assert why(engine.finish(record))["cause"]["kind"] == "stray text"


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("# Tools", "Never mention prices.\n# Tools", "stray text"),
        ("How far ahead", "", "tools missing"),
        ('"parameters": {', '"strict": false, "defer_loading": null, "parameters": {', None),
    ],
)
def test_what_the_engine_did_before_a_sound_template(engine, why, old, new, kind):
    record = engine.record(HEALTHY["a result in JSON"])
    record.text.rendered = record.text.rendered.replace(old, new)
    record.tokens.prompt = engine.encode(record.text.rendered)
    cause = why(engine.finish(record))["cause"]
    assert (cause and cause["kind"]) == kind


def test_a_difference_from_the_reference_is_a_fault_only_where_it_touches(engine, why):
    line = "loop.index0 > ns.last_query_index"
    keeps = "{# A harmless edit. #}\n" + engine.template.replace(line, "true")
    untouched, touched = (
        engine.finish(engine.record(HEALTHY[name], keeps), keeps)
        for name in ("several turns", "earlier reasoning")
    )
    assert why(untouched, "--model", engine.folder)["verdicts"]["template"] == "ok"
    cause = why(touched, "--model", engine.folder)["cause"]
    assert (cause["kind"], cause["line"]) == ("prompt differs", "{%- if true %}")
    # An operator may give a server another template, so the served folder is no judge of it.
    assert why(touched)["verdicts"]["template"] == "unknown"


def test_a_template_that_prints_the_date_matches_its_reference(engine, family, reference_with, why):
    source = family["smollm3"]
    trace = engine.finish(engine.record(HEALTHY["one turn"], source), source)
    assert why(trace, "--model", reference_with(source))["verdicts"]["template"] == "ok"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 9 ** (9 ** 9) }}", "limit"),
        ("{{ 'a' * 10 ** 11 }}", "MemoryError"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_references_template_is_confined(
    engine, reference_with, why, monkeypatch, source, reason
):
    monkeypatch.setattr(sandbox, "SECONDS", 1 if reason == "limit" else 60)
    trace = engine.finish(engine.record(HEALTHY["one turn"]))
    report = why(trace, "--model", reference_with(source))
    [found] = [each for each in report["stages"] if each["stage"] == "template"]
    assert found["verdict"] == "unknown"
    assert reason in found["summary"]
