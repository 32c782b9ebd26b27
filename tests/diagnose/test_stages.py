"""Each other stage names its faults, and lets pass what only looks like one."""

import json
import math

import pytest
import torch

from sgl_otel.diagnose.case import Case
from sgl_otel.diagnose.checkpoint import named
from sgl_otel.diagnose.record import ParsedReply, ToolCall
from sgl_otel.diagnose.stages import grammar, parameters
from sgl_otel.integrations.token_scores import score
from tests.support import chats
from tests.support.chats import ASKED, HEALTHY, QUESTION, TOOLS, Chat, call, user

pytestmark = pytest.mark.slow

THOUGHT = "<think>\nOn the Seine.\n</think>\n\n"


@pytest.fixture
def cause(engine, why):
    """The stage and the kind, on which the command and the server's own check must agree."""

    def find(record, on=engine):
        found = why(on.finish(record), "--model", engine.folder)["cause"]
        pair = found and (found["stage"], found["kind"])
        assert pair == (record.finding and (record.finding.stage, record.finding.kind))
        return pair

    return find


def cut(record, count):
    choice = record.choices[0]
    choice.finish_reason, choice.stopped_by, choice.stop_id = "length", None, None
    choice.tokens.ids.pop()
    choice.output_tokens = record.parameters["max_tokens"] = len(choice.tokens.ids)
    record.requested["max_tokens"] = choice.output_tokens if count == "reached" else count
    return record


def with_logits(record, rows, masked=None):
    """Each row gives some tokens' logits. All others have -30."""
    logits = torch.full((len(rows), 49_408), -30.0)
    for at, row in enumerate(rows):
        logits[at, list(row)] = torch.tensor(list(row.values()))
    tokens = record.choices[0].tokens
    entries = score(logits, torch.ones(len(rows)), torch.tensor(tokens.ids[: len(rows)]))
    entries[:, -1] = torch.tensor([at == masked for at in range(len(rows))])
    tokens.logprobs = entries.numpy().tobytes()
    return record


def test_healthy_requests_pass_every_stage(engine, command):
    for chat in HEALTHY.values():
        engine.finish(engine.record(chat))
    status, out, _ = command("--model", engine.folder, "--json")
    report = json.loads(out)
    assert (status, report["calls"], report["causes"]) == (0, len(HEALTHY), [])
    assert report["unknown"].keys() == {"model", "sampler"}


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"ignored": ["presense_penalty"]}, "field ignored"),
        ({"ignored": ["user", "metadata", "prompt_cache_key"]}, None),
        ({"requested": {"presence_penalty": 1}}, "parameter overridden"),
        ({"requested": {"n": 2}}, "parameter overridden"),
        ({"requested": {"max_tokens": 2}}, "parameter overridden"),
        ({"requested": {"max_tokens": 32}}, None),
        ({"requested": {"stop_token_ids": [9]}}, "parameter overridden"),
        ({"requested": {"stop_token_ids": [2]}}, None),
        (
            {"requested": {"top_k": 40}, "parameters": {"temperature": 1, "top_k": 1}},
            "parameter overridden",
        ),
        (
            {
                "requested": {"skip_special_tokens": False},
                "parameters": {"temperature": 0, "skip_special_tokens": True},
            },
            "parameter overridden",
        ),
        ({"requested": {"temperature": 0, "top_p": 0.5, "top_k": 5, "seed": 1}}, None),
        ({"template_arguments": ["reasoning_effort"]}, "template argument ignored"),
        ({"template_arguments": ["thinking", "enable_thinking", "chat_template"]}, None),
    ],
)
def test_what_the_caller_sent(engine, cause, changes, kind):
    record = engine.record(HEALTHY["one turn"])
    for name, value in changes.items():
        setattr(record, name, value)
    assert cause(record) == (kind and ("parameters", kind))


