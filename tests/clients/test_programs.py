"""What a generation of an SGLang program shows. Exact values come from a scripted server."""

import base64
import hashlib
import io
import threading
import time

import pytest
import sglang as sgl
from PIL import Image

from tests.support import scripted
from tests.support.recorded import everything_in, generation, has, region, regions, written
from tests.support.scripted import Events, Failure, chat, completion, generated
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.usefixtures("tracing"),
    pytest.mark.filterwarnings("ignore:Error in stream_executor", "ignore:The parameter max_"),
]


@sgl.function
def ask(s, options=None):
    s.begin_debug_region("R")
    s += "Q: why?\nA:" + sgl.gen("answer", **(options or {}))


@sgl.function
def converse(s, question="Why?", options=None):
    s.begin_debug_region("R")
    s += "Outside any role. "
    s += sgl.system("Be brief.")
    s += sgl.user(question)
    s += sgl.assistant(sgl.gen("answer", **(options or {})))


@pytest.mark.parametrize("mode", [{}, {"stream": True}, {"use_thread": False}])
def test_a_generation_shows_its_request_and_reply(server, endpoint, mode):
    options = {"stop": "\n", "max_tokens": 7, "regex": " [a-z]+"}
    ask.run(options, backend=endpoint, temperature=0.25, **mode)

    found = generation()
    assert (found.name, found.prompt, found.completion) == ("gen answer", "Q: why?\nA:", " ok")
    assert found.prompt == server.requests[0].body["text"]
    assert ("gen_ai.response.time_to_first_chunk" in found.attributes) == ("stream" in mode)
    assert has(
        found,
        {
            "gen_ai.operation.name": "text_completion",
            "gen_ai.provider.name": "sglang",
            "gen_ai.request.model": "scripted-model",
            "gen_ai.request.max_tokens": 7,
            "gen_ai.request.temperature": 0.25,
            "gen_ai.request.stop_sequences": ["\n"],
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": 11,
            "gen_ai.usage.output_tokens": 3,
            "gen_ai.usage.cache_read.input_tokens": 8,
            "server.port": server.server_port,
            "sgl.request.regex": " [a-z]+",
            "sgl.chat_template": "default",
            "sgl.program.name": "ask",
            "sgl.region.name": "R",
        },
    )


def test_a_generation_is_in_the_journal_once_its_variable_can_be_read(endpoint, tracing):
    for count in range(1, 21):
        assert ask.run(backend=endpoint)["answer"] == " ok"
        assert sum(len(span.choices) for span in written(tracing)) == count


def test_time_to_first_chunk_is_the_servers(server, endpoint):
    first, second = threading.Event(), threading.Event()
    server.reply(Events([first, generated("a"), second, generated("ab")]))
    began = time.time_ns()
    pieces = ask.run(backend=endpoint, stream=True).text_iter()
    eventually(lambda: server.requests)
    asked = time.time_ns()
    time.sleep(0.01)  # Any pause will do: both bounds are measured.
    sent = time.time_ns()
    first.set()
    assert any(piece.endswith("a") for piece in pieces)
    read = time.time_ns()
    second.set()
    assert "".join(pieces) == "b"

    waited = generation().attributes["gen_ai.response.time_to_first_chunk"]
    assert sent - asked <= waited * 1e9 <= read - began


def test_the_chat_templates_text_and_stop_strings_are_shown(server):
    converse.run(backend=sgl.RuntimeEndpoint(server.url, chat_template_name="chatml"))

    found = generation()
    assert found.prompt == server.requests[0].body["text"]
    assert found.prompt.endswith("<|im_start|>assistant\n")
    assert has(
        found, {"sgl.chat_template": "chatml", "gen_ai.request.stop_sequences": ["<|im_end|>"]}
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_backend_gives_one_span_with_the_messages_it_sent(server, openai_backend, stream):
    converse.run(backend=openai_backend(server.url, chat=True), stream=stream)

    [found] = region().spans
    assert found.prompt == server.requests[0].body["messages"]
    assert "Outside" not in str(found.prompt)
    assert (found.name, found.completion) == ("gen answer", " ok")
    assert has(
        found,
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.response.model": "served",
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.cache_read.input_tokens": 8,
            "sgl.request.count": 1,
        },
    )


def test_what_the_backend_adds_to_a_prompt_is_shown(server, openai_backend):
    ask.run({"dtype": str}, backend=openai_backend(server.url, chat=False))

    assert generation().prompt == server.requests[0].body["prompt"] == 'Q: why?\nA:"'


def test_every_choice_is_kept(server, openai_backend):
    server.reply(chat("one", "two"))
    converse.run(options={"n": 2}, backend=openai_backend(server.url, chat=True))

    assert generation().completions == ["one", "two"]


def test_a_retry_that_succeeds_is_counted_and_is_no_error(server, openai_backend):
    server.reply(Failure(500, "busy"))
    converse.run(backend=openai_backend(server.url, chat=True))

    found = generation()
    assert (found.status, found.attributes["sgl.request.count"]) == ("ok", 2)


