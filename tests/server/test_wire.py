"""A client's record of `/generate`, made with each HTTP library, against the real server."""

import json

import pytest

import sgl_otel
from tests.support.http_libraries import LIBRARIES, events, post
from tests.support.recorded import generation, has

GREEDY = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}


def texts(plain, library, body):
    _, read = post(library, f"{plain.url}/generate", body, lines=None if body["stream"] else False)
    if body["stream"]:
        latest = {event.get("index", 0): event for event in events(read)}
        return [event["text"] for _, event in sorted(latest.items())]
    reply = json.loads(read)
    return [each["text"] for each in (reply if isinstance(reply, list) else [reply])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_generate_is_the_same_traced_and_untraced(plain, tmp_path, library, stream):
    body = {"text": "One, two,", "sampling_params": GREEDY, "stream": stream}
    untraced = texts(plain, library, body)
    sgl_otel.configure(directory=tmp_path)
    with sgl_otel.region("R"):
        assert texts(plain, library, body) == untraced

    found = generation()
    assert (found.prompt, found.completions, found.request) == ("One, two,", untraced, body)
    counts = {"gen_ai.usage.input_tokens": 4, "gen_ai.usage.output_tokens": 3}
    assert has(found, {**counts, "gen_ai.response.finish_reasons": ["length"]})


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_with_two_samples_of_each_prompt(plain, tracing, stream):
    body = {"text": ["One, two,", "A, B,"], "sampling_params": {**GREEDY, "n": 2}, "stream": stream}
    with sgl_otel.region("R"):
        read = texts(plain, "requests", body)

    found = generation()
    assert (found.status, found.completions, found.request) == ("ok", read, body)
    assert has(found, {"gen_ai.usage.input_tokens": 8, "gen_ai.usage.output_tokens": 12})


@pytest.mark.parametrize("stream", [False, True])
def test_a_refused_request_has_the_servers_reason(plain, tracing, stream):
    body = {"text": "word " * 5000, "sampling_params": GREEDY, "stream": stream}
    with sgl_otel.region("R"):
        post("requests", f"{plain.url}/generate", body)

    assert "context length" in generation().error