@pytest.mark.parametrize(
    ("name", "value", "alone", "beside_reference"),
    [
        ("temperature", 0.6, "ok", "fault"),
        ("temperature", 2.0, "fault", "fault"),
        ("top_k", 1, "fault", "fault"),
        ("repetition_penalty", 1.3, "fault", "fault"),
        ("repetition_penalty", 1.0, "ok", "ok"),
    ],
)
def test_a_default_from_the_models_files(engine, name, value, alone, beside_reference):
    record = engine.record(HEALTHY["one turn"])
    engine.finish_only(record)
    record.requested, record.sources = {}, {name: "model"}
    record.parameters = {"temperature": 1.0, name: value}
    reference = named(str(engine.folder))
    assert parameters.check(Case(record)).verdict == alone
    assert parameters.check(Case(record, reference=reference)).verdict == beside_reference
    reference.generation_config[name] = value  # Then it is what the model's authors chose.
    assert parameters.check(Case(record, reference=reference)).verdict == "ok"


def test_a_default_penalty_is_a_fault_only_if_it_changed_a_token(engine):
    record = engine.record(HEALTHY["one turn"])
    engine.finish_only(record)
    record.parameters["repetition_penalty"], record.sources = 1.3, {"repetition_penalty": "server"}
    first, second = record.choices[0].tokens.ids[:2]
    assert (
        parameters.check(Case(with_logits(record, [{first: 1.0}, {second: 1.0}]))).verdict == "ok"
    )
    found = parameters.check(Case(with_logits(record, [{first: 1.0}, {second: 1.0, 7: 1.1}])))
    assert (found.kind, found.token) == ("surprising default", 1)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("reached", ("stop", "token limit")),
        (500, ("truncation", "max_tokens lowered")),
        (None, ("parameters", "default limit")),
    ],
)
def test_a_limit_is_blamed_on_whoever_set_it(engine, cause, asked, found):
    assert cause(cut(engine.record(HEALTHY["one turn"]), asked)) == found


def test_an_embedding_is_checked_only_for_truncation(engine, why):
    record = cut(engine.record(HEALTHY["one turn"]), None)
    record.parameters, record.chat, record.text.rendered = {}, False, record.text.rendered.upper()
    assert why(engine.finish(record))["verdicts"] == {"parameters": "ok", "truncation": "ok"}
    assert record.finding is None


def test_a_lowered_limit_that_was_not_reached_is_a_note(engine, why):
    record = engine.record(HEALTHY["one turn"])
    record.requested["max_tokens"] = 500
    report = why(engine.finish(record))
    assert report["cause"] is None
    assert "lowered from 500 to 64" in report["notes"][0]


def test_a_fault_of_the_servers_outranks_the_callers_own_limit(engine, cause):
    record = cut(engine.record(HEALTHY["one turn"]), "reached")
    record.choices[0].text.raw = "Itis Paris."
    assert cause(record) == ("detokenizer", "text differs from the ids")


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("kept", [slice(12, None), slice(None, -12)], ids=["start", "end"])
def test_a_cut_prompt_is_not_blamed_on_the_template_or_the_tokenizer(engine, cause, kept, declared):
    record = engine.record(HEALTHY["several turns"])
    record.received_tokens = record.prompt_tokens if declared else None
    record.tokens.prompt = record.tokens.prompt[kept]
    record.prompt_tokens -= 12
    assert cause(record) == ("truncation", "prompt cut")


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda ids, encode: [ids[0], *ids], "BOS doubled"),
        (lambda ids, encode: [*ids, 2], "end token appended"),
        (lambda ids, encode: [*ids[:5], *ids[4:]], "ids differ from the text"),
        (
            lambda ids, encode: [*encode("<|im"), *encode("_start|>"), *ids[1:]],
            "control token split",
        ),
    ],
)
def test_ids_that_are_not_the_prompts(engine, cause, change, kind):
    record = engine.record(HEALTHY["one turn"])
    record.tokens.prompt = change(record.tokens.prompt, engine.encode)
    assert cause(record) == ("tokenizer", kind)


