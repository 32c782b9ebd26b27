"""A record goes into a span and comes back, or says what is missing."""

import dataclasses
import json
from pathlib import Path

import pytest

import sgl_otel
from sgl_otel._core.names import diagnose as names
from sgl_otel.diagnose import storage
from sgl_otel.diagnose.record import (
    ChoiceRecord,
    ChoiceText,
    ChoiceTokens,
    Files,
    ParsedReply,
    Record,
    RequestText,
    RequestTokens,
    Server,
)
from sgl_otel.query.records import Event
from sgl_otel.spans.span import start_span
from tests.support import recorded


def a_record(said="Zoë's card is 4111"):
    return Record(
        server=Server("sglang", model="m"),
        parameters={"temperature": 0.5},
        choices=[
            ChoiceRecord(
                finish_reason="stop",
                text=ChoiceText(raw=said, reply=ParsedReply(content=said)),
                tokens=ChoiceTokens([31337, 2], logprobs=b"\x00\xff"),
            )
        ],
        text=RequestText(messages=[{"role": "user", "content": said}], stop=[said]),
        tokens=RequestTokens([1, 31337], logit_bias={5: -1.0}, special={1: "<s>"}),
        files=Files(template="{{ messages }}", config={"rope_theta": 1e5}),
    )


def written(record, with_content=True):
    with sgl_otel.region("R"), start_span("sglang.request", {}) as span:
        storage.write(span, [record], with_content=with_content)
    [span] = recorded.region().spans
    return span


@pytest.mark.parametrize("said", ["hi", "é" * 70_000, "half \ud83d"], ids=["short", "long", "odd"])
def test_a_record_comes_back_whole(tracing, said):
    assert storage.read(written(a_record(said))) == storage.Stored([a_record(said)], False, [])


def test_without_content_no_text_and_no_id_is_written(tracing):
    [record] = storage.read(written(a_record(), with_content=False)).records
    assert record.parameters == {"temperature": 0.5}
    assert (record.text, record.tokens, record.files, record.choices[0].text) == (None,) * 4
    assert "card is" not in recorded.everything_in(tracing)


def test_redaction_strikes_text_and_withholds_ids(tmp_path):
    sgl_otel.configure(directory=tmp_path, redact=lambda text: text.replace("4111", '"#'))
    stored = storage.read(written(a_record()))
    [record] = stored.records
    assert stored.redacted
    assert record.text.stop == [record.choices[0].text.reply.content] == ["Zoë's card is \"#"]
    assert (record.tokens, record.choices[0].tokens, stored.lost) == (None, None, [])
    assert "is 4111" not in recorded.everything_in(tmp_path)


def test_a_content_that_a_backend_shortened_or_dropped_is_lost(tracing):
    span = written(a_record())
    events = []
    for event in span.events:
        if text := event.attributes.get(names.RECORD_TEXT):  # What is left is still JSON.
            shortened = {names.RECORD_TEXT: text.replace("card ", "", 1)}
            events.append(dataclasses.replace(event, attributes=shortened))
        elif names.RECORD_FILES in event.attributes:
            events.append(event)
    stored = storage.read(dataclasses.replace(span, events=events))
    assert stored.lost == ["text", "token ids"]
    assert (stored.records[0].text, stored.records[0].tokens) == (None, None)


def test_a_cut_attribute_is_an_error_that_says_so(tracing):
    span = written(a_record())
    cut = {names.RECORD: span.attributes[names.RECORD][:40]}
    with pytest.raises(storage.RecordError, match="backend cut"):
        storage.read(dataclasses.replace(span, attributes=cut))


def test_a_record_of_the_first_format_opens_whole(tracing):
    """SGLang wrote the sample, which is never written again."""
    contents = json.loads((Path(__file__).parents[1] / "fixtures/record-v1.json").read_text())
    attributes = {names.RECORD: contents.pop(names.RECORD)}
    events = [Event(names.RECORD_EVENT, 0, contents)]
    span = dataclasses.replace(written(a_record()), attributes=attributes, events=events)
    stored = storage.read(span)
    [record] = stored.records
    [choice] = record.choices
    assert (stored.lost, record.server.engine, record.end_ids) == ([], "sglang", [2, 28030])
    assert (choice.text.reply.content, choice.tokens.ids[-1]) == ("The capital of Spain is", 28030)
    assert record.text.messages[0]["content"] in record.text.prompt
    assert (len(record.tokens.prompt), record.files.config["model_type"]) == (37, "llama")
