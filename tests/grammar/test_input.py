"""The forms a schema comes in, and the errors for those that cannot be used."""

import json
import re
from typing import Literal

import pydantic
import pytest
from jsonschema_specifications import REGISTRY as SPECS

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema
from sgl_otel.schema import dialect
from tests.support.grammars import accepts, accepts_value, object_of, watched_server

INTEGER = {"type": "integer"}
DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema",
    7: "https://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


def nested(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": INTEGER}}


def test_every_spelling_of_a_schema_is_one_grammar(by_byte):
    schema = object_of(名=INTEGER)
    pretty = json.dumps(schema, indent="\t").replace("\n", "\r\n")
    forms = ["\ufeff" + pretty, f"\n\u00a0 {pretty}\f\n", pretty.encode("utf-8-sig")]
    forms += [pretty.encode("utf-16"), json.dumps(schema, ensure_ascii=False)]
    grammar = compile_schema(schema, by_byte)
    assert all(compile_schema(form, by_byte) is grammar for form in forms)


def test_a_pydantic_class_with_a_tagged_union_is_fully_enforced(by_byte):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(ge=1, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        friend: "Dog | None" = None

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    grammar = compile_schema(Owner, by_byte, strict=True)
    assert accepts_value(grammar, by_byte, {"pet": {"kind": "dog", "friend": {"kind": "dog"}}})
    assert not accepts_value(grammar, by_byte, {"pet": {"kind": "cat", "lives": 10}})


@pytest.mark.parametrize("draft", [4, None])
def test_draft_4_bounds_and_tuples_keep_their_meaning(draft, by_byte):
    item = {**INTEGER, "minimum": 1, "exclusiveMinimum": True}
    schema = {"id": "#top", "type": "array", "items": [item], "additionalItems": False}
    grammar = compile_schema(schema | ({"$schema": DRAFTS[draft]} if draft else {}), by_byte)
    assert [accepts(grammar, by_byte, text) for text in ("[2]", "[1]", "[2,2]")] == [1, 0, 0]


@pytest.mark.parametrize("draft", DRAFTS)
def test_keywords_beside_a_ref_count_from_2019_on(draft, by_byte):
    schema = {"$schema": DRAFTS[draft], "definitions": {"n": INTEGER}}
    schema |= object_of(id={"$ref": "#/definitions/n", "maximum": 5})
    assert accepts(compile_schema(schema, by_byte), by_byte, '{"id":6}') == (draft < 2019)


@pytest.mark.parametrize(
    ("schema", "kind", "pointer"),
    [
        ('{"type": "object",}', "invalid", ""),
        ('{"maximum": NaN}', "invalid", ""),
        ("[]", "invalid", ""),
        (None, "invalid", ""),
        ({"enum": {1, 2}}, "invalid", ""),
        ({"const": "\ud800"}, "invalid", ""),
        (object_of(a={"type": "text"}), "invalid", "/properties/a/type"),
        (object_of(a={"pattern": "("}), "invalid", "/properties/a/pattern"),
        (object_of(a={"$ref": "#/$defs/gone"}), "invalid", "/properties/a"),
        (
            {"$ref": "#/parts/a", "parts": {"a": {"minLength": "3"}}},
            "invalid",
            "/parts/a/minLength",
        ),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, "invalid", "/anyOf/0"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "invalid", "/$schema"),
        (False, "unsatisfiable", ""),
        (object_of(a={"enum": []}), "unsatisfiable", "/properties/a"),
        (object_of(a={"enum": ["x"], **INTEGER}), "unsatisfiable", "/properties/a"),
        (object_of(a={**INTEGER, "minimum": 3, "maximum": 1}), "unsatisfiable", "/properties/a"),
        (
            object_of(a={**INTEGER, "minimum": 1.2, "maximum": 1.8}),
            "unsatisfiable",
            "/properties/a",
        ),
        (object_of(a={"allOf": [{"const": 1}, {"const": 2}]}), "unsatisfiable", "/properties/a"),
        (object_of(next={"$ref": "#"}), "unsatisfiable", "/properties/next"),
        (object_of(a={"$ref": "other.json#/a"}), "remote_ref", "/properties/a"),
        ({"description": "x" * 2**20}, "limit", ""),
        (nested(200), "limit", "/items" * 128),
        (nested(5000), "limit", "/items" * 128),
        ('{"items":' * 50_000 + "{}" + "}" * 50_000, "limit", ""),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_bad_schema_gets_an_error_with_a_pointer(schema, kind, pointer, by_byte):
    with pytest.raises(GrammarError) as refused:
        compile_schema(schema, by_byte)
    assert isinstance(refused.value, sgl_otel.Error)
    assert (refused.value.kind, refused.value.pointer) == (kind, pointer)
    assert pointer[:40] in str(refused.value)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "int"}, "'int' is not one of .*'integer'"),
        ("```json\n{}\n```", "at '```json"),
        ("", "at the end of the text"),
    ],
)
def test_a_slip_is_named(schema, cause, by_byte):
    with pytest.raises(GrammarError, match=cause):
        compile_schema(schema, by_byte)


