"""A grammar allows the values that its schema allows, unless it has said otherwise."""

import datetime as dt
import json
import random
from fractions import Fraction

import pydantic
import pytest

from sgl_otel.grammar import compile_schema
from sgl_otel.schema.validate import check_outputs
from tests.support.grammars import accepts, accepts_value, faults, object_of, walk

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ID, NANOSECONDS = 1234567890123456789, 1767225600123456789
INTEGERS = [
    0,
    1,
    -7,
    100,
    2**31,
    2**53 + 1,
    ID,
    -ID,
    10**18,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
    10**25,
]
FRACTIONS = [0.5, 1.5, -0.25, 0.7, 0.125, 99.9, 0.05, 1234.75, 0.001]
TEXTS = ["", "a", "ab-1", 'say "hi"', "高领", "😀", "a\nb", "a\\b", "x" * 40]
FORMATS = {
    "date": "2024-02-29",
    "date-time": "2026-01-31T09:30:00.5+01:00",
    "duration": "P1DT2H",
    "email": "ann.lee+x@example.org",
    "uri": "https://example.org/a?b=c#d",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "ipv6": "::1",
}


def a_number(chance):
    value = chance.choice(INTEGERS + FRACTIONS)
    is_whole = isinstance(value, int)
    schema = {"type": "integer" if is_whole and chance.random() < 0.7 else "number"}
    for keyword, sign in (("inimum", -1), ("aximum", 1)):
        gap = chance.choice(
            [None, None, 0, 1, 1000, 10**9, 10**19, 10**40] + [0.25] * (not is_whole)
        )
        if gap is not None:
            exclusive = gap and chance.random() < 0.4
            schema[("exclusiveM" if exclusive else "m") + keyword] = value + sign * gap
    steps = [s for s in (0.125, 0.25, 0.5, 1, 5) if Fraction(str(value)) % Fraction(s) == 0]
    if steps and abs(value) < 2**53 and chance.random() < 0.3:
        schema["multipleOf"] = chance.choice(steps)
    return value, schema


def a_string(chance):
    if chance.random() < 0.3:
        name = chance.choice(list(FORMATS))
        return FORMATS[name], {**STRING, "format": name}
    value = chance.choice(TEXTS)
    rules = [{}, {"minLength": len(value)}, {"maxLength": len(value)}, {"pattern": r"^[\s\S]*$"}]
    return value, STRING | chance.choice(rules)


def an_array(chance, depth):
    values, schemas = zip(*(a_case(chance, depth - 1) for _ in range(2)), strict=True)
    items = chance.choice([{"prefixItems": list(schemas)}, {"items": {"anyOf": list(schemas)}}])
    return list(values), {"type": "array", **items, chance.choice(["minItems", "maxItems"]): 2}


def an_object(chance, depth):
    members = {key: a_case(chance, depth - 1) for key in chance.sample(["a", "b", "名", 'q"'], 3)}
    value = {key: member for key, (member, _) in members.items() if chance.random() < 0.8}
    properties = {key: schema for key, (_, schema) in members.items()}
    schema = {"type": "object", "properties": properties, "required": list(value)[:1]}
    form = chance.choice(["plain", "plain", "inherited", "open", "conditional"])
    if form == "inherited":
        first, *rest = properties.items()
        halves = [{"type": "object", "properties": dict(half)} for half in ([first], rest)]
        return value, {"allOf": halves}
    if form == "open":
        return value | {"z": 1}, schema | {"additionalProperties": chance.choice([True, INTEGER])}
    if form == "conditional":
        return value | {"z": 1}, schema | {"if": {}, "then": {"required": ["z"]}}
    return value, schema


def a_case(chance, depth):
    """A value, and a schema that it satisfies."""
    kinds = [a_number, a_number, a_string]
    kinds += [lambda c: an_array(c, depth), lambda c: an_object(c, depth)] * 2 * (depth > 0)
    value, schema = chance.choice(kinds)(chance)
    wrapped = [{"const": value}, {"enum": [None, value, ID]}, {"anyOf": [schema, {"type": "null"}]}]
    return value, chance.choice([schema] * 9 + wrapped)


@pytest.mark.parametrize("engine", ["auto", "llguidance"])
@pytest.mark.slow
def test_a_valid_value_in_its_usual_spelling_is_accepted(engine, by_byte):
    checked = 0
    for seed in range(400):
        value, schema = a_case(random.Random(seed), seed % 3)
        if faults(schema, json.dumps(value)):  # A bound was rounded past its value.
            continue
        grammar = compile_schema(schema, by_byte, engine)
        is_listed = any("rounding" in each for each in grammar.narrowed)
        assert accepts_value(grammar, by_byte, value) or is_listed, (seed, schema, value)
        checked += not is_listed
    assert checked > 300


