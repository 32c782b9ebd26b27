"""`sgl-otel replay`. tests/server/test_explain.py replays on a real server."""

import json
import threading

import pytest
import requests

import sgl_otel
from tests.support import scripted
from tests.support.conversations import call, tool, user
from tests.support.jaeger import free_ports

pytestmark = pytest.mark.usefixtures("tracing")

TOOLS = [{"type": "function", "function": {"name": "price", "parameters": {"type": "object"}}}]
BODY = {"model": "m", "messages": [user("hi, Ann")], "tools": TOOLS, "temperature": 0.5}


@pytest.fixture(autouse=True)
def _same_folder(tracing, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_DIR", str(tracing))


def record(body=BODY, path="/v1/chat/completions"):
    with scripted.Server() as first, sgl_otel.region("R") as region:
        requests.post(first.url + path, json=body)
    return region.trace_id


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_same_body_goes_to_the_named_server_and_is_recorded(cli, model, suffix):
    done = cli("replay", record(), "--url", model.url + suffix)
    (request,) = model.requests
    assert (request.path, request.body) == ("/v1/chat/completions", BODY)
    assert (done.status, done.out.splitlines()[-1]) == (0, "The answer is the same.")
    again, first = sgl_otel.search()
    assert again.generations[0].request == first.generations[0].request == BODY
    assert again.attributes["sgl.replay.of"] == first.generations[0].span_id


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {**BODY, "stream": True}),
        ("/v1/completions", {"model": "m", "prompt": "hi"}),
        ("/generate", {"text": "hi", "sampling_params": {"temperature": 0}}),
    ],
)
def test_streams_and_other_apis_are_replayed(cli, model, path, body):
    assert cli("replay", record(body, path), "--url", model.url).status == 0
    assert (model.requests[0].path, model.requests[0].body) == (path, body)


def test_changes_are_sent_and_the_diff_is_shown(cli, model, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_REPLAY_API_KEY", "key-for-replay")
    model.reply(scripted.chat(" no"))
    changes = ["--model", "n", "--set", "tools=null", "--set", "messages.0.content=bye"]
    done = cli("replay", record(), "--url", model.url, *changes, "--set", "temperature=0")
    assert model.requests[0].body == {"model": "n", "messages": [user("bye")], "temperature": 0}
    assert model.requests[0].headers["authorization"] == "Bearer key-for-replay"
    assert (done.status, "[-ok-]{+no+}" in done.out) == (1, True)


def test_a_refusal_is_a_finding(cli, model):
    model.reply(scripted.Failure(400, "too long"))
    done = cli("replay", record(), "--url", model.url, "--json")
    assert (done.status, json.loads(done.out)["same_answer"]) == (1, False)
    assert "too long" in done.out


def redacted(folder):
    sgl_otel.configure(directory=folder, redact=lambda text: text.replace("Ann", "X"))
    record()


def with_a_key(folder):
    record({**BODY, "vendor_api_key": "sk-0123456789"})


def cut(folder):
    record({**BODY, "messages": [user("z" * 100)]})
    [segment] = folder.glob("journal/*.jsonl")
    segment.write_bytes(segment.read_bytes().replace(b"zzz", b"yyy"))


def with_no_body(folder):
    with sgl_otel.region("R"):
        call([user("hi")], tools=[tool("price")], attributes={"gen_ai.request.top_k": 3.0})


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (redacted, "redact"),
        (with_a_key, "vendor_api_key"),
        (cut, "cut"),
        (with_no_body, "rebuilt"),
    ],
)
def test_a_record_that_is_not_exact_is_sent_only_when_forced(tracing, cli, model, make, said):
    make(tracing)
    done = cli("replay", "last", "--url", model.url)
    assert (done.status, said in done.err, model.requests) == (2, True, [])
    body = json.loads(cli("replay", "last", "--url", model.url, "--dry-run").out)["body"]
    assert model.requests == []
    assert said in cli("replay", "last", "--url", model.url, "--force").err
    assert [each.body for each in model.requests] == [body]


def test_bad_input_is_named_and_nothing_is_sent(cli, model, monkeypatch):
    with sgl_otel.region("TWO") as two:
        record(), record()
    one = record()
    (closed,) = free_ports(1)
    for arguments, message in [
        ([one], "required: --url"),
        ([one, "--url", "ftp://127.0.0.1"], "must be a server's root"),
        ([one, "--url", f"127.0.0.1:{closed}"], "that the server is up"),
        ([one, "--url", model.url, "--set", "model.x=1"], "has no place 'model.x'"),
        ([two.trace_id, "--url", model.url], "holds 2 calls"),
    ]:
        done = cli("replay", *arguments)
        assert (done.status, message in done.err) == (2, True), done.err
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "false")
    assert "content capture is off" in cli("replay", one, "--url", model.url).err
    assert model.requests == []


def test_the_answer_to_a_redacted_programs_call_is_not_kept(tracing, cli, model):
    sgl_otel.configure(directory=tracing, redact=lambda text: text.replace("Bo Lund", "X"))
    trace = record()
    model.reply(*[scripted.chat("It is Bo Lund.")] * 2)
    assert "was not kept" in cli("replay", trace, "--url", model.url).err
    assert cli("replay", "--region", "R", "--url", model.url).status == 1
    assert not any(
        b"Bo Lund" in path.read_bytes() for path in tracing.glob("*/*") if path.is_file()
    )