@pytest.mark.parametrize(
    ("wrapped", "said"),
    [
        ({"name": "v", "strict": True, "schema": INTEGER}, r'a response_format.*: \["schema"\]'),
        (
            {"type": "json_schema", "json_schema": {"name": "v", "schema": INTEGER}},
            r'a response_format.*: \["json_schema"\]\["schema"\]',
        ),
        ({"type": "json_object"}, "a response_format"),
        (
            {"type": "function", "function": {"name": "f", "parameters": INTEGER}},
            r'a tool definition.*: \["function"\]\["parameters"\]',
        ),
        ({"name": "f", "description": "d", "input_schema": INTEGER}, "a tool definition"),
        ({"type": "function", "name": "f"}, "a tool definition.*holds no schema"),
        ({"type": "function", "function": {"name": "f"}}, "a tool definition.*holds no schema"),
        ({"name": "v", "schema": json.dumps(INTEGER)}, r'a response_format.*: \["schema"\]'),
        ({"structured_outputs": {"json": INTEGER}}, r'vLLM.*: \["structured_outputs"\]\["json"\]'),
    ],
)
def test_a_wrapper_given_as_the_schema_is_named(wrapped, said, by_byte):
    with pytest.raises(GrammarError, match=said):
        compile_schema(wrapped, by_byte)


def test_a_schema_may_use_a_wrappers_words(by_byte):
    schema = object_of(name=INTEGER, schema=INTEGER) | {"name": "v", "parameters": {}}
    assert accepts(compile_schema(schema, by_byte), by_byte, '{"name":1,"schema":2}')


@pytest.mark.parametrize("uri", DRAFTS.values())
def test_the_fast_check_passes_nothing_that_the_metaschema_refuses(uri):
    draft = dialect.declared_draft({"$schema": uri})
    keywords = set(re.findall(r'"([$\w]+)": ', json.dumps([r.contents for r in SPECS.values()])))
    values = [True, 0, -1, 1.5, "null", "a#b", [], ["null"], ["a", "a"], [{}], [True], [[]], {}]
    values += [{"a": {}}, {"a": True}, {"a": 1}, {"type": 1}, None]
    passed = [
        schema
        for schema in ({keyword: value} for keyword in keywords for value in values)
        if dialect.surely_valid(schema, draft)
    ]
    assert len(passed) > 100
    assert list(filter(draft(draft.META_SCHEMA).is_valid, passed)) == passed


def test_a_dict_that_contains_itself_is_refused(by_byte):
    schema = {"type": "array"}
    schema["items"] = schema
    with pytest.raises(GrammarError, match="Circular"):
        compile_schema(schema, by_byte)


def test_a_remote_ref_is_never_fetched(by_byte):
    with watched_server() as (url, requests), pytest.raises(GrammarError, match="never fetched"):
        compile_schema({"$schema": url, "$id": url, "$ref": "other.json"}, by_byte)
    assert requests == []


@pytest.mark.parametrize(
    "schema",
    [
        nested(120),
        chain(300, lambda ref: {"type": "array", "items": ref}),
        chain(40, lambda ref: {"type": "array", "prefixItems": [ref, ref]}),
        {"type": "array", "maxItems": 2**31 - 1, "items": {"type": "string", "maxLength": 2**53}},
    ],
    ids=["deep", "long chain", "doubling chain", "huge counts"],
)
def test_large_schemas_within_the_limits_compile(schema, by_byte):
    grammar = compile_schema(schema, by_byte)
    assert accepts(grammar, by_byte, "[]")
    assert not accepts(grammar, by_byte, "[true]")


@pytest.mark.parametrize(
    "options", [{"engine": "xgrammar"}, {"timeout": 0}, {"timeout": None}, {"max_memory": -1}]
)
def test_a_bad_argument_is_named(options, by_byte):
    with pytest.raises(GrammarError, match=f"^{next(iter(options))}="):
        compile_schema(INTEGER, by_byte, **options)
