"""How each OpenAI-compatible server spells a request. What it cannot be told is refused by name."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jackstay.client.transports.triton import input_values
from jackstay.errors import GuideError, RequestError
from jackstay.guides import Guide
from jackstay.types import Request, SamplingParams

Body = dict[str, Any]


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_STANDARD_NAMES = {
    "text_input": "prompt",
    "stop_words": "stop",
    "num_return_sequences": "n",
    **_same("messages max_tokens stream seed temperature top_p top_k min_p"),
    **_same("presence_penalty frequency_penalty logit_bias"),
}
_HANDLED_HERE = {
    "guided_decoding_guide_type",
    "guided_decoding_guide",
    "extra_properties",
    "reply_prefix",
    "tools",
    "tool_choice",
    "allowed_tools",
    "parallel_tool_calls",
    "timeout_s",
    "allow_truncation",
    "return_num_input_tokens",
    "return_num_output_tokens",
}


@dataclass(frozen=True)
class Dialect:
    name: str
    spell_guide: Callable[[Guide], Body | None]
    """None for a kind of guide that the server lacks."""
    extra_names: dict[str, str]
    """From the fields of a `Request` to this server's fields, beyond the standard ones."""
    default_max_tokens: int | None = None
    """For `/completions`, where leaving it out means 16. None asks for the rest of the context."""

    @property
    def names(self) -> dict[str, str]:
        return _STANDARD_NAMES | self.extra_names

    def write_body(self, request: Request, guide: Guide | None) -> Body:
        names = self.names
        # A sampling setting of 0 is off, which other servers say by leaving it out.
        values = dict(request.sampling) | {
            name: value
            for name, value in input_values(request).items()
            if value is not False and name not in SamplingParams.__annotations__
        }
        if unsupported := values.keys() - names.keys() - _HANDLED_HERE:
            raise RequestError(f"{self.name} does not take {', '.join(sorted(unsupported))}")
        body: Body = {names[name]: value for name, value in values.items() if name in names}
        body.setdefault("temperature", 0)
        if request.messages is None:
            body.setdefault("max_tokens", self.default_max_tokens)
        else:
            body["messages"] = json.loads(request.messages)
        if request.reply_prefix:
            if request.messages is None:
                raise RequestError("reply_prefix goes with chat messages")
            body["messages"].append({"role": "assistant", "content": request.reply_prefix})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if request.tools:
            body |= _spell_tools(request)
        if request.return_log_probs:
            body["return_logprob_details"] = True
            if request.messages is None:
                body["logprobs"] = body.pop("top_logprobs", 0)
        if request.stream:
            body["stream_options"] = {"include_usage": True}
        if "quote_source" not in names and _has_quotes(request, guide):
            raise GuideError(f"{self.name} cannot keep a quote to its source")
        if guide is None:
            return body
        if (spelling := self.spell_guide(guide)) is None:
            raise GuideError(f"{self.name} takes no guide of type {guide.kind}")
        return body | spelling


class _LlamaCpp(Dialect):
    def write_body(self, request: Request, guide: Guide | None) -> Body:
        if not request.reply_prefix:
            return super().write_body(request, guide)
        # It repeats the prefix in a whole reply, though not in a stream, and fails on a schema.
        body = super().write_body(request.model_copy(update={"stream": True}), guide)
        if guide and body.pop("json_schema", None) is not None:
            body["grammar"] = _as_gbnf(guide)
        return body


def _spell_tools(request: Request) -> Body:
    body = {"tools": json.loads(request.tools or "[]"), "tool_choice": request.tool_choice}
    if request.allowed_tools:  # The client only ever names one.
        body["tool_choice"] = {"type": "function", "function": {"name": request.allowed_tools[0]}}
    if request.parallel_tool_calls is False:
        body["parallel_tool_calls"] = False
    return body


def _has_quotes(request: Request, guide: Guide | None) -> bool:
    """`tools` was written by `json.dumps`, so a format has only this spelling there."""
    return '"format": "quote"' in (request.tools or "") or bool(guide and guide.parsed.has_quotes)


