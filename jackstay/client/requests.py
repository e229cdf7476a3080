"""From a caller's prompt and options to a `types.Request`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from jackstay.client.tools import Tool, tool_inputs
from jackstay.errors import RequestError
from jackstay.guides import Guide
from jackstay.types import Request, SamplingParams

Prompt = str | Sequence[Mapping[str, Any]]
"""What the user says, or chat messages such as `{"role": "user", "content": "Hello"}`."""


class Options(SamplingParams, total=False):
    """How to generate, beside the `SamplingParams`. The command line has a flag for each.

    Attributes:
        system: A system message to put before the prompt.
        raw: Send the prompt as it is, without the model's chat template.
        reply_prefix: How the assistant's turn begins. The reply and its guide go on from there.
        max_tokens: The most tokens to generate. Default: the rest of the context, up to the
            server's limit of 4,096.
        stop: Text that ends the reply and is left out of it.
        bad_words: Text that the reply must not hold.
        describe_guide: Tell the model about the guide in the prompt.
        quote_source: The text that quotes come from. Default: the last user message, or the raw
            prompt.
        thinking_end: Let the model write freely up to this marker before its answer.
        thinking_budget: The most tokens to spend on thinking.
        grammar_engine: llguidance or xgrammar. Default: the server chooses.
        logprobs: Ask for the tokens' log-probabilities, and so for the reply's confidence.
        top_logprobs: With them, this many of the likeliest tokens at each place.
        cache_salt: A secret. Only requests with the same one share the prefix cache. Default: a
            random one for each client.
        timeout_s: Give up on a request after this many seconds.
    """

    system: str
    raw: bool
    reply_prefix: str
    max_tokens: int
    stop: list[str] | str
    bad_words: list[str] | str
    describe_guide: bool
    quote_source: str
    thinking_end: str
    thinking_budget: int
    grammar_engine: str
    logprobs: bool
    top_logprobs: int
    cache_salt: str
    timeout_s: float


class ToolOptions(Options, total=False):
    """`Options` for a reply that may call tools.

    Attributes:
        tools: Typed functions, Pydantic models, or dicts in OpenAI's shape.
        tool_choice: "auto" (the default), "required", "none" or a function's name.
        parallel_tool_calls: False allows one call at most.
    """

    tools: Sequence[Tool]
    tool_choice: str
    parallel_tool_calls: bool


def build_request(prompt: Prompt, guide: Guide | None, options: Options, **more: Any) -> Request:
    """`more` are further fields of the request."""
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        raise RequestError(f"unknown option: {', '.join(sorted(unknown))}")
    inputs: dict[str, Any] = {**options, **more}
    inputs |= _prompt_inputs(prompt, inputs.pop("system", None), inputs.pop("raw", False))
    if inputs.pop("logprobs", False) or inputs.get("top_logprobs"):
        inputs["return_log_probs"] = True
    if tools := inputs.pop("tools", None):
        inputs |= tool_inputs(tools, inputs.get("tool_choice") or "auto")
    inputs["stop_words"] = _as_list(inputs.pop("stop", None))
    inputs["bad_words"] = _as_list(inputs.get("bad_words"))
    if guide is not None:
        inputs["guided_decoding_guide_type"] = guide.kind
        inputs["guided_decoding_guide"] = guide.source or None
        inputs["extra_properties"] = guide.extra_properties or None
        inputs.setdefault("quote_source", guide.quote_source)
    return checked_request(inputs)


def checked_request(inputs: dict[str, Any]) -> Request:
    try:
        return Request.model_validate(inputs)
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise RequestError("; ".join(problems)) from None


def as_messages(prompt: Prompt) -> list[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    is_chat = isinstance(prompt, Sequence) and all(isinstance(turn, Mapping) for turn in prompt)
    if not is_chat:
        raise RequestError("a prompt is a string or a list of chat messages; see generate_many")
    return list(prompt)


def _prompt_inputs(prompt: Prompt, system: str | None, raw: bool) -> dict[str, Any]:
    if raw:
        if system is not None or not isinstance(prompt, str):
            raise RequestError("a raw prompt is one string, with no system or chat messages")
        return {"text_input": prompt}
    messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    messages += as_messages(prompt)
    try:
        return {"messages": json.dumps(messages, ensure_ascii=False)}
    except TypeError as error:
        raise RequestError(f"messages: {error}") from None


def _as_list(words: list[str] | str | None) -> list[str] | None:
    return [words] if isinstance(words, str) else words
