"""`sgl-otel why`: its output, its errors, many calls, and a client's trace alone."""

import json

import pytest
import requests
from opentelemetry.trace import StatusCode

import sgl_otel
from sgl_otel._core.names import diagnose as names
from sgl_otel.cli import main
from sgl_otel.spans.span import start_span
from sgl_otel.spans.text import content
from tests.support import chats, recorded, scripted
from tests.support.chats import HEALTHY, Chat, user
from tests.support.programs import python
from tests.support.waiting import eventually

slow = pytest.mark.slow


def without_system(engine, prompts=True):
    broken = engine.template.replace("messages[0].content", "''")
    return engine.finish(engine.record(HEALTHY["instructions"], broken), broken, prompts)


@slow
def test_the_cause_comes_first_with_its_evidence(engine, command):
    without_system(engine)
    status, out, _ = command("last", "--model", engine.folder)
    first, served, reference, *rest = out.splitlines()
    assert status == 1
    assert first.startswith("cause: template. Message 0 (system) never reached the prompt")
    assert "served template, line 14" in served
    assert "messages[0].content" in reference
    assert any(line.split()[:2] == ["ok", "tokenizer"] for line in rest)


@slow
def test_with_no_reference_the_first_lines_say_what_cannot_be_seen(engine, command):
    status, out, _ = command(engine.finish(engine.record(HEALTHY["one turn"])))
    assert status == 0
    assert out.startswith("no cause found, but 2 stages could not be judged.")
    assert "a fault in its own files cannot be seen" in out.splitlines()[1]


@slow
def test_with_prompts_off_the_servers_finding_stands_and_no_text_is_kept(engine, why, tracing):
    report = why(without_system(engine, prompts=False))
    assert (report["cause"]["stage"], report["cause"]["message"]) == ("template", 0)
    marks = {names.CAUSE_STAGE: "template", names.CAUSE_KIND: "message missing"}
    assert recorded.has(recorded.region().spans[0], marks)
    assert b"never guess" not in b"".join(f.read_bytes() for f in tracing.rglob("*") if f.is_file())

    report = why(engine.finish(engine.record(HEALTHY["one turn"]), prompts=False))
    unseen = {"template", "tokenizer", "stop", "detokenizer", "parser"}
    for each in report["stages"]:
        if each["stage"] in unseen:
            assert each["verdict"] == "unknown"
            assert "SGL_OTEL_SERVER_PROMPTS=1" in each["summary"]


@slow
def test_with_prompts_off_a_fault_that_only_the_text_shows_is_not_cleared(engine, why):
    cut, unstopped = (engine.record(HEALTHY["several turns"]) for _ in range(2))
    cut.tokens.prompt = cut.tokens.prompt[12:]
    unstopped.text.requested_stop = ["Lyon"]
    for record, kind in ((cut, "prompt cut"), (unstopped, "parameter overridden")):
        report = why(engine.finish(record, prompts=False))
        assert report["cause"]["kind"] == kind
        assert "found nothing" not in str(report["stages"])  # It keeps only its first finding.


@slow
def test_a_credential_in_a_prompt_keeps_its_ids_out_and_raises_no_alarm(engine, why):
    said = "Fetch https://ann:hunter2hunter2@example.com/ for me"
    report = why(engine.finish(engine.record(Chat([user(said)]))))
    assert (report["cause"], report["verdicts"]["tokenizer"]) == (None, "unknown")
    [span] = recorded.region().spans
    assert "hunter2" not in str(span.events)
    assert names.RECORD_TOKENS not in str(span.events)


@slow
def test_it_works_from_jaeger_and_from_an_export(engine, jaeger, tmp_path, capsys):
    data, export = tmp_path / "data", tmp_path / "bug.zip"
    sgl_otel.configure(directory=data, endpoint=jaeger.otlp_http)
    broken = engine.template.replace("messages[0].content", "''")
    long = Chat([chats.RULES, user("Zoë 🙂 " * 8000)])
    trace = engine.finish(engine.record(long, broken), broken)
    assert sgl_otel.flush().dropped == 0
    assert main(["export", trace, "-o", str(export), "--source", str(data)]) == 0
    eventually(lambda: len(requests.get(f"{jaeger.query_url}/api/traces/{trace}").text) > 200_000)
    reports = []
    for source in (data, export, jaeger.query_url):
        capsys.readouterr()
        assert main(["why", trace, "--json", "--source", str(source)]) == 1
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1] == reports[2]
    assert {"stage": "tokenizer", "verdict": "ok"}.items() <= reports[0]["stages"][2].items()


@slow
def test_a_record_that_is_not_whole_is_never_ok(engine, command, monkeypatch):
    add = content.Body.add_content

    def shorten(body, event, key, text, *args, **kwargs):
        add(body, event, key, text[:200], *args, **kwargs)

    monkeypatch.setattr(content.Body, "add_content", shorten)
    status, out, err = command(engine.finish(engine.record(HEALTHY["one turn"])), "--json")
    report = json.loads(out)
    assert status == 2
    assert {each["verdict"] for each in report["stages"]} == {"unknown"}
    assert "the backend cut them" in report["notes"][0]
    assert "not whole" in err