def test_another_pre_tokenizer_is_named_where_it_splits_differently(engine, edited, why):
    apart = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    split = {"type": "Split", "pattern": {"String": "'"}, "behavior": "Isolated", "invert": False}
    served = edited(
        "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [split, apart]}
    )
    same, other = (served.finish(served.record(Chat([user(said)]))) for said in ("Hi", "It's me"))
    assert why(same, "--model", engine.folder)["cause"] is None
    found = why(other, "--model", engine.folder)["cause"]
    assert found["kind"] == "ids differ from the reference"
    assert "served tokenizer, pre_tokenizer" in " ".join(found["details"])


def test_the_tokenizer_that_transformers_builds_from_a_checkpoint_is_no_fault(smollm2, why):
    """It leaves out the splitting of digits that SmolLM2's tokenizer.json has."""
    served = smollm2
    record = served.record(Chat([user("Steps:\n\n1.  2")]))
    assert (
        named(str(served.folder)).tokenizer.encode(record.text.rendered).ids != record.tokens.prompt
    )
    assert why(served.finish(record), "--model", served.folder)["verdicts"]["tokenizer"] == "ok"
    record.tokens.prompt[5] += 1
    assert "pre_tokenizer" not in str(why(served.finish(record))["cause"]["details"])


def test_a_word_that_ends_the_answer_is_named_with_its_config(engine, edited, why):
    [word] = engine.encode(" Madrid")
    served = edited("generation_config.json", eos_token_id=[2, word])
    record = served.record(Chat([QUESTION], "It is not"))
    choice = record.choices[0]
    record.end_ids, choice.stop_id, choice.tokens.ids[-1] = [2, word], word, word
    found = why(served.finish(record), "--model", engine.folder)["cause"]
    assert (found["stage"], found["token"]) == ("stop", 3)
    assert found["summary"].startswith("Output token 3, ' Madrid' (28030), ended the answer")
    assert found["details"] == [
        "the served generation_config.json has eos_token_id [2, 28030]; the reference has 2"
    ]


def test_running_past_the_end_of_the_turn_is_found_from_the_template(engine, edited, cause):
    served = edited("tokenizer_config.json", eos_token="<|endoftext|>")
    record = served.record(Chat([QUESTION], "Paris.<|im_end|>\nAnd more."))
    assert cause(record, served) == ("stop", "ran past the end")
    record.finding, record.parameters["ignore_eos"] = None, True
    served.finish(cut(record, "reached"))
    assert record.finding is None


def test_an_end_token_that_was_passed_over_once_is_found(engine, cause):
    record = engine.record(Chat([QUESTION], "Paris.<|im_end|>\nAnd more."))
    assert cause(record) == ("stop", "ran past the end")


@pytest.mark.parametrize(
    ("sent", "kind"),
    [
        ({"max_tokens": 2}, "ran past the limit"),
        ({"min_tokens": 20}, "cut early"),
        ({"ignore_eos": True}, "cut early"),
        ({"min_tokens": 4}, None),
    ],
)
def test_a_bound_that_the_engine_took_but_did_not_keep(engine, cause, sent, kind):
    record = engine.record(HEALTHY["one turn"])
    record.parameters |= sent
    record.requested |= sent
    assert cause(record) == (kind and ("stop", kind))


@pytest.mark.parametrize(
    ("chat", "told", "found"),
    [
        ("one turn", "length", ("stop", "wrong finish reason")),
        ("a call", "stop", ("parser", "wrong finish reason")),
        ("a call", "tool_calls", None),
    ],
)
def test_the_finish_reason_that_the_client_got(engine, cause, chat, told, found):
    record = engine.record(HEALTHY[chat])
    record.choices[0].delivered_reason = told
    assert cause(record) == found


@pytest.mark.parametrize("sent", [{"tool_choice": "none"}, {"parallel_tool_calls": False}])
def test_calls_that_the_caller_ruled_out(engine, cause, sent):
    record = engine.record(HEALTHY["two calls"])
    record.parameters |= sent
    assert cause(record) == ("parser", "tool call not allowed")