@pytest.mark.parametrize(
    ("schema", "good", "bad", "listed"),
    [
        ({"enum": [ID, ID + 10**6]}, ID, ID + 1000, ["/enum"]),
        ({"enum": [-(2**63), -1e300]}, -(2**63), "a", ["/enum"]),
        ({"const": {"id": [ID]}}, {"id": [ID]}, {"id": [1]}, ["/const"]),
        ({**INTEGER, "minimum": 0, "maximum": 2**63 - 1}, ID, 2**63, []),
        ({**INTEGER, "minimum": 17 * 10**17, "maximum": 18 * 10**17}, NANOSECONDS, ID, []),
        ({**INTEGER, "minimum": 17 * 10**17}, NANOSECONDS, 5, ["/minimum"]),
        ({**INTEGER, "minimum": 0, "maximum": ID}, ID, 2 * 10**18, ["/maximum"]),
        ({**INTEGER, "minimum": 0, "maximum": 2**64 - 1}, 2**64 - 1, -1, ["/maximum"]),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, 6 * 10**23, -1, ["/maximum"]),
        ({"type": "number", "multipleOf": 0.125}, 1.25, 0.3, []),
    ],
)
def test_a_long_number_is_never_forced_to_be_another(schema, good, bad, listed, by_byte):
    grammar = compile_schema(schema, by_byte, "llguidance")
    assert list(map(str, grammar.unenforced)) == listed
    assert accepts_value(grammar, by_byte, good)
    assert not accepts_value(grammar, by_byte, bad)


def test_a_whole_float_is_allowed_as_the_schema_spells_it(by_byte):
    values = [-2.5, -2.0, 0.0, 1.0, 1.5, 100.0]
    grammar = compile_schema({"enum": values}, by_byte, strict=True)
    assert all(accepts_value(grammar, by_byte, value) for value in values)
    assert {json.loads(walk(grammar, by_byte, seed)) for seed in range(60)} == set(values)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": INTEGER}, "minProperties": 1}, {"z": 1}),
        ({**STRING, "format": "duration"}, "PT1.5S"),
        (
            {"type": "object", "oneOf": [object_of(a=INTEGER), object_of(b=INTEGER)]},
            {"a": 1, "b": ""},
        ),
    ],
)
def test_a_valid_value_that_is_given_up_is_listed(schema, value, by_byte):
    grammar = compile_schema(schema, by_byte, "llguidance")
    assert accepts_value(grammar, by_byte, value) or grammar.narrowed


def test_auto_takes_outlines_where_it_enforces_more(by_byte):
    grammar = compile_schema(object_of(channel={"enum": [ID, 7]}), by_byte, strict=True)
    assert grammar.engine == "outlines"
    assert grammar.reason == "llguidance does not enforce /properties/channel/enum"
    assert accepts_value(grammar, by_byte, {"channel": ID})
    assert not accepts_value(grammar, by_byte, {"channel": ID + 1})


class Point(pydantic.BaseModel):
    x: int = pydantic.Field(ge=0)


@pytest.mark.parametrize(
    "schema",
    [
        Point,
        object_of(x=INTEGER),
        {"anyOf": [object_of(x=INTEGER), {"type": "null"}]},
        {"allOf": [object_of(x=INTEGER), {"properties": {"y": INTEGER}}]},
    ],
)
def test_auto_keeps_a_model_from_inventing_keys_and_says_so(schema, by_byte):
    grammar = compile_schema(schema, by_byte)
    assert (grammar.engine, grammar.narrowed[0].split(" at ")[0]) == (
        "llguidance",
        "undeclared keys",
    )
    assert accepts(grammar, by_byte, '{"x":1}')
    assert not accepts(grammar, by_byte, '{"x":1,"z":1}')
    assert accepts(compile_schema(schema, by_byte, "llguidance"), by_byte, '{"x":1,"z":1}')


def test_a_tool_without_arguments_gets_none(by_byte):
    grammar = compile_schema(object_of(), by_byte)
    assert [accepts(grammar, by_byte, text) for text in ("{}", '{"z":1}')] == [True, False]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (object_of(x=object_of()), {"x": {"z": 1}}),
        (object_of(x=INTEGER) | {"required": ["z"]}, {"z": 1}),
        (object_of(x=INTEGER) | {"minProperties": 2}, {"x": 1, "z": 1}),
        ({"allOf": [object_of(x=INTEGER), {"enum": [{"x": 1, "z": 1}]}]}, {"x": 1, "z": 1}),
        (
            {"allOf": [object_of(p=object_of(x=INTEGER)), object_of(p=object_of(z=INTEGER))]},
            {"p": {"x": 1, "z": 1}},
        ),
    ],
)
def test_an_object_stays_open_where_the_schema_asks_for_more_keys(schema, value, by_byte):
    assert accepts_value(compile_schema(schema, by_byte), by_byte, value)


@pytest.mark.parametrize("seconds", [0, 1.5, -90, 3630, 400 * 86_400 + 0.000001])
def test_a_timedelta_is_allowed_as_pydantic_writes_it(seconds, by_byte):
    class Wait(pydantic.BaseModel):
        time: dt.timedelta

    text = Wait(time=dt.timedelta(seconds=seconds)).model_dump_json()
    assert accepts(compile_schema(Wait, by_byte, strict=True), by_byte, text)


@pytest.mark.parametrize(
    "member", [STRING, {**STRING, "enum": ["a"]}, {"allOf": [{"$ref": "#/$defs/text"}]}]
)
def test_openapis_nullable_allows_null(member, by_byte):
    schema = object_of(a=member | {"nullable": True}) | {"$defs": {"text": STRING}}
    grammar = compile_schema(schema, by_byte, strict=True)
    for text, is_valid in (('{"a":null}', True), ('{"a":"a"}', True), ('{"a":1}', False)):
        assert accepts(grammar, by_byte, text) == is_valid
        assert (check_outputs(schema, [(text, "stop")]).violation is None) == is_valid