@slow
def test_bad_input_gets_a_message(engine, command, tmp_path):
    trace = engine.finish(engine.record(HEALTHY["one turn"]))
    (other := tmp_path / "other").mkdir()
    (other / "config.json").write_text('{"model_type": "gpt2", "vocab_size": 50257}')
    for arguments, message in [
        (["0123abcd"], "no trace 0123abcd"),
        ([trace, "--call", 2], "there is no call 2"),
        ([trace, "--since", "1h"], "not both"),
        ([trace, "--model", other], "is not what was served: it has model_type gpt2"),
        ([trace, "--model", tmp_path / "nowhere"], "no such folder"),
        ([trace, "--model", tmp_path], "has no config.json"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out) == (2, "")
        assert message in err


@slow
def test_without_logprobs_it_imports_no_numerical_library(engine, tracing):
    trace = without_system(engine)
    sgl_otel.flush()
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, numpy=None)\n"
        "from sgl_otel.cli import main\n"
        f"print(main(['why', {trace!r}, '--source', {str(tracing)!r}, '--model', sys.argv[1]]))"
    )
    lines = python("-c", program, engine.folder).stdout.splitlines()
    assert (lines[0][:16], lines[-1]) == ("cause: template.", "1")


@slow
def test_many_calls_are_counted_by_cause_with_what_sets_them_apart(engine, why, command):
    for number in range(24):
        record = engine.record(HEALTHY["one turn"])
        record.stream, record.cached_tokens = number % 2 == 0, 8 * (number % 3 == 0)
        if record.cached_tokens:
            record.choices[0].text.raw = "Itis Paris."
        record.ignored = ["temprature"] * (number == 1)
        engine.finish(record)
    report = why("--region", "R")
    many, one = report["causes"]
    assert (report["calls"], many["stage"], many["count"]) == (24, "detokenizer", 8)
    assert many["sets_apart"] == ["with a cache hit: 8 of these 8, and 0 of the other 16"]
    assert (one["stage"], one["count"], one["sets_apart"]) == ("parameters", 1, [])
    assert why(one["example"])["cause"]["kind"] == "field ignored"
    status, out, _ = command("--limit", 3)
    assert (status, out.splitlines()[0]) == (1, "3 calls, 1 with a cause.")


def weather(arguments, name="get_weather"):
    function = {"name": name, "arguments": arguments}
    return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


SCHEMA = {"response_format": chats.SCHEMA}
CLIENT_ONLY = [
    ("It is Paris.", "stop", {}, None),
    (weather('{"city": "Rome"}'), "tool_calls", chats.TOOLS, None),
    ('{"name": "Zoë", "age": 3}', "stop", SCHEMA, None),
    ("It is", "length", {"max_tokens": 3}, ("stop", "token limit")),
    ('{"name"', "length", SCHEMA, ("stop", "token limit")),
    ({"reasoning": "Well"}, "length", {}, ("stop", "reasoning used up the limit")),
    ("", "content_filter", {}, ("stop", "filtered")),
    ({"refusal": "I cannot."}, "stop", {}, ("stop", "filtered")),
    ('{"name": "Zoë"}', "stop", SCHEMA, ("grammar", "schema broken")),
    (chats.call("get_time"), "stop", chats.TOOLS, ("parser", "tool call left in the text")),
    (weather("{}", "get_news"), "tool_calls", chats.TOOLS, ("parser", "unknown tool")),
    (weather('{"city": "Ro'), "tool_calls", chats.TOOLS, ("parser", "broken arguments")),
    (weather('{"town": "Rome"}'), "tool_calls", chats.TOOLS, ("parser", "broken arguments")),
    ("", "tool_calls", chats.TOOLS, ("parser", "tool call lost")),
    (scripted.Failure(400, "Too long."), None, {}, ("parameters", "refused")),
    (scripted.Failure(400, "It is disconnected from the client."), None, {}, ("stop", "aborted")),
    (scripted.Failure(503, "Busy."), None, {}, ("stop", "failed")),
]


@pytest.fixture(scope="module")
def hosted():
    with scripted.Server() as server:
        yield server


def ask(hosted, message, reason="stop", fields=()):
    is_failure = isinstance(message, scripted.Failure)
    hosted.reply(message if is_failure else scripted.chat(message, finish_reason=reason))
    body = {"model": "m", "messages": [chats.QUESTION], **dict(fields)}
    requests.post(f"{hosted.url}/v1/chat/completions", json=body)


@pytest.mark.parametrize(("message", "reason", "fields", "found"), CLIENT_ONLY)
def test_a_clients_trace_alone(hosted, why, message, reason, fields, found):
    with sgl_otel.region("R"):
        ask(hosted, message, reason, fields)
    report = why("last")
    assert (report["cause"] and (report["cause"]["stage"], report["cause"]["kind"])) == found
    assert {report["verdicts"][each] for each in ("template", "model", "detokenizer")} == {
        "unknown"
    }
    assert "no record from the server" in report["notes"][-1]


@pytest.mark.parametrize(("reason", "kind"), [("eos", None), ("error", "ended by the server")])
def test_the_finish_reason_of_a_generation_block(why, reason, kind):
    with sgl_otel.region("R"), sgl_otel.generation(prompt="Hi") as call:
        call.completion("It is", reason)
    cause = why("last")["cause"]
    assert (cause and cause["kind"]) == kind


def test_a_request_that_never_reached_the_engine_was_refused(why):
    with sgl_otel.region("R"), start_span("sglang.request", {}) as span:
        span.set_status(StatusCode.ERROR, "messages must be a list")
        span.set({"error.type": "400"})
    report = why("last")
    assert (report["cause"]["kind"], report["cause"]["details"]) == (
        "refused",
        ["messages must be a list"],
    )
    assert "SGL_OTEL=1" not in str(report)
    assert why("--region", "R")["causes"][0]["kind"] == "refused"


def test_of_a_traces_calls_the_first_with_a_cause_is_shown(hosted, why):
    with sgl_otel.region("R"):
        for reason in ("stop", "length", "stop"):
            ask(hosted, "It is", reason)
    report = why("last")
    assert report["cause"]["stage"] == "stop"
    assert recorded.region().generations[1].span_id in report["notes"][0]
    assert why("last", "--call", 3)["cause"] is None