def test_an_argument_that_the_server_kept_from_the_template(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    record.template_arguments = ["enable_thinking"]
    record.text.template_arguments = {"add_generation_prompt": True}
    assert cause(record) == ("parameters", "template argument ignored")


def test_a_pattern_that_the_engine_never_got(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    record.requested["grammar"] = True
    assert cause(record) == ("grammar", "grammar dropped")


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("is_skipped", [True, False])
def test_a_control_token_in_the_text_follows_skip_special_tokens(engine, why, skips, is_skipped):
    record = engine.record(Chat([QUESTION], "It is<|im_start|> Paris."))
    record.parameters["skip_special_tokens"] = skips
    if is_skipped:
        record.choices[0].text.raw = record.choices[0].text.reply.content = "It is Paris."
    verdict = why(engine.finish(record))["verdicts"]["detokenizer"]
    assert verdict == ("ok" if skips == is_skipped else "fault")


def test_a_stop_string_that_did_not_stop_it(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    record.text.stop = record.text.requested_stop = ["is Pa"]
    assert cause(record) == ("stop", "stop string missed")


@pytest.mark.parametrize("before", ["", THOUGHT])
def test_the_text_that_a_stop_string_cut_off_is_not_lost(engine, cause, before):
    record = engine.record(Chat([QUESTION], before + "It is Paris"))
    choice = record.choices[0]
    choice.tokens.ids.pop()
    choice.stopped_by, choice.stop_id, choice.text.stop_string = "string", None, "Paris"
    choice.text.raw, choice.text.reply.content = before + "It is ", "It is "
    record.text.stop = record.text.requested_stop = ["Paris"]
    assert cause(record) == ("stop", "caller's stop string")
    record.finding, choice.text.stop_string = None, "PARIS"
    record.text.stop = record.text.requested_stop = ["PARIS"]
    assert cause(record) == ("stop", "cut early")


def test_a_limit_that_is_reported_as_an_end(engine, cause):
    record = cut(engine.record(HEALTHY["one turn"]), "reached")
    [choice] = record.choices
    choice.finish_reason, choice.stopped_by, choice.stop_id = "stop", "token", choice.tokens.ids[-1]
    assert cause(record) == ("stop", "wrong finish reason")


def test_a_control_token_that_a_user_typed_is_a_note(engine, why):
    report = why(engine.finish(engine.record(HEALTHY["a special token's text"])))
    assert report["cause"] is None
    assert "Message 0 has the text of '<|im_start|>' (1) and '<|im_end|>' (2)" in report["notes"][0]


def test_a_decoder_that_loses_a_space_is_found_with_no_reference(engine, edited, cause):
    level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    glue = {"type": "Replace", "pattern": {"String": ". "}, "content": "."}
    served = edited("tokenizer.json", decoder={"type": "Sequence", "decoders": [level, glue]})
    record = served.record(Chat([user("Think. Then say.")], "Yes. Paris."))
    text = record.choices[0].text
    text.raw = text.reply.content = served.tokenizer.decode(record.choices[0].tokens.ids[:-1])
    assert cause(record, served) == ("detokenizer", "text differs from the ids")


def test_a_schema_that_is_broken_or_reordered(engine, cause):
    asks = HEALTHY["a schema"]
    broken = engine.record(Chat(asks.messages, '{"name": "Zoë", "age": "old"}', asks.fields))
    assert cause(broken) == ("grammar", "schema broken")
    reordered = engine.record(asks)
    reordered.text.grammar = json.dumps(chats.PERSON, sort_keys=True)
    assert cause(reordered) == ("grammar", "fields reordered")
    narrowed = engine.record(asks)
    narrowed.text.grammar = narrowed.text.grammar.replace('"integer"', '"integer", "maximum": 99')
    assert cause(narrowed) == ("grammar", "schema changed")
    short = cut(engine.record(Chat(asks.messages, '{"name": "Zo', asks.fields)), "reached")
    assert cause(short) == ("stop", "token limit")
    blank = cut(
        engine.record(Chat(asks.messages, '{"name":' + "\n\t " * 30, asks.fields)), "reached"
    )
    assert cause(blank) == ("grammar", "endless whitespace")


@pytest.mark.parametrize(("before", "verdict"), [('{"name": "', "fault"), ('{"', "ok")])
def test_a_forced_value_is_a_fault_and_a_forced_key_is_not(engine, before, verdict):
    record = engine.record(HEALTHY["a schema"])
    engine.finish_only(record)
    ids, at = record.choices[0].tokens.ids, len(engine.encode(before))
    rows = [{each: 0.0} for each in ids[:at]] + [
        {engine.encode("Paris")[0]: 0.0, ids[at]: math.log(1e-3)}
    ]
    case = Case(with_logits(record, rows, masked=at), reference=named(str(engine.folder)))
    assert grammar.check(case).verdict == verdict
    record.grammar = record.text.requested_schema = None
    assert grammar.check(case).kind == "masked without a grammar"


@pytest.mark.parametrize(("wanted", "verdict"), [("6", "fault"), (" ", "ok"), (".", "ok")])
def test_a_mask_may_not_forbid_a_value_that_the_schema_allows(engine, wanted, verdict):
    record = engine.record(HEALTHY["a schema"])
    engine.finish_only(record)
    *before, brace, _ = record.choices[0].tokens.ids
    rows = [{each: 0.0} for each in before] + [{engine.encode(wanted)[0]: 0.0, brace: -12.0}]
    case = Case(with_logits(record, rows, masked=len(before)), reference=named(str(engine.folder)))
    assert grammar.check(case).verdict == verdict


ROME, OSLO = (ToolCall("get_weather", f'{{"city": "{city}"}}') for city in ("Rome", "Oslo"))
NO_CITY, SEVEN = ToolCall("get_weather", "{}"), ToolCall("get_weather", '{"city": "7", "days": 2}')
TWO = call("get_weather", city="Rome") + "\n" + call("get_weather", city="Oslo")
XML = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n"
    "</tool_call>"
)
HARMONY = (
    "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.get_weather <|constrain|>json<|message|>{"city": "Rome"}'
)
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
    '<|tool_call_argument_begin|>{"city": "Rome"}<|tool_call_end|><|tool_calls_section_end|>'
)
FORMATS = [
    XML,
    HARMONY,
    KIMI,
    '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Rome"}}]',
    '[TOOL_CALLS]get_weather[ARGS]{"city": "Rome"}',
    '<|python_tag|>{"name": "get_weather", "parameters": {"city": "Rome"}}',
    '{"name": "get_weather", "parameters": {"city": "R\\u006fme"}}',
    '[get_weather(city="Rome")]',
    "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>\n</tool_call>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    '```json\n{"city": "Rome"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">Rome</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    '<|tool_call>call:get_weather{city:<|"|>Rome<|"|>}<tool_call|>',
]


def parsed(engine, raw, reply):
    record = engine.record(Chat([ASKED], "", TOOLS))
    choice = record.choices[0]
    choice.tokens.ids[:0], choice.text.raw, choice.text.reply = engine.encode(raw), raw, reply
    engine.finish_only(record)
    return record.finding and record.finding.kind


@pytest.mark.parametrize("raw", FORMATS)
def test_a_call_in_any_familys_format_must_reach_the_reply(engine, raw):
    reasoning = "Look." * (raw == HARMONY)
    assert parsed(engine, raw, ParsedReply("", reasoning, [ROME])) is None
    assert parsed(engine, raw, ParsedReply("", reasoning)) == "tool call lost"
    assert parsed(engine, raw, ParsedReply(raw)) == "tool call left in the text"
    emptied = ParsedReply("", reasoning, [ToolCall("get_weather", "{}")])
    kind = "tool call changed" if '{"name"' in raw else "part of a call lost"
    assert parsed(engine, raw, emptied) == kind


@pytest.mark.parametrize(
    ("raw", "reply", "kind"),
    [
        (TWO, ParsedReply(tool_calls=[ROME, OSLO]), None),
        (TWO, ParsedReply(tool_calls=[ROME]), "tool call lost"),
        (call("get_weather"), ParsedReply(tool_calls=[NO_CITY, NO_CITY]), "tool call repeated"),
        (TWO, ParsedReply(tool_calls=[ROME, ROME]), "tool call changed"),
        (
            TWO,
            ParsedReply(tool_calls=[ROME, ToolCall("get_weather", '{"city": "Os')]),
            "broken arguments",
        ),
        ("Sure. " + TWO, ParsedReply(tool_calls=[ROME, OSLO]), "text lost"),
        (THOUGHT + "Paris.", ParsedReply("Paris.", "On the Seine."), None),
        (THOUGHT + "Paris.", ParsedReply("Paris."), "text lost"),
        (THOUGHT + "Paris.", ParsedReply("", "On the Seine.Paris."), "answer taken for reasoning"),
        (THOUGHT + "Paris.", ParsedReply(THOUGHT + "Paris."), "reasoning left in the content"),
        ("Paris.", ParsedReply("", "Paris."), "answer taken for reasoning"),
        ("It is Paris.", ParsedReply("It is is Paris."), "text changed"),
        ("It is Paris.", ParsedReply("It isParis."), "text changed"),
        ("Use <b>bold</b>.", ParsedReply("Use bold."), "text lost"),
        (THOUGHT + "a\n  b", ParsedReply("a b", "On the Seine."), "text changed"),
        (THOUGHT + "Paris.", ParsedReply("Paris.", "On theSeine."), "text changed"),
        (THOUGHT + "<answer>Paris.</answer>", ParsedReply("Paris.", "On the Seine."), None),
        ("<reason>Well.</reason>Paris.", ParsedReply("Paris.", "Well."), None),
        (TWO, ParsedReply(tool_calls=[OSLO, ROME]), "tool call changed"),
        (call("get_weather", city="rome"), ParsedReply(tool_calls=[ROME]), "tool call changed"),
        (
            call("get_weather", city="7", days=-2),
            ParsedReply(tool_calls=[SEVEN]),
            "tool call changed",
        ),
        (call("get_weather", city="7", days="2"), ParsedReply(tool_calls=[SEVEN]), None),
        (
            call("get_weather", city="7"),
            ParsedReply(tool_calls=[ToolCall("get_weather", '{"city": 7}')]),
            "tool call changed",
        ),
        ("Write <tool_call> first.", ParsedReply("Write <tool_call> first."), None),
        (f"<think>{XML}</think>No.", ParsedReply("No.", XML), None),
        ('{"name": "Zoë", "arguments": 2}', ParsedReply('{"name": "Zoë", "arguments": 2}'), None),
    ],
)
def test_what_a_parser_made_of_the_raw_text(engine, raw, reply, kind):
    assert parsed(engine, raw, reply) == kind


def test_a_call_of_an_unknown_tool_that_the_model_wrote_is_a_note(engine, why):
    report = why(engine.finish(engine.record(Chat([ASKED], call("get_news"), TOOLS))))
    assert report["cause"] is None
    assert "The model called get_news" in report["notes"][0]


def test_a_byte_level_detokenizer_may_not_drop_a_first_space(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    [choice] = record.choices
    choice.tokens.ids = [*engine.encode(f" {choice.text.raw}"), choice.stop_id]
    assert cause(record) == ("detokenizer", "text differs from the ids")


def test_a_users_words_under_another_key_are_missing(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    misnamed = {"role": "user", "content": "", "text": "And of Zanzibar?"}
    record.text.messages = [*record.text.messages, misnamed]
    assert cause(record) == ("template", "message missing")


def test_an_end_that_the_callers_bias_brought_about_is_named(engine, cause):
    record = engine.record(HEALTHY["one turn"])
    record.tokens.logit_bias = {record.choices[0].stop_id: 100}
    assert cause(record)[0] == "stop"
