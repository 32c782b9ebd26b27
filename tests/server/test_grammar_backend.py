"""`--grammar-backend sgl_otel` on the real server."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.server.grammar_checks import GrammarChecks
from tests.server.reading import ancestors, find, only
from tests.support.grammars import object_of
from tests.support.model_server import model_folder
from tests.support.sglang_server import MODEL, PYTHON, ROOT, TWO_LAYERS, Server, environment

pytestmark = pytest.mark.xdist_group("pair")

FLAGS = ("--grammar-backend", "sgl_otel", *TWO_LAYERS)
CLOSED = {"additionalProperties": False}
# xgrammar refuses multipleOf.
STARS = object_of(stars={"type": "integer", "minimum": 11, "maximum": 19, "multipleOf": 7}) | CLOSED
CHECKED = object_of(checked={"type": "boolean"}) | CLOSED
# Checking the enum's one value against the pattern takes for ever.
ENDLESS = {"enum": ["a" * 60 + "!"], "pattern": "^(a|aa)+$"}
RATE = {"type": "function", "function": {"name": "rate", "parameters": STARS}}


@pytest.fixture(scope="module")
def thinking(grammar_cache, tmp_path_factory):
    """A server with tracing on, for a reasoning model. It shares its cache with `plain`."""
    variables = grammar_cache | {"SGL_OTEL": "1", "SGLANG_MAX_THINK_TOKENS": "5"}
    variables["SGLANG_GRAMMAR_MAX_POLL_ITERATIONS"] = str(10**9)  # SGLang's own time limit
    flags = (*FLAGS, "--reasoning-parser", "qwen3", "--enable-strict-thinking")
    folder = tmp_path_factory.mktemp("backend")
    with Server(folder, *flags, env=variables, plugin="tests.server.grammar_events") as started:
        yield started.wait()


@pytest.fixture
def server(thinking):
    yield thinking
    assert thinking.warnings() == []


@pytest.fixture
def cache(grammar_cache):
    return grammar_cache


@pytest.fixture
def untraced(plain):
    return plain


def ask(server, schema, region=None, **sampling):
    headers = {"x-sgl-region": region} if region else None
    options = {"json_schema": json.dumps(schema), "max_new_tokens": 40, **sampling}
    return server.generate("In JSON:", headers=headers, **options)


def compile_span(server, name):
    return only(find(name, server.data, compiles=1), "grammar.compile")


class TestLikeTheBuiltInBackends(GrammarChecks):
    engine = "llguidance"


def test_with_tracing_off_every_kind_of_grammar_holds_in_one_batch(untraced):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>b</a>"}}
    grammars = [
        {"json_schema": json.dumps(STARS)},
        {"regex": "x[0-9]y"},
        {"ebnf": 'root ::= "left" | "right"'},
        {"structural_tag": json.dumps(tag)},
        {"json_schema": json.dumps({"const": "高领"})},
    ]
    sampling = [{"max_new_tokens": 30, "temperature": 1, **each} for each in grammars]
    replies = untraced.post("/generate", {"text": ["Say"] * 5, "sampling_params": sampling}).json()
    stars, regex, ebnf, tagged, word = (reply["text"] for reply in replies)
    assert (json.loads(stars), json.loads(word), tagged) == ({"stars": 14}, "高领", "<a>b</a>")
    assert (regex[::2], ebnf in ("left", "right")) == ("xy", True)
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"stop"}
    assert not untraced.data.exists()


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "rate"}}])
def test_a_tool_call_obeys_its_parameters(untraced, choice):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Rate it"}], "n": 2}
    body |= {"tools": [RATE], "tool_choice": choice, "parallel_tool_calls": False}
    reply = untraced.post("/v1/chat/completions", body | {"max_tokens": 80}).json()
    for each in reply["choices"]:
        (call,) = each["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"stars": 14}


def test_phases_and_unenforced_keywords_are_under_the_request(server, name):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "title": name}
    schema = object_of(secret=schema | {"uniqueItems": True}) | CLOSED
    for region_name, cache in ((name, "miss"), (f"{name}-again", "memory")):
        assert json.loads(ask(server, schema, region_name).json()["text"]) == {"secret": [1, 1]}
        region = find(region_name, server.data, compiles=1)
        compiled, request = only(region, "grammar.compile"), only(region, "sglang.request")
        assert compiled.attributes["sgl.grammar.cache"] == cache
        for span in (compiled, request):
            assert list(span.attributes["sgl.grammar.unenforced"]) == ["uniqueItems"]
        assert request.attributes["sgl.output.valid"] is False
        assert "secret" not in repr([(span.attributes, span.events) for span in region.spans])
    region = find(name, server.data)
    for phase in ("grammar.analysis", "grammar.parser"):
        assert ancestors(region, only(region, phase)) == ["grammar.compile", "sglang.request", name]


def test_another_server_and_grammar_check_warm_the_cache(server, untraced, cache, name, tmp_path):
    shared = {"const": 1, "title": name}
    assert ask(untraced, shared).ok
    (tmp_path / "schema.json").write_text(json.dumps(CHECKED, indent=2))
    command = ["-m", "sgl_otel", "grammar", "check", "schema.json", "--tokenizer", model_folder()]
    options = {"cwd": tmp_path, "env": environment(tmp_path, cache)}
    assert b"1 ok" in subprocess.check_output([sys.executable, *command], **options)
    for region, schema in ((name, shared), (f"{name}-checked", CHECKED)):
        jsonschema.validate(json.loads(ask(server, schema, region).json()["text"]), schema)
        assert compile_span(server, region).attributes["sgl.grammar.cache"] == "disk"


def test_a_reasoning_model_thinks_before_the_schema_holds(server, name):
    options = {"fields": {"require_reasoning": True}, "json_schema": json.dumps(STARS)}
    reply = server.generate("Once", headers={"x-sgl-region": name}, max_new_tokens=30, **options)
    thought, answer = reply.json()["text"].split("</think>")
    assert thought == server.generate("Once", max_new_tokens=5).json()["text"]
    assert json.loads(answer) == {"stars": 14}
    assert only(find(name, server.data), "sglang.request").attributes["sgl.output.valid"] is True


def logged(path, count):
    """The lines of one of the plugin's logs, once it has this many."""
    while len(lines := path.read_text().split("\n")[:-1]) < count:
        time.sleep(0.01)
    return lines


def test_a_costly_schema_fails_alone_and_a_crash_is_survived(server, name):
    """More requests wait for it than SGLang's own pool has threads."""
    taken, waiting = (server.data.parent / log for log in ("taken", "waiting"))
    taken.write_text(""), waiting.write_text("")
    with ThreadPoolExecutor(40) as threads:
        costly = threads.submit(ask, server, ENDLESS, name)
        worker = int(logged(taken, 1)[0])
        try:
            others = [threads.submit(ask, server, ENDLESS) for _ in range(39)]
            logged(waiting, 39)
            assert json.loads(ask(server, {"const": 7, "title": name}).json()["text"]) == 7
            assert not costly.done()
        finally:
            os.kill(worker, signal.SIGKILL)
        assert {each.result().status_code for each in (costly, *others)} == {400}
    span = compile_span(server, name)
    assert (span.status, span.attributes["sgl.grammar.failed_phase"]) == (
        "error",
        "grammar.analysis",
    )
    assert json.loads(ask(server, {"const": 8}).json()["text"]) == 8


def test_rollback_and_several_end_tokens(tmp_path, cache):
    command = [PYTHON, "-m", "tests.server.grammar_object", model_folder()]
    subprocess.run(command, cwd=ROOT, env=environment(tmp_path, cache), check=True)
