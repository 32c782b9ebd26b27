"""What a grammar lets through is valid, unless it has said otherwise."""

import itertools
import json

import jsonschema
import pytest

from sgl_otel.grammar import GrammarError, compile_schema
from tests.support.grammars import (
    accepts,
    accepts_value,
    faults,
    object_of,
    records,
    unexcused,
    walk,
)
from tests.support.random_schemas import VALUES, random_schema

pytestmark = pytest.mark.filterwarnings("ignore:Possible set:FutureWarning")

CASES = {case["name"]: case for case in records("grammar-cases.jsonl")}
UNSATISFIABLE = {"empty_enum", "min_above_max_length"}
RELAXED = {
    "uniqueItems": ["/uniqueItems"],
    "contains": ["/contains"],
    "not": ["/not"],
    "if_then": ["/if", "/then"],
    "oneOf_overlap": ["/oneOf"],
    "minProperties_map": ["/minProperties"],
    "broken_pattern": ["/pattern"],
}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNSATISFIABLE))
@pytest.mark.slow
def test_known_engine_faults_are_mended_or_listed(name, tokenizer):
    case = CASES[name]
    grammar = compile_schema(case["schema"], tokenizer)
    assert list(map(str, grammar.unenforced)) == RELAXED.get(name, [])
    # Properties come in the schema's order, which this case's second instance is not in.
    for value in case["valid"][: 1 if name == "property_order" else None]:
        assert accepts_value(grammar, tokenizer, value), value
    for value in case["invalid"]:
        excused = name in RELAXED and not unexcused(case["schema"], json.dumps(value), grammar)
        assert excused or not accepts_value(grammar, tokenizer, value), value
    for text in case.get("not_json", ()):
        assert not accepts(grammar, tokenizer, text), text
    for seed in range(3):
        text = walk(grammar, tokenizer, seed, jump=seed == 0)
        assert not unexcused(case["schema"], text, grammar), text


@pytest.mark.parametrize("engine", ["outlines", "llguidance"])
@pytest.mark.slow
def test_either_engine_can_be_forced_and_stays_honest(engine, by_byte):
    for name, case in CASES.items():
        if name in UNSATISFIABLE or name.startswith(("blowup", "bounded")):
            continue
        grammar = compile_schema(case["schema"], by_byte, engine)
        assert grammar.engine == engine
        leaks = [value for value in case["invalid"] if accepts_value(grammar, by_byte, value)]
        assert not any(unexcused(case["schema"], json.dumps(v), grammar) for v in leaks), name
        assert not any(accepts(grammar, by_byte, text) for text in case.get("not_json", ())), name


