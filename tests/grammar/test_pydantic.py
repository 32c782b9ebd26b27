"""What a Pydantic class's grammar lets through, the class accepts, unless that is listed."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import pydantic as p
import pytest
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

import sgl_otel
from sgl_otel.grammar import compile_schema
from tests.support.grammars import accepts, walk


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(p.BaseModel):
    kind: Literal["cat"] = "cat"
    _secret: int = 0


class Dog(p.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Annotated[Cat | Dog, p.Field(discriminator='kind')] | None" = None


class Renamed(p.BaseModel, populate_by_name=True):
    a: int = p.Field(0, alias="A")


class Hidden(p.BaseModel):
    a: SkipJsonSchema[int] = 0


class Unset(p.BaseModel):
    a: int = p.Field(-1, ge=0, validate_default=True)


class UnsetAfterHidden(p.BaseModel):
    hidden: SkipJsonSchema[int] = 0
    a: int = p.Field(-1, ge=0, validate_default=True)
    z: int = 0


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Nested(p.BaseModel):
    a: int = p.Field(validation_alias=p.AliasPath("b", 0))


class Checked(p.BaseModel):
    @p.model_validator(mode="after")
    def never(self):
        raise ValueError("no")


class Started(p.BaseModel):
    def model_post_init(self, _):
        raise ValueError("no")


class Loosened(p.BaseModel, json_schema_extra={"required": [], "examples": [{"a": 1}]}):
    a: int


class Pair(NamedTuple):
    a: int
    b: bool


class Entry(TypedDict, total=False):
    a: Decimal


@dataclasses.dataclass
class Point:
    a: p.FiniteFloat


def holding(annotation):
    return p.create_model("Holder", v=(annotation, ...), __config__={"extra": "forbid"})


HELD = {
    "tag with a default": (
        Annotated[Cat | Dog, p.Field(discriminator="kind")],
        '{"kind":"cat"}',
        "{}",
    ),
    "recursive union": (
        Dog,
        '{"kind":"dog","friend":{"kind":"dog"}}',
        '{"kind":"dog","friend":{}}',
    ),
    "decimal": (Decimal, '"-1.50"', '"abc"'),
    "decimal as a number": (Decimal, "1.5", "1e999"),
    "bounded decimal": (p.condecimal(gt=0), "0.5", '"-1"'),
    "decimal places": (p.condecimal(max_digits=4, decimal_places=2), '"12.34"', '"123.4"'),
    "decimal digits": (p.condecimal(max_digits=3), '"1.23"', "1234"),
    "decimal fraction": (p.condecimal(max_digits=2, decimal_places=2), '"0.25"', '"1"'),
    "integer keys": (dict[int, bool], '{"-1":true}', '{"a":true}'),
    "enum keys": (dict[Colour, int], '{"red":1}', '{"a":1}'),
    "literal keys": (dict[Literal["a", "b"], int], '{"a":1}', '{"c":1}'),
    "pattern keys": (dict[p.constr(pattern="^a"), int], '{"ab":1}', '{"b":1}'),
    "stripped": (p.constr(strip_whitespace=True, min_length=2), '"a b"', '"a "'),
    "combining mark": (p.constr(pattern=r"^\W$"), '"-"', '"\u0301"'),
    "harmless extra": (Annotated[int, p.Field(json_schema_extra={"minimum": 0})], "1", '"a"'),
    "naive": (p.NaiveDatetime, '"2024-02-29T10:00:00"', '"2024-02-29T10:00:00Z"'),
    "datetime": (dt.datetime, '"2024-02-29T10:00:00Z"', '"0000-01-01T10:00:00Z"'),
    "date": (dt.date, '"2024-02-29"', '"2023-02-29"'),
    "time": (dt.time, '"10:00:00Z"', '"23:59:60Z"'),
    "timedelta": (dt.timedelta, '"P3DT4H"', '"P9999999999D"'),
    "uuid": (uuid.UUID, f'"{uuid.UUID(int=1)}"', '"1"'),
    "uuid4": (p.UUID4, f'"{uuid.UUID(int=1, version=4)}"', f'"{uuid.UUID(int=1)}"'),
    "bad default": (Unset, '{"a":1}', "{}"),
    "bad default after a hidden field": (UnsetAfterHidden, '{"a":1}', '{"z":1}'),
    "local datetime": (dt.datetime, '"2024-02-29T10:00:00"', '"2024-02-29T24:00:00"'),
    "local time": (dt.time, '"10:00:00"', '"10:00:00+25:00"'),
    "aware": (p.AwareDatetime, '"2024-02-29T10:00:00Z"', '"2024-02-29T10:00:00"'),
    "integer enum keys": (dict[Level, int], '{"1":1}', '{"3":1}'),
    "shared enum keys": (dict[Level, Level], '{"1":2}', '{"3":1}'),
    "secret": (p.SecretStr, '"a"', "1"),
    "address": (ipaddress.IPv4Address, '"10.0.0.1"', '"10.0.0.256"'),
    "other name": (Renamed, '{"A":1}', '{"a":"x"}'),
    "hidden field": (Hidden, "{}", '{"a":"x"}'),
    "dataclass": (Point, '{"a":1.5}', '{"a":1e999}'),
    "typed dict": (Entry, '{"a":"1"}', '{"a":""}'),
    "named tuple": (Pair, "[1,true]", "[1]"),
    "sequence": (Sequence[Colour | None], '["red",null]', '["a"]'),
}
LISTED = {
    "validator": (Annotated[int, p.AfterValidator(abs)], "/properties/v/validator"),
    "model validator": (Checked, "/$defs/Checked/validator"),
    "post init": (Started, "/$defs/Started/validator"),
    "url": (p.HttpUrl, "/properties/v/validator"),
    "past": (p.PastDate, "/properties/v/now_op"),
    "float keys": (dict[float, int], "/properties/v/propertyNames"),
    "path alias": (Nested, "/$defs/Nested/properties"),
    "own schema": (Annotated[int, p.WithJsonSchema({"type": "string"})], "/properties/v/validator"),
    "field's extra": (
        Annotated[int, p.Field(json_schema_extra={"type": "string"})],
        "/properties/v/type",
    ),
    "class's extra": (Loosened, "/$defs/Loosened/required"),
    "complex": (complex, "/properties/v/validator"),
    "price": (p.condecimal(ge=0, decimal_places=2), "/properties/v/allOf/0/multipleOf"),
}


@pytest.mark.parametrize("name", HELD)
def test_the_grammar_is_as_strict_as_the_class(name, by_byte):
    annotation, good, bad = HELD[name]
    model = holding(annotation)
    grammar = compile_schema(model, by_byte, strict=True)
    with pytest.raises(p.ValidationError):
        model.model_validate_json(f'{{"v":{bad}}}')
    assert not accepts(grammar, by_byte, f'{{"v":{bad}}}')
    assert accepts(grammar, by_byte, f'{{"v":{good}}}')
    for seed in range(8):
        model.model_validate_json(walk(grammar, by_byte, seed))


@pytest.mark.parametrize("name", LISTED)
def test_what_only_the_class_can_check_is_listed(name, by_byte):
    annotation, listed = LISTED[name]
    assert list(map(str, compile_schema(holding(annotation), by_byte).unenforced)) == [listed]


def test_a_class_that_writes_its_own_schema_is_compiled_and_listed(by_byte):
    class Own(p.BaseModel):
        @classmethod
        def model_json_schema(cls):
            return {"const": {}}

    grammar = compile_schema(Own, by_byte)
    assert [each.keyword for each in grammar.unenforced] == ["model_json_schema"]
    assert accepts(grammar, by_byte, "{}")


def test_two_classes_with_one_schema_each_judge_their_own_output(by_byte, tracing):
    def odd(value):
        if value % 2 == 0:
            raise ValueError("must be odd")

    for annotation in (int, Annotated[int, p.AfterValidator(odd)]):
        with sgl_otel.region("QA"), sgl_otel.generation("answer"):
            assert accepts(compile_schema(holding(annotation), by_byte), by_byte, '{"v":2}')
    regions = sorted(sgl_otel.search("QA", tracing), key=lambda region: region.start_ns)
    plain, checked = (region.generations[0].attributes for region in regions)
    assert (plain["sgl.output.valid"], checked["sgl.output.valid"]) == (True, False)
    assert checked["sgl.output.invalid.pointer"] == "/v"
