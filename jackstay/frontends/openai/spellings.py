"""Every way to spell a guide: OpenAI's, vLLM's, SGLang's, trtllm-serve's and llama.cpp's."""

from typing import Literal, NamedTuple

from pydantic import Field

from jackstay.frontends.openai.fields import FieldError, Fields, JsonText, as_json
from jackstay.guides.files import grammar_kind

_ANY_OBJECT = '{"type": "object"}'


class WireGuide(NamedTuple):
    """A guide as Triton takes it. It is checked and compiled there, not in this process."""

    kind: str
    source: str

    def as_inputs(self) -> dict[str, str]:
        return {"guided_decoding_guide_type": self.kind, "guided_decoding_guide": self.source}


class NamedSchema(Fields):
    harmless = frozenset({"name", "description", "strict"})

    schema_: JsonText = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf"]
    json_schema: NamedSchema | None = None
    schema_: JsonText | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None


class StructuredOutputs(Fields):
    harmless = frozenset({"disable_any_whitespace"})  # Fixed whitespace fits either setting.
    only_as = dict.fromkeys(
        ("json_object", "disable_additional_properties", "disable_fallback"), False
    )

    json_: JsonText | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GuideFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: JsonText | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    guided_decoding_guide_type: str | None = None
    guided_decoding_guide: str | None = None

    def guide(self) -> WireGuide | None:
        spelled = {
            "response_format": _read_format(self.response_format),
            "guided_json": _guide("json_schema", self.guided_json),
            "guided_regex": _guide("regex", self.guided_regex),
            "guided_choice": _choice(self.guided_choice),
            "guided_grammar": _grammar(self.guided_grammar),
            "json_schema": _guide("json_schema", self.json_schema),
            "regex": _guide("regex", self.regex),
            "ebnf": _guide("ebnf_grammar", self.ebnf),
            "grammar": _grammar(self.grammar),
            "structured_outputs": _read_vllm(self.structured_outputs),
            "guided_decoding_guide": self._as_for_triton(),
        }
        return _only_one(spelled)

    def _as_for_triton(self) -> WireGuide | None:
        kind, source = self.guided_decoding_guide_type, self.guided_decoding_guide
        if kind is None and source is not None:
            raise FieldError("guided_decoding_guide", "needs a guided_decoding_guide_type")
        return None if kind is None else WireGuide(kind, source or "")


def _read_format(format_: ResponseFormat | None) -> WireGuide | None:
    if format_ is None:
        return None
    named = format_.json_schema
    spelled = {
        "json_schema": _guide("json_schema", named.schema_ if named else None),
        "schema": _guide("json_schema", format_.schema_),
        "regex": _guide("regex", format_.regex),
        "ebnf": _guide("ebnf_grammar", format_.ebnf),
    }
    takes = _KEYS_OF_FORMAT[format_.type]
    for key, guide in spelled.items():
        if guide and key not in takes:
            raise FieldError(f"response_format.{key}", f"does not go with type {format_.type!r}")
    if guide := _only_one(spelled, "response_format."):
        return guide
    if format_.type == "json_object":
        return WireGuide("json_schema", _ANY_OBJECT)
    if takes:
        raise FieldError(f"response_format.{takes[0]}", f"type {format_.type!r} needs this field")
    return None


_KEYS_OF_FORMAT: dict[str, tuple[str, ...]] = {
    "text": (),
    "json_object": ("schema",),
    "json_schema": ("json_schema", "schema"),
    "json": ("schema",),
    "regex": ("regex",),
    "ebnf": ("ebnf",),
}


def _read_vllm(outputs: StructuredOutputs | None) -> WireGuide | None:
    if outputs is None:
        return None
    spelled = {
        "json": _guide("json_schema", outputs.json_),
        "json_object": _guide("json_schema", _ANY_OBJECT if outputs.json_object else None),
        "regex": _guide("regex", outputs.regex),
        "choice": _choice(outputs.choice),
        "grammar": _grammar(outputs.grammar),
    }
    if guide := _only_one(spelled, "structured_outputs."):
        return guide
    raise FieldError("structured_outputs", f"needs one of {', '.join(spelled)}")


def _only_one(spelled: dict[str, WireGuide | None], parent: str = "") -> WireGuide | None:
    given = [(parent + key, guide) for key, guide in spelled.items() if guide]
    for field, guide in given[1:]:
        # Clients that serve several kinds of server send one guide under several names.
        if guide != given[0][1]:
            raise FieldError(field, f"a request takes one guide, and {given[0][0]} gives another")
    return given[0][1] if given else None


def _guide(kind: str, source: str | None) -> WireGuide | None:
    return None if source is None else WireGuide(kind, source)


def _choice(options: list[str] | None) -> WireGuide | None:
    return None if options is None else WireGuide("choice", as_json(options))


def _grammar(source: str | None) -> WireGuide | None:
    return None if source is None else WireGuide(grammar_kind(source), source)
