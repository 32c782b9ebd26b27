"""Make a Pydantic class's JSON schema as strict as the class, and list where that cannot be done.

Pydantic's own schema describes the class, and allows some values that the class then rejects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from sgl_otel.grammar.compiled import Unenforced
from sgl_otel.grammar.engines.lowering.patterns import LOCAL_TIMES, ZONE
from sgl_otel.schema.nodes import APPLIES_TO
from sgl_otel.schema.parse import Schema, join, read_schema

_Json = dict[str, Any]

# While the schema is being generated, this key holds a subschema's gaps: reasons by keyword.
_GAPS = "x-sgl-otel-gaps"
# Types of pydantic-core whose JSON schema is already strict enough. Any other is listed.
_EXACT = {
    *("any", "none", "bool", "int", "literal", "enum", "missing-sentinel", "bytes", "json"),
    *("list", "deque", "tuple", "named-tuple", "set", "frozenset", "generator"),
    *("default", "nullable", "union", "lax-or-strict", "json-or-python", "custom-error"),
    *("model-field", "dataclass-field", "typed-dict-field", "arguments", "call"),
    *("definitions", "definition-ref"),
}
_BOUNDS = ("gt", "ge", "lt", "le")
_LARGE = 1e15
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_HEX = "[0-9a-fA-F]"
# As Pydantic writes one. `format: duration` has no sign or fraction, and more digits overflow.
_SECONDS = r"#(?:\.[0-9]{1,6})?S"
_CLOCK = f"T(?:#H(?:#M)?(?:{_SECONDS})?|#M(?:{_SECONDS})?|{_SECONDS})"
_TIMEDELTA = f"-?P(?:(?:#Y(?:#M)?(?:#D)?|#M(?:#D)?|#[DW])(?:{_CLOCK})?|{_CLOCK})".replace(
    "#", "[0-9]{1,6}"
)


@lru_cache(maxsize=256)
def tighten(schema: Schema) -> tuple[Schema, tuple[Unenforced, ...]]:
    """The schema to compile for `schema.model`, and what the class checks beyond it."""
    try:
        document = schema.model.model_json_schema(schema_generator=_StrictGenerator)
    except (AttributeError, LookupError, TypeError):
        document = {}
    if _GAPS not in document:
        reason = "the class writes its own JSON schema, and may reject output that fits it"
        return Schema(schema.text), (Unenforced("", "model_json_schema", reason),)
    gaps = []
    for pointer, part in _objects(document, ""):
        gaps += [Unenforced(pointer, *gap) for gap in part.pop(_GAPS, {}).items()]
        if isinstance(tag := part.get("discriminator"), dict) and "propertyName" in tag:
            _require(tag["propertyName"], part, document.get("$defs", {}))
            del part["discriminator"]  # Its mapping may repeat the members, gaps included.
    return read_schema(document), tuple(gaps)


def _objects(value: Any, pointer: str) -> Iterator[tuple[str, _Json]]:
    if isinstance(value, dict):
        yield pointer, value
    for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if isinstance(member, dict | list):
            yield from _objects(member, join(pointer, key))


def _require(tag: str, part: _Json, definitions: _Json) -> None:
    """A union needs its members' tag, even where the member has a default for it."""
    if "$ref" in part:
        _require(tag, definitions[part["$ref"].rpartition("/")[2]], definitions)
    for member in (*part.get("oneOf", ()), *part.get("anyOf", ())):
        _require(tag, member, definitions)
    if tag in part.get("properties", ()) and tag not in part.get("required", ()):
        part["required"] = [*part.get("required", ()), tag]


def _with_gap(written: _Json, keyword: str, reason: str) -> _Json:
    return written | {_GAPS: written.get(_GAPS, {}) | {keyword: reason}}


def _with_pattern(written: _Json, pattern: str) -> _Json:
    return written | {"allOf": [*written.get("allOf", ()), {"pattern": f"^(?:{pattern})$"}]}


