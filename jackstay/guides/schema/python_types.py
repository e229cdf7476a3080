"""The schema of a Python type, as wide as what Pydantic accepts for it."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from jackstay.errors import GuideError


class _Generator(GenerateJsonSchema):
    """Pydantic's own `date-time` and `time` demand a zone, which the model would make up."""

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return _describe_time("date-time", schema.get("tz_constraint"))

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        return _describe_time("time", schema.get("tz_constraint"))


def _describe_time(name: str, zone: str | int | None) -> JsonSchemaValue:
    if zone is None:
        return {"type": "string", "anyOf": [{"format": f"{name}-local"}, {"format": name}]}
    return {"type": "string", "format": f"{name}-local" if zone == "naive" else name}


def describe_type(wanted: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(wanted).json_schema(schema_generator=_Generator)
    except (PydanticUserError, TypeError, AttributeError) as error:
        raise GuideError(f"{wanted!r} is neither a schema nor a type with one: {error}") from None
