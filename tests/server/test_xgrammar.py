"""The default grammar backend, on the shared server."""

import json

from tests.server.grammar_checks import GrammarChecks
from tests.server.reading import find, only


class TestXGrammar(GrammarChecks):
    engine = "xgrammar"


def test_an_ignored_keyword_and_its_leak_are_named_without_quoting(server, name):
    """Both branches match every value, so no output is valid, and xgrammar reads it as anyOf."""
    leaky = {"oneOf": [{"const": "classified"}, {"enum": ["classified"]}]}
    sampling = [
        {"temperature": 0, "max_new_tokens": 12, "json_schema": json.dumps(schema)}
        for schema in ({"const": 7}, leaky, {"const": 8})
    ]
    body = {"text": ["Say"] * 3, "sampling_params": sampling}
    replies = server.post("/generate", body, headers={"x-sgl-region": name}).json()
    assert json.loads(replies[1]["text"]) == "classified"

    request = only(find(name, server.data), "sglang.request")
    assert request.status == "ok"
    assert {key: value for key, value in request.attributes.items() if "sgl.output" in key} == {
        "sgl.output.valid": False,
        "sgl.output.invalid.cause": "schema",
        "sgl.output.invalid.keyword": "oneOf",
        "sgl.output.invalid.index": 1,
    }
    assert list(request.attributes["sgl.grammar.unenforced"]) == ["oneOf"]
    assert "classified" not in repr((request.attributes, request.events))


def test_the_output_of_a_client_that_hung_up_is_not_judged(server, name):
    schema = json.dumps({"type": "string", "minLength": 900})
    options = {"fields": {"stream": True}, "max_new_tokens": 1500, "json_schema": schema}
    with server.generate("Say", headers={"x-sgl-region": name}, **options) as reply:
        next(reply.iter_lines())
    attributes = only(find(name, server.data), "sglang.request").attributes
    assert attributes["sgl.output.unchecked"] == "aborted"
    assert "sgl.output.valid" not in attributes
