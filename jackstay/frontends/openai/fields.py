"""How every object of a request body is read: nothing that would change the reply is ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json, to_json

from jackstay.errors import JackstayError, RequestError


class FieldError(RequestError):
    """A request error that one field is to blame for: `param` in OpenAI's error object."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field

    @classmethod
    def explain(cls, error: ValidationError) -> Self:
        first = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
        field = path.removeprefix(".") or "body"
        problem = _PLAINER.get(first["type"], first["msg"].removeprefix("Value error, "))
        return cls(field, problem)


def error_object(error: JackstayError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if error.http_status < 500 else "server_error",
            "param": error.field if isinstance(error, FieldError) else None,
            "code": error.code,
        }
    }


_PLAINER = {
    "extra_forbidden": "this field is unknown or not supported",
    "missing": "this field is required",
    "model_type": "must be a JSON object",
    "dict_type": "must be a JSON object",
}


class Fields(BaseModel):
    """A JSON object in which null means absent and an unknown key is refused."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Keys that SDKs send and that ask nothing of the reply."""
    only_as: ClassVar[Mapping[str, object]] = {}
    """Keys that are not supported, with the one value that asks for what happens anyway."""
    lacks: ClassVar[Mapping[str, str]] = {}
    """Keys that are not supported, with what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {
            key: value
            for key, value in data.items()
            if value is not None and key not in cls.harmless and not cls._is_usual(key, value)
        }
        for key in data.keys() & cls.lacks.keys():
            raise FieldError(key, f"this field is not supported; {cls.lacks[key]}")
        return data

    @classmethod
    def _is_usual(cls, key: str, value: object) -> bool:
        usual = cls.only_as.get(key)
        return type(value) is type(usual) and value == usual  # `logprobs: 0` is not `false`.

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body, allow_inf_nan=False))
        except ValidationError as error:
            raise FieldError.explain(error) from None
        except ValueError as error:
            raise FieldError("body", f"not valid JSON: {error}") from None


def as_json(value: object) -> str:
    return to_json(value).decode()


Strings = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
"""One string, or a list of them."""

JsonText = Annotated[
    str, BeforeValidator(lambda value: value if isinstance(value, str) else as_json(value))
]
"""A JSON value, sent as itself or as a string that holds it."""