class _StrictGenerator(GenerateJsonSchema):
    """Passes the JSON schema of each pydantic-core type through the rule for that type."""

    # How many types have been written, and the keywords of the last.
    _written = 0
    _last: Mapping[str, Any] = {}

    def generate(self, schema: Any, mode: Any = "validation") -> _Json:
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        return {_GAPS: {}} | super().generate(schema, mode)

    def generate_inner(self, schema: Any) -> _Json:
        before, written = self._written, super().generate_inner(schema)
        if schema["type"] == "uuid" and "format" in written:
            written = written | {"format": "uuid"}  # not "uuid4": `_uuid` holds the version
        if "pydantic_js_extra" in schema.get("metadata", ()):
            written = self._with_overrides_listed(written)
        if self._written > before or "$ref" in written or written.get("format") in ("ipv4", "ipv6"):
            return written
        return _with_gap(written, "validator", "this type writes its own JSON schema")

    def field_is_required(self, field: Any, total: bool) -> bool:
        """A default that is validated may fail, so such a field is never left to its default."""
        schema = field["schema"]
        validates = schema.get("validate_default", self._config.validate_default)
        return super().field_is_required(field, total) or (
            schema["type"] == "default" and validates
        )

    def build_schema_type_to_method(self) -> dict[Any, Callable[[Any], _Json]]:
        methods = super().build_schema_type_to_method()
        return {kind: partial(self._tightened, method) for kind, method in methods.items()}

    def _tightened(self, method: Callable[[Any], _Json], core: Any) -> _Json:
        self._written += 1
        written = self._apply_rule(core, method(core))
        self._last = dict(written)
        return written

    def _with_overrides_listed(self, written: _Json) -> _Json:
        for keyword in self._last.keys() & {*APPLIES_TO, "type", "const"}:
            if written.get(keyword) != self._last[keyword]:
                written = _with_gap(written, keyword, "json_schema_extra replaces the class's own")
        return written

    def _apply_rule(self, core: Any, written: _Json) -> _Json:
        kind = core["type"]
        if kind in _EXACT:
            return written
        if kind.startswith("function-"):
            function = core["function"]["function"]
            name = getattr(function, "__name__", "a validator")
            return _with_gap(written, "validator", f"the class also runs {name}")
        if kind not in _RULES:
            return _with_gap(written, "validator", f"the class checks more of a {kind}")
        return _RULES[kind](self, core, written)

    def _str(self, core: Any, written: _Json) -> _Json:
        strips = core.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and written.keys() & {"minLength", "pattern"}:  # checked after stripping
            written = _with_pattern(written, r"(?:\S(?:[\s\S]*\S)?)?")
        return _with_pattern(written, r"[\x20-\x7e\t\n\r]*") if core.get("ascii_only") else written

    def _float(self, core: Any, written: _Json) -> _Json:
        infinite = core.get("allow_inf_nan", self._config.allow_inf_nan)
        return written if infinite else _finite(written)

    def _decimal(self, core: Any, written: _Json) -> _Json:
        number = _finite(written["anyOf"][0])
        digits, places = core.get("max_digits"), core.get("decimal_places")
        text = {"type": "string", "pattern": f"^(?:{_decimal_pattern(digits, places)})$"}
        bounded = core.keys() & {*_BOUNDS, "multiple_of"}
        if digits is None and places is None:
            return number if bounded else {"anyOf": [number, text]}
        if not bounded:
            return text
        if places is None:
            return _with_gap(number, "max_digits", "no grammar holds it together with a bound")
        size = _LARGE if digits is None else 10 ** (digits - places)
        step = {"multipleOf": 10**-places, "exclusiveMinimum": -size, "exclusiveMaximum": size}
        return number | {"allOf": [step]}

    def _temporal(self, core: Any, written: _Json) -> _Json:
        zone = core.get("tz_constraint")
        if core["type"] in LOCAL_TIMES and zone in (None, "naive"):
            # The formats demand a zone, which the model would have to invent.
            ending = "" if zone else f"{ZONE}?"
            written = _with_pattern({"type": "string"}, LOCAL_TIMES[core["type"]] + ending)
        if core["type"] == "timedelta" and written.get("type") == "string":
            written = _with_pattern({"type": "string"}, _TIMEDELTA)
        for keyword in (*_BOUNDS, "now_op"):
            if keyword in core:
                written = _with_gap(written, keyword, "no grammar compares times")
        if isinstance(zone, int) or written.get("type") != "string":
            written = _with_gap(written, "validator", "the class checks more of this time")
        return written

    def _uuid(self, core: Any, written: _Json) -> _Json:
        if (version := core.get("version")) is None:
            return written
        return _with_pattern(written, f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB].*")

    def _dict(self, core: Any, written: _Json) -> _Json:
        keys = core.get("keys_schema", {"type": "any"})
        keys = self._definitions.get(keys.get("schema_ref"), keys)
        if keys["type"] == "int" and not keys.keys() & {*_BOUNDS, "multiple_of"}:
            values = written.get("additionalProperties", True)
            written = written | {"patternProperties": {f"^{_INTEGER}$": values}}
        elif keys.get("sub_type") == "int":  # an IntEnum, whose members a key spells as text
            written = written | {"propertyNames": {"enum": [str(m.value) for m in keys["members"]]}}
        elif keys["type"] not in ("any", "str") and "propertyNames" not in written:
            written = _with_gap(written, "propertyNames", "the class parses each key")
        return (
            written | {"additionalProperties": False} if "patternProperties" in written else written
        )

    def _fields(self, core: Any, written: _Json) -> _Json:
        fields = core["fields"]
        fields = list(fields.values() if isinstance(fields, dict) else fields)
        aliases = [field["validation_alias"] for field in fields if "validation_alias" in field]
        required = [f for f in fields if self.field_is_required(f, core.get("total", True))]
        if len(written.get("required", ())) < len(required):
            written = _with_gap(written, "required", "a required field is not in the JSON schema")
        if not all(map(_is_plain_key, aliases)):
            written = _with_gap(written, "properties", "a field is read from a path of keys")
        if aliases or len(written.get("properties", ())) < len(fields):
            # An additional key could be another name of a field, which the class would then check.
            written = written | {"additionalProperties": False}
        return written

    def _class(self, core: Any, written: _Json) -> _Json:
        if getattr(core["cls"], "model_config", {}).get("json_schema_extra"):
            written = self._with_overrides_listed(written)
        hook = getattr(core["cls"], "model_post_init", BaseModel.model_post_init)
        own_hook = core.get("post_init") and (
            core["type"] == "dataclass" or not hook.__module__.startswith("pydantic.")
        )
        if own_hook or core.get("custom_init"):
            return _with_gap(written, "validator", "the class runs its own code when it is made")
        return written

    def _tagged_union(self, core: Any, written: _Json) -> _Json:
        if "discriminator" in written:
            return written
        return _with_gap(written, "discriminator", "a function chooses the member")


