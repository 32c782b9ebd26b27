"""Whether a completion is valid against the full schema, and if not, why."""

import gc
import json
import signal
import subprocess
import sys
from typing import Annotated, Literal

import pydantic
import pytest

import sgl_otel
from sgl_otel.schema import validate
from sgl_otel.schema.bounded import time_limit
from sgl_otel.schema.parse import read_schema
from sgl_otel.spans.validity import record_rejection, record_validity
from tests.support.grammars import object_of, watched_server

TAGS = object_of(tags={"type": "array", "uniqueItems": True}, on={"format": "date"})
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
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


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, "19.99", "19.995"),
        ({"multipleOf": 0.5}, "1e300", "1e-300"),
        ({"pattern": r"^[a$]+\$$"}, '"a$$"', r'"a$\n"'),
    ],
)
def test_numbers_are_decimal_and_a_pattern_ends_where_the_text_does(schema, good, bad, verdict):
    said = verdict(schema, (good, "stop"), (bad, "stop"))
    assert (said["index"], said["keyword"]) == (1, *schema)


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


def test_a_schema_that_loops_leaves_stack_for_the_programs_finalizers(verdict):
    def recurse(frames):
        return frames and recurse(frames - 1)

    def at_a_collection(*_):
        try:
            recurse(50)
        except RecursionError as error:
            failed.append(error)

    failed, thresholds = [], gc.get_threshold()
    gc.callbacks.append(at_a_collection)
    gc.set_threshold(5, 10**6)
    try:
        assert verdict({"$ref": "#"}, ("1", "stop")) == {"unchecked": "limit"}
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(at_a_collection)
    assert not failed


BACKTRACKS, LONG = "^(a|aa)+$", "a" * 80 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": {"$schema": DRAFT_7, "pattern": BACKTRACKS}}, [LONG]),
        ({"unevaluatedProperties": False, "patternProperties": {BACKTRACKS: {}}}, {LONG: 1}),
        ({"propertyNames": {"pattern": BACKTRACKS}}, {LONG: 1}),
        ({"anyOf": [False] * 50_000}, ["text" * 50_000]),
        (
            {
                "unevaluatedItems": False,
                "$ref": "#/$defs/0",
                "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(50)}
                | {"50": {}},
            },
            [1],
        ),
    ],
    ids=["nested $schema", "unevaluated", "names", "long messages", "doubling references"],
)
def test_no_keyword_escapes_the_time_limit(schema, value, verdict, monkeypatch):
    monkeypatch.setattr(validate, "_SECONDS_PER_CALL", 0.1)
    assert verdict(schema, (json.dumps(value), "stop")) == {"unchecked": "timeout"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"uniqueItems": True}, [{"id": n} for n in range(50_000)]),
        ({"prefixItems": [True], "unevaluatedItems": True}, [0] * 200_000),
        (
            {"additionalProperties": True, "unevaluatedProperties": False},
            dict.fromkeys(range(10**5)),
        ),
        ({"$schema": DRAFT_4, "enum": [[n] for n in range(50_000)], "definitions": {}}, [7]),
    ],
    ids=["uniqueItems", "unevaluatedItems", "unevaluatedProperties", "draft 4 enum"],
)
@pytest.mark.slow
def test_large_values_are_checked_in_linear_time(schema, value, verdict, monkeypatch):
    monkeypatch.setattr(validate, "_SECONDS_PER_CALL", 30)  # quadratic time would be minutes
    assert verdict(schema, (json.dumps(value), "stop")) == {"valid": True}


def test_a_timeout_from_the_programs_own_handler_is_not_taken_for_ours():
    def interrupt(*_):
        raise TimeoutError("the program's")

    schema = read_schema({"pattern": BACKTRACKS})
    assert validate.find_violation(schema, '"a"', "stop") is None
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(TimeoutError, match="the program's"), time_limit(5):
            validate.find_violation(schema, json.dumps(LONG), "stop")
    finally:
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("time", "15:59:60.5-08:00", "12:00:60Z"),
        ("date-time", "2024-02-29t10:00:00Z", "2023-02-29T10:00:00Z"),
        ("duration", "P1Y2DT3M", "P1DT"),
        ("hostname", "xn--4gbwdl.example", "-a.example"),
        ("uri", "urn:a%20b", "no scheme"),
    ],
)
def test_formats_are_checked_on_the_base_install(name, good, bad, verdict):
    said = verdict({"format": name}, (f'"{good}"', "stop"), ("1", "stop"), (f'"{bad}"', "stop"))
    assert (said["index"], said["keyword"]) == (2, "format")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int

    @pydantic.field_validator("lives")
    @classmethod
    def odd(cls, lives):
        if lives % 2 == 0:
            raise ValueError("must be odd")
        return lives


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]


@pytest.mark.parametrize(
    ("lives", "expected"),
    [
        ('"9"', {"valid": True}),
        ("8", {"valid": False, "pointer": "/pets/0/lives", "keyword": "value_error"}),
    ],
)
def test_a_pydantic_class_judges_its_own_output(lives, expected, verdict):
    text = f'{{"pets": [{{"kind": "cat", "lives": {lives}}}]}}'
    assert verdict(Home, (text, "stop")).items() >= expected.items()


def test_an_error_that_the_class_raised_becomes_a_verdict(tracing):
    with sgl_otel.region("PARSE") as span:
        with pytest.raises(pydantic.ValidationError) as raised:
            Cat(kind="cat", lives=2)
        record_rejection(span, raised.value)
    attributes = sgl_otel.search("PARSE", tracing)[0].attributes
    assert attributes["sgl.output.valid"] is False
    assert attributes["sgl.output.invalid.pointer"] == "/lives"
    assert "must be odd" in attributes["sgl.output.invalid.message"]


@pytest.mark.slow
def test_importing_loads_no_engine():
    program = (
        "import sys, sgl_otel.schema.validate; "
        "from sgl_otel.grammar import compile_schema; "
        "print({'torch', 'outlines_core', 'llguidance', 'jsonschema'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