@pytest.mark.parametrize(
    ("engine", "seeds"), [("auto", range(400)), ("llguidance", range(400, 600))]
)
@pytest.mark.slow
def test_random_walks_through_random_schemas_end_in_valid_json(engine, seeds, by_byte):
    checked = 0
    for seed in seeds:
        schema = random_schema(seed)
        try:
            grammar = compile_schema(schema, by_byte, engine)
        except GrammarError as error:
            if "leads back to itself" not in str(error):
                assert error.kind == "unsatisfiable", seed  # noqa: PT017
                assert all(faults(schema, json.dumps(value)) for value in VALUES), seed
            continue
        for step in range(4):
            text = walk(grammar, by_byte, step, jump=step % 2)
            assert text is not None, seed
            assert not unexcused(schema, text, grammar), (seed, text)
            checked += not grammar.unenforced
    assert checked > len(seeds)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.25", "0"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0.25", "-0"),
        ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, "-77", str(2**63)),
        ({**STRING, "pattern": "^a.b$"}, '"a.b"', r'"a\rb"'),
        ({**STRING, "pattern": r"^\p{L}.[.]$"}, '"a-."', '"a\u2028."'),
        ({"const": 2**53 + 1}, str(2**53 + 1), str(2**53)),
        ({**STRING, "format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({**STRING, "pattern": r"^[\w&&x]{$"}, '"&{"', '"-{"'),
        ({**STRING, "pattern": r"^(?<n>\cJ|\u{9ad8})[^]$"}, '"高x"', '"xx"'),
        ({**STRING, "pattern": r"^\p{Lu}+$"}, '"É"', '"é"'),
        ({**STRING, "pattern": r"^\W$"}, '"-"', '"é"'),
        ({**STRING, "pattern": '^[^"]*$'}, r'"a\\\n"', r'"\""'),
        ({**STRING, "pattern": r"^[^\\\n]*$"}, r'"a\""', r'"\\"'),
        ({**STRING, "pattern": r"^[\x00-\x1fa]$"}, r'"\t"', r'"\""'),
        ({**STRING, "pattern": r"^\P{P}$"}, '"a"', r'"\""'),
        ({**STRING, "pattern": r'^[^-"\p{L}]$'}, '"!"', r'"\""'),
        ({"propertyNames": {"pattern": '^[^"]+$'}}, '{"a":1}', r'{"\"":1}'),
        ({"patternProperties": {r"^\w+$": INTEGER}}, '{"-":"","é":1}', '{"é":""}'),
        ({"patternProperties": {r"^\W$": {}}, "additionalProperties": False}, '{"-":1}', '{"é":1}'),
        ({"properties": {"größe": INTEGER}}, '{"größe":1,"a\\n":""}', r'{"gr\u00f6\u00dfe":""}'),
        ({"patternProperties": {"^a": INTEGER}}, '{"b":""}', r'{"\u0061":""}'),
        ({"properties": {"a\n": INTEGER}}, r'{"a\n":1}', r'{"a\u000a":""}'),
        ({"dependentRequired": {"a": ["b"]}}, '{"c":1}', r'{"\u0061":1}'),
        (object_of(a=STRING) | {"additionalProperties": False}, r'{"a":"\u001b"}', '{"a":1}'),
        ({"type": "number", "exclusiveMaximum": 1}, "0.9999", "0." + "9" * 20),
        ({"type": "number", "exclusiveMinimum": 0.5}, "0.5001", "0.5" + "0" * 20 + "1"),
        ({"format": "hostname"}, '"a-b.c--d.example"', '"xn--X.example"'),
        ({"format": "hostname"}, f'"{"a" * 63}.b"', f'"{"a." * 127}b"'),
        ({"enum": ["x", "10:00:00Z"], "format": "time"}, '"10:00:00Z"', '"x"'),
        ({"type": "array", "maxItems": 1.0}, "[1]", "[1, 2]"),
        ({"enum": [1, "a", "bb"], "not": {"const": "a"}, **STRING}, '"bb"', '"a"'),
        ({"dependentRequired": {"a": ["b"]}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, '{"a": 1}', '{"b": 1}'),
        (
            {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            '{"b": 1}',
            '{"a": 1, "b": 2}',
        ),
        (
            {
                "properties": {"a": {"$ref": "#/$defs/no"}},
                "$defs": {"no": {**STRING, "pattern": "^aa$", "maxLength": 1}},
            },
            "{}",
            '{"a": "a"}',
        ),
        (
            {
                "$id": "urn:x:root",
                "items": {"$ref": "#n"},
                "$defs": {"x": {"$anchor": "n", **INTEGER}},
            },
            "[1]",
            '["a"]',
        ),
    ],
)
def test_corners_that_llguidance_alone_refuses_or_gets_wrong(schema, good, bad, by_byte):
    grammar = compile_schema(schema, by_byte)
    assert grammar.unenforced == []
    assert accepts(grammar, by_byte, good)
    assert not accepts(grammar, by_byte, bad)


@pytest.mark.parametrize("lower", ["minimum", "exclusiveMinimum"])
@pytest.mark.parametrize("upper", ["maximum", "exclusiveMaximum"])
@pytest.mark.slow
def test_a_range_takes_exactly_the_numbers_in_it(lower, upper, by_byte):
    sizes = [0.7, 0.75, 0.9, 0.99, 1, 1.5, 1.55, 99.9, 99.99, 100]
    numbers = [0, *sizes, *(-size for size in sizes)]
    for low, high in itertools.combinations([-100, -1.55, -1, -0.75, 0, 0.75, 1, 1.55, 100], 2):
        schema = {"type": "number", lower: low, upper: high}
        grammar = compile_schema(schema, by_byte, strict=True)
        valid = filter(jsonschema.Draft202012Validator(schema).is_valid, numbers)
        assert [n for n in numbers if accepts(grammar, by_byte, str(n))] == list(valid), schema


def test_a_key_pattern_with_no_key_left_is_no_dead_end(by_byte):
    schema = {
        **object_of(c={}),
        "patternProperties": {"^c$": INTEGER},
        "additionalProperties": False,
    }
    matcher = compile_schema(schema, by_byte).matcher()
    assert all(map(matcher.advance, by_byte.encode('{"c":1')))
    assert not matcher.advance(by_byte.encode(",")[0])


def test_only_the_keyword_that_cannot_be_kept_is_given_up(by_byte):
    overlapping = {"patternProperties": {"a": INTEGER, "b": INTEGER}}
    schema = object_of(x={"patternProperties": {"^a": INTEGER}}, y=overlapping)
    grammar = compile_schema(schema, by_byte)
    listed = [(each.pointer, each.keyword) for each in grammar.unenforced]
    assert listed == [("/properties/y", "patternProperties")]
    assert not accepts_value(grammar, by_byte, {"x": {"a": "no"}, "y": {}})


@pytest.mark.parametrize(
    ("schema", "listed", "good"),
    [
        ({"contentEncoding": "base64"}, ["/contentEncoding"], '"YQ=="'),
        (
            {"$schema": DRAFT_7, "contentMediaType": "application/json"},
            ["/contentMediaType"],
            '"1"',
        ),
        ({"contentMediaType": "text/plain"}, [], '"a"'),
        ({"properties": {"a": {"const": "\0"}}}, ["/properties"], r'{"a":"\u0000"}'),
        (object_of(a={**STRING, "pattern": r"^[\x01-\x07]$"}), ["/properties"], r'{"a":"\u0001"}'),
        (object_of(a={**STRING, "pattern": r"^[^\x00-\x1f]$"}), [], '{"a":"a"}'),
    ],
)
def test_what_is_held_only_in_part_is_listed(schema, listed, good, by_byte):
    grammar = compile_schema(schema, by_byte, "llguidance")
    assert list(map(str, grammar.unenforced)) == listed
    assert accepts(grammar, by_byte, good)


def test_keywords_that_constrain_nothing_are_not_listed(by_byte):
    schema = object_of(
        count={**INTEGER, "format": "int32", "uniqueItems": True},
        uniqueItems={"type": "array", "items": INTEGER, "uniqueItems": False, "if": INTEGER},
    )
    assert (
        compile_schema(schema | {"$defs": {"unused": {"not": INTEGER}}}, by_byte).unenforced == []
    )


def test_strict_refuses_what_would_be_relaxed(by_byte):
    schema = object_of(**{"a/b": {"type": "array", "uniqueItems": True}})
    assert compile_schema(schema, by_byte).unenforced
    with pytest.raises(GrammarError, match="uniqueItems at /properties/a~1b") as refused:
        compile_schema(schema, by_byte, strict=True)
    assert (refused.value.pointer, refused.value.kind) == ("/properties/a~1b", "unenforced")


def test_forced_outlines_lists_the_bound_that_it_ignores(by_byte):
    grammar = compile_schema({**INTEGER, "maximum": 5}, by_byte, "outlines")
    assert accepts(grammar, by_byte, "99")
    assert [(each.pointer, each.keyword) for each in grammar.unenforced] == [("", "maximum")]


@pytest.mark.parametrize("engine", ["outlines", "llguidance"])
def test_whitespace_is_one_space_after_a_separator_at_most(engine, by_byte):
    schema = {"type": "object", "properties": {"a": {"const": [1, 2]}, "b": INTEGER}}
    spaced = compile_schema(schema, by_byte, engine)
    compact = compile_schema(schema, by_byte, engine, compact=True)
    for text, in_spaced, in_compact in [
        ('{"a":[1,2],"b":3}', True, True),
        ('{"a": [1, 2], "b": 3}', True, False),
        ('{"a":  [1,2]}', False, False),
        ('{\n"b":3}', False, False),
        ('{"b":3} ', False, False),
    ]:
        assert accepts(spaced, by_byte, text) == in_spaced, text
        assert accepts(compact, by_byte, text) == in_compact, text