def test_select_shows_its_choices_and_scores(server, endpoint):
    def scored(*logprobs):
        tokens = [[value, 1, "x"] for value in logprobs]
        return {"meta_info": {"input_token_logprobs": tokens, "output_token_logprobs": []}}

    @sgl.function
    def choose(s):
        s.begin_debug_region("R")
        s += "Sky:" + sgl.select("colour", [" red", " blue"])

    server.reply(generated(""), [scored(-2.0, -4.0), scored(-1.0, -0.5)])
    choose.run(backend=endpoint)

    found = generation()
    assert (found.name, found.prompt, found.completion) == ("select colour", "Sky:", " blue")
    assert has(
        found,
        {
            "sgl.select.choices": [" red", " blue"],
            "sgl.select.scores": [-3.0, -0.75],
            "sgl.select.method": "TokenLengthNormalized",
        },
    )


def test_speculation_with_a_completion_model(server, openai_backend):
    @sgl.function(num_api_spec_tokens=64)
    def character(s):
        s.begin_debug_region("R")
        s += "Name:" + sgl.gen("name", stop="\n") + "\nJob:" + sgl.gen("job", stop="\n")

    server.reply(completion(" Ada\nJob: engineer\n"))
    character.run(backend=openai_backend(server.url, chat=False))

    name, job = region().generations
    assert (name.completion, job.completion) == (" Ada", " engineer")
    assert len(server.requests) == 1
    assert has(name, {"sgl.speculation": "requested", "gen_ai.usage.output_tokens": 3})
    assert name.attributes["sgl.speculation.text"] == " Ada\nJob: engineer\n"
    assert has(job, {"sgl.speculation": "reused", "gen_ai.usage.output_tokens": None})


def test_speculation_with_a_chat_model_outlasts_the_regions_end(server, openai_backend):
    @sgl.function(num_api_spec_tokens=64)
    def character(s):
        s += sgl.user("Invent someone.")
        with s.assistant():
            s.begin_debug_region("R")
            s += "Name:" + sgl.gen("name", stop="\n") + "\nJob:" + sgl.gen("job", stop="\n")
            s.end_debug_region()

    server.reply(chat("No."), chat("Name: Ada\nJob: engineer"))
    character.run(backend=openai_backend(server.url, chat=True))

    found = region()
    name, job = found.generations
    assert (name.completion, job.completion) == (" Ada", " engineer")
    assert name.prompt == server.requests[1].body["messages"]
    assert has(name, {"sgl.request.count": 2, "gen_ai.request.max_tokens": 64})
    assert has(job, {"sgl.speculation": "reused"})
    assert found.end_ns >= job.end_ns


@pytest.mark.parametrize("is_chat", [False, True])
def test_an_image_is_its_type_size_and_hash(server, endpoint, openai_backend, tracing, is_chat):
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "PNG")
    data = file.getvalue()
    backend = openai_backend(server.url, chat=True) if is_chat else endpoint
    converse.run(sgl.image(data) + "What is it?", backend=backend)

    described = f"data:image/png;size={len(data)};sha256={hashlib.sha256(data).hexdigest()},"
    found, encoded = generation(), base64.b64encode(data).decode()
    assert found.attributes["sgl.request.media"] == [described]
    assert (described in str(found.prompt)) == is_chat
    assert encoded in str(server.requests[0].body)
    assert encoded[100:160] not in everything_in(tracing)


def test_a_users_own_backend_is_traced():
    from sglang.lang.backend.base_backend import BaseBackend

    class Echo(BaseBackend):
        def generate(self, s, sampling_params):
            return s.text_.upper(), {}

    ask.run(backend=Echo())

    found = generation()
    assert found.completion == "Q: WHY?\nA:"
    assert found.attributes["gen_ai.provider.name"] == "custom"


def test_a_backends_failure_is_on_the_span_and_its_region(server, endpoint):
    @sgl.function
    def reads_the_answer(s):
        s.begin_debug_region("R")
        s += "Q:" + sgl.gen("answer")
        s["answer"]

    server.reply(Failure(400, "context is too long"))
    with pytest.raises(KeyError):
        reads_the_answer.run(backend=endpoint)

    found = region()
    for span in (found, *found.generations):
        assert (span.status, span.attributes["error.type"]) == ("error", "RuntimeError")
        assert "context is too long" in span.error
    assert found.generations[0].prompt == "Q:"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"error": {"message": "out of memory"}}, "out of memory"), (scripted.HANG_UP, "Chunked")],
)
def test_a_broken_stream_keeps_its_text_and_the_real_error(server, endpoint, fault, cause):
    server.reply(Events([generated("so far"), fault]))
    ask.run(backend=endpoint, stream=True)

    found = generation()
    assert (found.status, found.completion) == ("error", "so far")
    assert cause in found.error


def test_context_and_region_reach_the_server(server, endpoint, openai_backend):
    ask.run(backend=endpoint).sync()
    ask.run(backend=openai_backend(server.url, chat=False)).sync()

    sent = server.requests[0].body["external_trace_header"], server.requests[1].headers
    for headers, found in zip(sent, regions("R"), strict=True):
        assert headers["traceparent"] == f"00-{found.trace_id}-{found.generations[0].span_id}-01"
        assert headers["baggage"] == "sgl.region.name=R"


def test_nothing_is_recorded_or_sent_outside_a_region(server, endpoint):
    sgl.function(lambda s: s.__iadd__("Q:" + sgl.gen("answer"))).run(backend=endpoint).sync()

    assert regions() == []
    assert "external_trace_header" not in server.requests[0].body
