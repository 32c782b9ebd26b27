"""Whether a completion is valid against the full schema, and if not, why."""

import subprocess
import sys

import pytest

import sgl_otel
from sgl_otel.grammar.schema.validate import record_validity
from tests.support.grammars import object_of, watched_server

TAGS = object_of(tags={"type": "array", "uniqueItems": True}, on={"format": "date"})
GOOD = '{"tags": [1], "on": "2024-02-29"}'


@pytest.fixture
def verdict(tracing):
    def judge(schema, *completions):
        with sgl_otel.region("CHECK") as span:
            record_validity(span, schema, completions)
        attributes = sgl_otel.search("CHECK", tracing)[0].attributes
        ours = {key: value for key, value in attributes.items() if key.startswith("sgl.output.")}
        return {key.rpartition(".")[2]: value for key, value in ours.items()}

    return judge


def test_valid_output_is_valid_even_at_the_token_limit(verdict):
    assert verdict(TAGS, (GOOD, "stop"), (f" {GOOD}\n", "length")) == {"valid": True}


@pytest.mark.parametrize(
    ("text", "reason", "expected"),
    [
        (GOOD.replace("1", "1, 1"), "stop", {"pointer": "/tags", "keyword": "uniqueItems"}),
        (GOOD.replace("2024", "2023"), None, {"cause": "schema", "keyword": "format"}),
        ("{}", "length", {"cause": "schema", "pointer": "", "keyword": "required"}),
        (GOOD[:12], "length", {"cause": "token_limit"}),
        (GOOD[:12], "stop", {"cause": "not_json"}),
        (GOOD.replace("1", "NaN"), "stop", {"cause": "not_json"}),
    ],
)
def test_the_first_invalid_choice_is_described(text, reason, expected, verdict):
    said = verdict(TAGS, (GOOD, "stop"), (text, reason))
    assert said.items() >= {"valid": False, "index": 1, **expected}.items()


def test_a_remote_ref_is_not_fetched(verdict):
    with watched_server() as (url, requests):
        assert verdict({"$ref": url}, ("1", "stop")) == {"unchecked": "remote_ref"}
    assert requests == []


@pytest.mark.parametrize(
    ("schema", "text", "why"),
    [
        ({"type": "text"}, "1", "invalid"),
        ({"$ref": "#"}, "1", "limit"),
        ({}, "[" * 200_000, "limit"),
        ({"pattern": "^(a|aa)+$"}, f'"{"a" * 80}!"', "timeout"),
        ({"pattern": "(a{60000}){60000}"}, '"a"', "limit"),
    ],
    ids=["invalid", "loop", "deep", "backtracking", "huge repeat"],
)
@pytest.mark.slow
def test_a_check_that_cannot_end_says_so(schema, text, why, verdict):
    assert verdict(schema, (text, "stop")) == {"unchecked": why}


def test_importing_loads_no_engine():
    program = (
        "import sys, sgl_otel.grammar.schema.validate; "
        "from sgl_otel.grammar import compile_schema; "
        "print({'torch', 'outlines_core', 'llguidance', 'jsonschema'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