def _response_format(guide: Guide) -> Body | None:
    """The part that every server shares. An object is one way to satisfy `json`."""
    if guide.kind == "json":
        return {"response_format": {"type": "json_object"}}
    if guide.kind != "json_schema":
        return None
    named = {"name": "reply", "schema": json.loads(guide.source)}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _as_regex(guide: Guide) -> str:
    if guide.kind == "regex":
        return guide.source
    # `re.escape` also escapes spaces and line ends, which not every engine can read.
    options = json.loads(guide.source)
    return "|".join(re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", option) for option in options)


@lru_cache(maxsize=64)
def _as_gbnf(guide: Guide) -> str:
    """Our EBNF for xgrammar is also GBNF. A user's may not be: GBNF has no `_` in names."""
    return guide.parsed.translate("xgrammar").grammar


def _jackstay(guide: Guide) -> Body:
    return {"guided_decoding_guide_type": guide.kind, "guided_decoding_guide": guide.source}


def _vllm(guide: Guide) -> Body | None:
    keys = {"regex": "regex", "choice": "choice", "ebnf_grammar": "grammar", "lark": "grammar"}
    if (key := keys.get(guide.kind)) is None:
        return _response_format(guide)
    value = json.loads(guide.source) if key == "choice" else guide.source
    # 0.12 renamed these. Either side of it ignores the other's spelling.
    return {"structured_outputs": {key: value}, f"guided_{key}": value}


def _sglang(guide: Guide) -> Body | None:
    if guide.kind in ("regex", "choice"):
        return {"regex": _as_regex(guide)}
    return {"ebnf": guide.source} if guide.kind == "ebnf_grammar" else _response_format(guide)


def _trtllm(guide: Guide) -> Body | None:
    if guide.kind in ("regex", "choice"):
        return {"response_format": {"type": "regex", "regex": _as_regex(guide)}}
    if guide.kind == "ebnf_grammar":
        return {"response_format": {"type": "ebnf", "ebnf": guide.source}}
    if guide.kind == "json_schema":
        # 1.2 would take OpenAI's `{name, schema}` for the schema itself, which constrains nothing.
        return {"response_format": {"type": "json", "schema": json.loads(guide.source)}}
    return _response_format(guide)


def _llama_cpp(guide: Guide) -> Body | None:
    if guide.kind in ("regex", "choice", "ebnf_grammar"):
        return {"grammar": _as_gbnf(guide)}
    # Its `/completions` ignores `response_format`; this field works on both routes.
    if guide.kind == "json_schema":
        return {"json_schema": json.loads(guide.source)}
    return {"json_schema": {"type": "object"}} if guide.kind == "json" else None


_COMMON_EXTRAS = _same("repetition_penalty min_tokens")
_VLLM_EXTRAS = _COMMON_EXTRAS | _same("bad_words cache_salt")
_OUR_EXTRAS = _VLLM_EXTRAS | {name: name for name in SamplingParams.__annotations__}
_OUR_EXTRAS |= _same(
    "extra_properties grammar_engine describe_guide quote_source thinking_end thinking_budget "
    "timeout_s"
)
_OUR_EXTRAS |= {"return_log_probs": "logprobs"} | _same("top_logprobs score_options")

BY_OWNER = {
    "jackstay": Dialect("jackstay's OpenAI API", _jackstay, _OUR_EXTRAS),
    "vllm": Dialect("vLLM", _vllm, _VLLM_EXTRAS),
    "sglang": Dialect("SGLang", _sglang, _COMMON_EXTRAS, default_max_tokens=1024),
    "tensorrt_llm": Dialect("trtllm-serve", _trtllm, _COMMON_EXTRAS, default_max_tokens=1024),
    "llamacpp": _LlamaCpp("llama.cpp", _llama_cpp, {"repetition_penalty": "repeat_penalty"}),
}
"""By the `owned_by` of a server's `/v1/models`."""
UNKNOWN = Dialect(
    "this server", _vllm, _COMMON_EXTRAS | _same("bad_words"), default_max_tokens=1024
)
"""Gateways hide their owner, and most pass vLLM's fields on."""
