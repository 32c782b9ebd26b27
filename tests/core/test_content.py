import json
import math

import numpy
import pytest

import sgl_otel
from sgl_otel import generation, region
from sgl_otel.journal.reader import linked_text
from tests.support.receiver import Receiver
from tests.support.recorded import everything_in

SECRET = "hunter" + "2"


def recorded(directory):
    (found,) = sgl_otel.search("R", source=directory)
    return found


def say(prompt, completion="A", attributes=None):
    with region("R", attributes), generation("g", prompt=prompt) as gen:
        gen.completion(completion)


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("size", [60_000, 60_001, 1 << 20, (1 << 20) + 1])
@pytest.mark.parametrize("unit", ["x", "高", '\0"\\', "\\ud800\ud800"])
def test_long_text_comes_back_whole_and_no_value_passes_the_limit(size, unit, tmp_path):
    text = unit * math.ceil(size / len(unit.encode(errors="backslashreplace")))
    messages = [{"role": "user", "content": text}]
    with Receiver() as receiver:
        sgl_otel.configure(directory=tmp_path, endpoint=receiver.url)
        say(messages, text, {"note": text})
        assert sgl_otel.flush(30).sent == 2
    found = recorded(tmp_path)
    (call,) = found.generations
    assert (call.prompt, call.completion, found.attributes["note"]) == (messages, text, text)
    for key in ("gen_ai.input.messages", "gen_ai.output.messages"):
        assert json.loads(call.attributes[key])[0]["parts"][0]["content"]
    owners = [owner for span in receiver.spans for owner in (span, *span.events)]
    values = [field.value.string_value for owner in owners for field in owner.attributes]
    assert max(len(value.encode()) for value in values) <= 60_000


def test_past_a_mebibyte_a_backend_gets_the_head_the_tail_and_a_link_to_the_journal(tmp_path):
    text = "HEAD" + "x" * (2 << 20) + "TAIL"
    with Receiver() as receiver:
        sgl_otel.configure(directory=tmp_path / "data", endpoint=receiver.url)
        say(text)
        sgl_otel.shutdown()
    sent = {each.key: each.value.string_value for each in receiver.spans[0].events[0].attributes}
    excerpt, link = sent["gen_ai.prompt"], sent["sgl.content.uri"]
    assert (excerpt[:4], excerpt[-4:], len(excerpt) < 10_000) == ("HEAD", "TAIL", True)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert linked_text(moved, link) == text.encode()
    assert linked_text(moved, link[:-64] + "0" * 64) is None


@pytest.mark.slow
def test_text_past_the_limit_is_cut_marked_and_counted(tracing):
    say("x" * ((64 << 20) + 10))
    (call,) = recorded(tracing).generations
    assert (len(call.prompt), bool(call.incomplete)) == (64 << 20, True)
    assert sgl_otel.flush().dropped == 1


def test_a_span_with_many_long_texts_still_fits_a_grpc_request(tmp_path, monkeypatch):
    with Receiver("grpc") as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        sgl_otel.configure(directory=tmp_path, endpoint=receiver.url)
        texts = [str(index) * 900_000 for index in range(8)]
        with region("R"), generation(prompt="Q") as gen:
            for index, text in enumerate(texts):
                gen.completion(text, index=index)
        assert sgl_otel.flush(30).sent == 2
    assert recorded(tmp_path).generations[0].completions == texts


def test_a_long_conversation_keeps_valid_message_json(tracing):
    messages = [{"role": "user", "content": f"turn {number}"} for number in range(5_000)]
    say(messages)
    (call,) = recorded(tracing).generations
    shown = json.loads(call.attributes["gen_ai.input.messages"])
    assert call.prompt == messages
    assert [shown[at]["parts"][0]["content"] for at in (0, -1)] == ["turn 0", "turn 4999"]
    assert call.attributes["sgl.messages.cut"] is True


def test_text_that_a_long_lived_span_has_replaced_is_not_written(tracing):
    with region("R") as span:
        for number in range(400):
            span.set_attribute("progress", f"{number} " + "x" * (20_000, 70_000)[number % 2])
        span.set_attributes({"progress": "done", "summary": "y" * 50_000})
    found = recorded(tracing)
    assert (found.attributes["progress"], found.attributes["summary"]) == ("done", "y" * 50_000)
    assert len(everything_in(tracing / "journal")) < 60_000