_RULES: dict[str, Callable[[_StrictGenerator, Any, _Json], _Json]] = {
    "str": _StrictGenerator._str,
    "float": _StrictGenerator._float,
    "decimal": _StrictGenerator._decimal,
    "uuid": _StrictGenerator._uuid,
    "tagged-union": _StrictGenerator._tagged_union,
    **dict.fromkeys(("date", "time", "datetime", "timedelta"), _StrictGenerator._temporal),
    **dict.fromkeys(("dict", "frozendict", "ordered-dict"), _StrictGenerator._dict),
    **dict.fromkeys(("model-fields", "typed-dict", "dataclass-args"), _StrictGenerator._fields),
    **dict.fromkeys(("model", "dataclass"), _StrictGenerator._class),
}


def _is_plain_key(alias: Any) -> bool:
    """An alias is a key, a path, or a list of paths to choose from."""
    return isinstance(alias, str) or any(
        isinstance(path, list) and len(path) == 1 for path in alias
    )


def _finite(number: _Json) -> _Json:
    """1e999 is a JSON number, and is read as infinity."""
    lower = {} if number.keys() & {"minimum", "exclusiveMinimum"} else {"minimum": -_LARGE}
    upper = {} if number.keys() & {"maximum", "exclusiveMaximum"} else {"maximum": _LARGE}
    return number | lower | upper


def _decimal_pattern(digits: int | None, places: int | None) -> str:
    def fraction(most: int | None) -> str:
        return "" if most == 0 else rf"(?:\.[0-9]{{1,{most or ''}}})?"

    if digits is None:
        return _INTEGER + fraction(places)
    wholes = range(1, digits - (places or 0) + 1)
    most = digits if places is None else places
    forms = [f"[1-9][0-9]{{{n - 1}}}{fraction(min(most, digits - n))}" for n in wholes]
    below_one = f"0{fraction(most)}" if wholes else rf"0\.[0-9]{{0,{most - 1}}}[1-9]"
    return f"-?(?:{'|'.join([below_one, *forms])})"