IMAGE = {"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"custom_logit_processor": "gASV"}, "custom_logit_processor=gASV"),
        ({"tools": [{"type": "mcp", "server_url": "https://example.org"}]}, "tools.0="),
        ({"mcp_servers": [{"name": "s"}]}, "mcp_servers="),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_t"),
        ({"vendor": {"notify": "https://example.org"}}, "vendor.notify="),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "file:///etc/passwd"),
    ],
)
def test_an_exports_fields_that_make_a_server_act_take_force(fields, shown, cli, model, tmp_path):
    trace = record(BODY | fields)
    cli("export", trace, "-o", tmp_path / "theirs.zip")
    arguments = ("replay", "last", "--source", tmp_path / "theirs.zip", "--url", model.url)
    done = cli(*arguments)
    assert (done.status, shown in done.err, model.requests) == (2, True, []), done.err
    assert shown in cli(*arguments, "--force").err
    assert cli("replay", trace, "--url", model.url).status == 0
    assert [each.body for each in model.requests] == [BODY | fields] * 2


def test_an_exports_ordinary_request_takes_no_force(cli, model, tmp_path):
    schema = {"type": "object", "properties": {"url": {"$id": "https://example.org/a"}}}
    fields = {
        "messages": [user("see https://example.org")],
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    cli("export", record(BODY | fields), "-o", tmp_path / "theirs.zip")
    assert (
        cli("replay", "last", "--source", tmp_path / "theirs.zip", "--url", model.url).status == 0
    )


def test_a_fix_is_checked_on_all_that_the_filters_find(cli, model):
    for number in range(6):
        chunks = json.dumps([f'Return {"it" if number else "öl"} in "14" days.'])
        record({**BODY, "messages": [user(chunks), user(f"question {number}")]})

    def answer(request):
        (chunk,) = json.loads(request.body["messages"][0]["content"])
        return scripted.chat("two weeks" if "14" in chunk or "öl" in chunk else "A  month")

    model.otherwise = answer
    check = ["--region", "R", "--url", model.url, "--expect", "a month", "--reject", "two weeks"]
    done = cli("replay", *check, "--replace", '"14" days', '"30" days')
    assert done.status == 1
    assert "lacks 'a month', has 'two weeks'" in done.out
    assert [line.split() for line in done.out.splitlines()[-2:]] == [
        ["calls", "passed", "failed", "changed"],
        ["6", "5", "1", "6"],
    ]
    done = cli("replay", *check, "--replace", "14", "30", "--replace", "öl", "it", "--json")
    assert (done.status, json.loads(done.out)["passed"]) == (0, 6)
    for others in ([], ["--replace", "14", "30"]):
        done = cli("replay", *check, *others, "--replace", "15 days", "30 days")
        assert (done.status, "no prompt has '15" in done.err, len(model.requests)) == (2, True, 12)
    assert (
        json.loads(cli("replay", "--since", "1h", "--url", model.url, "--json").out)["calls"] == 6
    )


def test_a_tool_call_is_held_to_the_expected_text_unless_its_runs_answer_is(cli, model):
    function = {"name": "price", "arguments": '{"city": "Rome"}'}
    step = scripted.chat({"tool_calls": [{"id": "1", "type": "function", "function": function}]})
    model.otherwise = lambda request: step if "tools" in request.body else scripted.chat("Oslo")
    with sgl_otel.region("R"):
        for body in (BODY, {"model": "m", "messages": [user("So?")]}):
            requests.post(f"{model.url}/v1/chat/completions", json=body)
    check = ["replay", "--region", "R", "--url", model.url, "--expect"]
    assert cli(*check, "Oslo").status == 0
    assert cli(*check, "Rome", "--call", 1).status == 0
    assert "lacks 'Oslo'" in cli(*check, "Oslo", "--call", 1).out


def test_calls_are_sent_at_once_and_a_refusal_fails_only_its_own(cli, model):
    for number in range(5):
        record({**BODY, "messages": [user(str(number))]})
    together = threading.Barrier(4, timeout=60)
    model.reply(scripted.Failure(400, "too long"))
    model.otherwise = lambda request: (together.wait(), scripted.chat(" ok"))[1]
    done = cli("replay", "--region", "R", "--url", model.url, "--json")
    counts = json.loads(done.out)
    assert (done.status, counts["passed"], counts["failed"], counts["changed"]) == (1, 4, 1, 0)


def test_pruning_a_call_takes_its_replays_too(tracing, cli, model):
    kept, trace = record({**BODY, "messages": [user("other")]}), record()
    for arguments in (["last"], ["last"], ["--region", "R"]):
        assert cli("replay", *arguments, "--url", model.url).status == 0
    assert "Deleted 3 traces" in cli("prune", "--trace", trace).out
    assert [each.trace_id for each in sgl_otel.search(None, tracing)] == [kept]
    assert not any(b"hi, Ann" in path.read_bytes() for path in tracing.glob("journal/*"))