def test_short_events_on_a_full_span_are_sent_whole(tmp_path):
    with Receiver() as receiver:
        sgl_otel.configure(directory=tmp_path, endpoint=receiver.url)
        with region("R") as span:
            for number in range(1_000):
                span.add_event("step", {"text": f"{number:<4000}"})
        assert sgl_otel.flush(30).sent == 1
    events = receiver.spans[0].events
    assert [len(event.attributes[0].value.string_value) for event in events] == [4_000] * 1_000


def test_no_value_costs_a_span(tmp_path):
    loop = []
    loop.append(loop)
    attributes = {
        "huge": 2**64,
        "vast": 10**5000,
        "numpy": numpy.int32(7),
        "infinite": -math.inf,
        "mixed": [1, "a"],
        "list": [1, 2],
        "empty": [],
        "dict": {"a": {"b": 2**70}},
        "loop": loop,
        "unprintable": Unprintable(),
        "none": None,
        7: "a key that is no string",
        "\ud800": "\0",
    }
    with Receiver() as receiver:
        sgl_otel.configure(directory=tmp_path, endpoint=receiver.url)
        say([{"role": "user", "content": "Q", "extra": Unprintable()}], attributes=attributes)
        result = sgl_otel.flush(30)
    found = recorded(tmp_path)
    assert (result.sent, result.dropped) == (2, 0)
    assert found.generations[0].prompt[0]["content"] == "Q"
    assert int(found.attributes.pop("vast"), 16) == 10**5000
    assert {key: value for key, value in found.attributes.items() if key[:4] != "sgl."} == {
        "huge": str(2**64),
        "numpy": 7,
        "infinite": -math.inf,
        "mixed": '[1,"a"]',
        "list": [1, 2],
        "empty": [],
        "dict": f'{{"a":{{"b":{2**70}}}}}',
        "loop": ["<nested too deeply>"],
        "unprintable": "<unprintable Unprintable>",
        "7": "a key that is no string",
        "\\ud800": "\0",
    }


def leak_everywhere(attributes=None):
    prompt = [{"role": "user", "content": [{"type": "text", "text": SECRET + "x" * (2 << 20)}]}]
    call = {"function": {"name": "log_in", "arguments": json.dumps({"password": SECRET})}}
    with pytest.raises(ValueError, match=SECRET), region("R", attributes):  # noqa: PT012
        with generation(prompt=prompt) as gen:
            gen.completion(SECRET, message={"role": "assistant", "tool_calls": [call]})
        with generation(prompt=SECRET) as gen:
            gen.chunk(SECRET[:3]), gen.chunk(SECRET[3:])
        sgl_otel.flush()
        raise ValueError(SECRET)


def test_redaction_covers_events_attributes_errors_and_files(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: text.replace(SECRET, "***"))
    leak_everywhere({"plain": SECRET, "nested": {"a": [SECRET]}})
    found = recorded(tmp_path)
    assert SECRET not in everything_in(tmp_path)
    assert [call.completion for call in found.generations] == ["***", "***"]
    assert (found.error, found.attributes["nested"]) == ("ValueError: ***", '{"a":["***"]}')


@pytest.mark.parametrize("redact", [lambda text: int(text), lambda text: None])
def test_a_redact_callback_that_fails_withholds_the_text(redact, tmp_path, caplog):
    sgl_otel.configure(directory=tmp_path, redact=redact)
    leak_everywhere({"plain": SECRET})
    assert SECRET not in everything_in(tmp_path) + caplog.text
    first, second = recorded(tmp_path).generations
    assert (first.prompt[0]["role"], "withheld" in second.prompt) == ("user", True)
    assert caplog.text.count("withheld") == 1


@pytest.mark.parametrize("value", ["NO_CONTENT", "false"])
def test_without_content_capture_no_text_is_written(value, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", value)
    sgl_otel.configure(directory=tmp_path)
    leak_everywhere({"user.tier": "free"})
    found = recorded(tmp_path)
    assert SECRET not in everything_in(tmp_path)
    assert [(call.prompt, call.completion) for call in found.generations] == [(None, None)] * 2
    assert (found.error, found.attributes["user.tier"]) == ("ValueError", "free")
