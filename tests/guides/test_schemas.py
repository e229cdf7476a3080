"""Each rewrite, on both engines: the masks allow the good values and refuse the bad ones."""

import json
import random
from datetime import datetime, time
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, AwareDatetime, BaseModel, Field, NaiveDatetime

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides import Guide
from jackstay.guides.schema.formats import KNOWN_FORMATS
from tests.guides.decoding import decode

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


EXACT = {
    "oneOf with a tag": (
        {"oneOf": [record("k", k={"const": 1}, a=INTEGER), record("k", k={"const": 2}, a=STRING)]},
        [{"k": 1, "a": 5}, {"k": 2, "a": "x"}],
        [{"k": 1, "a": "x"}, {"k": 3}],
    ),
    "oneOf that overlaps": (
        {**record(a=INTEGER, b=INTEGER), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf of number and integer": ({"oneOf": [{"type": "number"}, INTEGER]}, [1.5], [1, 1.0]),
    "allOf": (
        {"allOf": [record("a", a={"minimum": 2}), record(a={**INTEGER, "maximum": 4}, b=STRING)]},
        [{"a": 2}, {"a": 4, "b": ""}],
        [{"a": 1}, {"a": 5}, {"b": ""}],
    ),
    "keywords beside anyOf": (
        {**STRING, "maxLength": 2, "anyOf": [{"pattern": "^a"}, {"pattern": "b$"}]},
        ["ax", "xb"],
        ["axx", "xx"],
    ),
    "keywords beside $ref": (
        {"$ref": "#/$defs/n", "minimum": 3, "$defs": {"n": INTEGER}},
        [3],
        [2],
    ),
    "draft 7 ignores them": (
        {"$schema": DRAFT_7, **record(a={"$ref": "#/definitions/n", "minimum": 3})}
        | {"definitions": {"n": INTEGER}},
        [{"a": 2}],
        [{"a": ""}],
    ),
    "required without properties": (
        {"type": "object", "required": ["a"]},
        [{"a": [1]}],
        [{"b": 1}],
    ),
    "draft 4 bounds": (
        {"$schema": DRAFT_4, "type": "number", "minimum": 1, "exclusiveMinimum": True},
        [1.01, 2e16],
        [1, 1.0, 0.5],
    ),
    "an old tuple without $schema": (
        {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        [[], [1, "a"]],
        [["a"], [1, "a", 2]],
    ),
    "a draft 4 bound beside a newer keyword": (
        {"$schema": DRAFT_7, **record(a={"const": 1}, b={"minimum": 0, "exclusiveMinimum": True})},
        [{"a": 1, "b": 1}],
        [{"a": 2}, {"b": 0}],
    ),
    "malformed annotations beside newer keywords": (
        {"prefixItems": [{"const": 1, "examples": {"one": 1}}], "description": None},
        [[1]],
        [[2]],
    ),
    "anchors and escaped pointers": (
        record(a={"$ref": "#it"}, b={"$ref": "#/$defs/x~1y%20z"})
        | {"$defs": {"n": {"$anchor": "it", **INTEGER}, "x/y z": STRING}},
        [{"a": 1, "b": ""}],
        [{"a": ""}, {"b": 1}],
    ),
    "a part with its own $id": (
        record(a={"$id": "urn:part", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}})
        | {"$defs": {"n": STRING}},
        [{"a": 1}],
        [{"a": ""}],
    ),
    "a bundle whose parts kept their id": (
        {"$schema": DRAFT_4, **record(a={"$ref": "#/definitions/part"})}
        | {
            "definitions": {"n": INTEGER, "part": {"id": "p", "items": {"$ref": "#/definitions/n"}}}
        },
        [{"a": [1]}],
        [{"a": [""]}],
    ),
    "a part of a metaschema": (
        record(a={"$ref": f"{DRAFT_4}/properties/maxLength"}),
        [{"a": 0}],
        [{"a": -1}],
    ),
    "recursion": (record(next={"$ref": "#"}), [{"next": {"next": {}}}], [{"next": {"next": 1}}]),
    "not": ({**STRING, "not": {"enum": ["a", "ab"]}}, ["", "abc", "b"], ["a", "ab"]),
    "if": (
        record("k", k={"type": "boolean"}, n=INTEGER)
        | {"if": record(k={"const": True}), "then": {"required": ["n"]}, "else": record(n=False)},
        [{"k": True, "n": 1}, {"k": False}],
        [{"k": True}, {"k": False, "n": 1}],
    ),
    "dependencies": (
        {"$schema": DRAFT_7, **record(a=INTEGER, b=INTEGER), "dependencies": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "patternProperties": (
        record(xa={"minimum": 5})
        | {"patternProperties": {"^x": INTEGER}, "additionalProperties": STRING},
        [{"xa": 5, "xb": 1, "y": ""}],
        [{"xa": 4}, {"xa": ""}, {"xb": ""}, {"y": 1}],
    ),
    "a key pattern with loose escapes": (
        {"patternProperties": {r"^[\w-.]+\_$": INTEGER}},
        [{"a-_": 1, "b": ""}],
        [{"a-_": ""}],
    ),
    "propertyNames": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "counted members": (
        {
            **record(a={}, b={}),
            "additionalProperties": False,
            "minProperties": 1,
            "maxProperties": 1,
        },
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "uniqueItems of an enum": (
        {"items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
        [[], ["b", 1, "a"]],
        [["a", "b", "a"]],
    ),
    "contains": ({"contains": STRING}, [[1, "a", 2]], [[], [1]]),
    "multipleOf": ({"type": "number", "multipleOf": 0.25}, [-0.75, 3, 1.5], [0.3, 1.125]),
    "a lookahead that opens a pattern": (
        {**STRING, "pattern": r"^(?=.*\d)(?!x)\w{2,4}$"},
        ["a1", "1x"],
        ["ab", "x1"],
    ),
    "lengths count characters": (
        {**STRING, "minLength": 2, "maxLength": 2},
        ["😀é", '"\n', "\x01\\"],
        ["😀", "a\nb"],
    ),
    "enum beside other keywords": (
        {"enum": ["a", "bb", 1, True, [1], {"a": None}], "minLength": 2, "minimum": 2},
        ["bb", True, [1], {"a": None}],
        ["a", 1, [True], {}],
    ),
    "nullable": (
        record(a={**STRING, "nullable": True}, b={**STRING, "enum": ["x"], "x-nullable": True}),
        [{"a": None, "b": None}, {"a": "", "b": "x"}],
        [{"a": 1}, {"b": "y"}],
    ),
    "nullable beside references, and references into it": (
        record(
            a={"allOf": [record(n=INTEGER)], "nullable": True},
            b={"$ref": "#/properties/a/allOf/0/properties/n", "nullable": True},
            c={"$ref": "#/properties/a/allOf/0", "nullable": False},
        )
        | {"$schema": DRAFT_7},
        [{"a": None, "b": None}, {"a": {"n": 1}, "b": 1, "c": {}}],
        [{"a": 1}, {"b": ""}, {"c": None}],
    ),
    "unevaluatedProperties over allOf and oneOf": (
        {
            "unevaluatedProperties": False,
            "allOf": [record(a=INTEGER)],
            "oneOf": [
                record("k", k={"const": 1}, x=INTEGER),
                record("k", k={"const": 2}, y=STRING),
            ],
        },
        [{"k": 1, "x": 1, "a": 1}, {"k": 2, "y": ""}],
        [{"k": 1, "y": ""}, {"k": 2, "z": 1}],
    ),
    "unevaluatedProperties does not see its cousins": (
        {"allOf": [record(a=INTEGER), {"unevaluatedProperties": STRING}]},
        [{"b": ""}],
        [{"a": 1}],
    ),
    "unevaluatedProperties inside another": (
        {"allOf": [{"unevaluatedProperties": INTEGER}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": ""}],
    ),
    "a keyword as a key": (record(type=INTEGER, pattern=STRING), [{"type": 1}], [{"pattern": 1}]),
    "dates": ({"format": "date", "$schema": DRAFT_4}, ["2024-02-29"], ["2023-02-29", "2024-04-31"]),
}


def spell(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(("schema", "good", "bad"), EXACT.values(), ids=EXACT)
def test_the_masks_enforce(compiler, engine, schema, good, bad):
    compiled = compiler.compile(Guide.json_schema(schema, extra_properties=True), engine)
    assert compiled.is_exact
    for value, expected in [*((each, True) for each in good), *((each, False) for each in bad)]:
        assert compiled.allows(spell(value)) == expected, value
        assert compiled.guide.matches(spell(value)) == expected, value


@pytest.mark.parametrize(
    ("schema", "keyword", "bad"),
    [
        ({"items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 1]),
        ({"pattern": "(?<!a)b"}, "pattern", "ab"),
        ({"pattern": r"^(\S+\s+){0,99}\S+$", "maxLength": 5000}, "maxLength", "a" * 5001),
        ({"format": "regex"}, "format", "("),
        ({"multipleOf": 99991}, "multipleOf", 5),
        ({"contains": INTEGER, "maxContains": 1}, "maxContains", [1, 2]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_check_names_what_the_masks_leave_out(compiler, engine, schema, keyword, bad):
    compiled = compiler.compile(Guide.json_schema(record(a=schema)), engine)
    assert compiled.unmasked == ((keyword, "#/properties/a"),)
    assert compiled.allows(spell({"a": bad}))
    with pytest.raises(CheckFailedError, match=f"`{keyword}` at #/a"):
        compiled.guide.check(spell({"a": bad}))


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [record("a", a=INTEGER), record("b", b=STRING)]},
        {"if": record(a=INTEGER, b=STRING)},
        {"anyOf": [record(a=INTEGER), {"patternProperties": {"^b": STRING}}]},
        {**record(a=INTEGER), "dependentSchemas": {"a": record(b=STRING)}},
    ],
)
def test_every_branch_that_fits_evaluates_keys(compiler, engine, schema):
    compiled = compiler.compile(
        Guide.json_schema(schema | {"unevaluatedProperties": False}), engine
    )
    assert compiled.guide.matches('{"a": 1, "b": ""}')
    assert compiled.allows('{"a": 1, "b": ""}')
    assert not compiled.allows('{"a": 1, "c": ""}')
    assert compiled.unmasked == (("unevaluatedProperties", "#"),)


def test_a_dynamic_reference_may_lead_to_an_outer_anchor(compiler):
    inner = {"$id": "urn:list", "items": {"$dynamicRef": "#item"}}
    inner["$defs"] = {"item": {"$dynamicAnchor": "item", **STRING}}
    schema = {"$id": "urn:outer", "$ref": "urn:list"}
    schema["$defs"] = {"list": inner, "item": {"$dynamicAnchor": "item", **INTEGER}}
    compiled = compiler.compile(Guide.json_schema(schema))
    assert compiled.guide.matches("[1]")
    assert compiled.allows("[1]")


def test_each_place_of_a_loose_keyword_is_named(compiler):
    loose = {**INTEGER, "multipleOf": 99991}
    compiled = compiler.compile(Guide.json_schema(record(a=loose, b=loose)))
    assert [place for _, place in compiled.unmasked] == ["#/properties/a", "#/properties/b"]


def test_by_default_no_key_is_invented_and_required_keys_keep_their_order(compiler, engine):
    schema = record("ab", a=INTEGER, b=INTEGER)
    plain = compiler.compile(Guide.json_schema(schema), engine)
    wide = compiler.compile(Guide.json_schema(schema, extra_properties=True), engine)
    assert plain.allows('{"a": 1, "b": 2}')
    for text in ('{"a": 1, "b": 2, "c": 3}', '{"c": 3, "b": 2, "a": 1}'):
        assert wide.allows(text)
        assert not plain.allows(text)
    for text in ('{"a":1, "b": 2}', '{"a": 1,\n"b": 2}', ' {"a": 1, "b": 2}', '{"a": 1, "a": 2}'):
        assert not wide.allows(text)


def test_keys_that_the_schema_speaks_of_are_allowed_by_default(compiler):
    open_record = {**record(a=STRING), "additionalProperties": INTEGER}
    for schema in ({"type": "object"}, record(), open_record):
        assert compiler.compile(Guide.json_schema(schema)).allows('{"z": 1}')


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(BaseModel):
    kind: Literal["cat"]
    chip: UUID4
    size: Size = Field(Size.SMALL, description="How big")


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: dict[Size, Annotated[int, Field(gt=0, lt=10)]]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    place: tuple[bool, Annotated[str, Field(max_length=3)]]
    sizes: set[Size]
    neighbour: "Home | None" = None


def test_every_reply_for_a_pydantic_model_loads(compiler, engine):
    compiled = compiler.compile(Guide.json_schema(Home), engine)
    assert compiled.is_exact
    replies = [decode(compiled, random.Random(seed), max_steps=400) for seed in range(10)]
    assert len([Home.model_validate_json(reply) for reply in replies if reply]) > 5


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        (datetime, ["2024-05-01T09:30:00", "2024-05-01T09:30:00+02:00"], ["2024-05-32T09:30:00"]),
        (NaiveDatetime, ["2024-05-01T09:30:00.5"], ["2024-05-01T09:30:00Z"]),
        (AwareDatetime, ["2024-05-01T09:30:00Z"], ["2024-05-01T09:30:00"]),
        (time, ["09:30:00", "09:30:00Z"], ["24:00:00"]),
        ({**STRING, "format": "date-time"}, ["2024-05-01T09:30:00Z"], ["2024-05-01T09:30:00"]),
    ],
)
def test_a_time_needs_a_zone_only_if_its_type_does(compiler, engine, wanted, good, bad):
    compiled = compiler.compile(Guide.json_schema(wanted), engine)
    for value in good + bad:
        assert compiled.allows(spell(value)) == (value in good)
        assert compiled.guide.matches(spell(value)) == (value in good)


@pytest.mark.parametrize("name", sorted(KNOWN_FORMATS.keys() - {"regex", "quote"}))
def test_the_masks_of_a_format_give_only_valid_values(compiler, name):
    compiled = compiler.compile(Guide.json_schema({**STRING, "format": name}))
    replies = list(filter(None, (decode(compiled, random.Random(seed)) for seed in range(40))))
    assert replies
    assert [reply for reply in replies if not compiled.guide.matches(reply)] == []


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (False, "#"),
        (record("a", a=record("b", b={"enum": []})), "#/properties/a/properties/b"),
        (record("a", a={**STRING, "minLength": 3, "maxLength": 2}), "#/properties/a"),
        (record("a", a={**STRING, "pattern": "^(ab)+$", "maxLength": 1}), "#/properties/a"),
        ({"type": "array", "minItems": 1, "items": {"allOf": [STRING, INTEGER]}}, "#/items"),
        ({"type": "array", "minItems": 3, "items": {"enum": [1, 2]}, "uniqueItems": True}, "#"),
        ({**INTEGER, "minimum": 1, "maximum": 6, "multipleOf": 7}, "#"),
        ({**record("a"), "additionalProperties": False}, "#/additionalProperties"),
        (record("a", a={"$ref": "#"}), "#"),
        ({"oneOf": [STRING, STRING]}, "#"),
        ({"$ref": "#"}, "#"),
    ],
)
def test_an_unsatisfiable_schema_is_refused_by_place(compiler, engine, schema, place):
    with pytest.raises(GuideError) as raised:
        compiler.compile(Guide.json_schema(schema), engine)
    assert str(raised.value) == f"no value fits the schema at {place}"


def test_an_impossible_optional_key_is_never_started(compiler, engine):
    compiled = compiler.compile(Guide.json_schema(record(a={"enum": []}, b=INTEGER)), engine)
    assert compiled.find_mismatch('{"a": 1}') == 2
