"""The bodies of /v1/chat/completions and /v1/completions, and the wire requests that they mean."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, ValidationError, model_validator

from jackstay import types
from jackstay.frontends.openai.fields import FieldError, Fields, Strings, as_json
from jackstay.frontends.openai.messages import Message, Tool, ToolChoice, for_template
from jackstay.frontends.openai.spellings import GuideFields

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
THINKING_END = "</think>"

_THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024, "high": 4096}


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})
    only_as = {"continuous_usage_stats": False}  # noqa: RUF012

    include_usage: bool = False


class Body(GuideFields, types.SamplingFields):
    """What both endpoints take. Ranges are checked by `types.Request`."""

    harmless = frozenset(
        {
            "cache_prompt",
            "metadata",
            "prediction",
            "prompt_cache_options",
            "prompt_cache_retention",
            "service_tier",
        }
    )
    only_as = {  # noqa: RUF012
        "best_of": 1,
        "echo": False,
        "include_stop_str_in_output": False,
        "logprobs": False,
        "max_tokens": -1,
        "modalities": ["text"],
        "n_predict": -1,
        "separate_reasoning": True,
        "skip_special_tokens": True,
        "stop_token_ids": [],
        "store": False,
        "stream_reasoning": True,
        "suffix": "",
        "top_logprobs": 0,
        "use_beam_search": False,
        "verbosity": "medium",
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "n_predict")
    )
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    stop: Strings | None = None
    bad_words: Strings | None = None
    ignore_eos: bool = False
    timeout_s: float | None = None

    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    extra_properties: bool | None = None
    describe_guide: bool | None = None
    grammar_engine: str | None = Field(
        None, validation_alias=AliasChoices("grammar_engine", "guided_decoding_backend")
    )
    thinking_end: str | None = None
    thinking_budget: int | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )

    @model_validator(mode="before")
    @classmethod
    def _respell_sampling(cls, data: Any) -> Any:
        """Where OpenAI, vLLM or llama.cpp spell a setting otherwise than `SamplingParams`."""
        if not isinstance(data, dict):
            return data
        data = {key: v for key, v in data.items() if not (key in ("top_k", "seed") and v == -1)}
        if "repeat_penalty" in data and data.get("repetition_penalty") is None:
            data["repetition_penalty"] = data.pop("repeat_penalty")
        if isinstance(seed := data.get("seed"), int) and -(2**63) <= seed < 0:
            data["seed"] = seed % 2**64
        if data.get("top_p") == 0:  # Here that means the best token alone, and to us "off".
            data["top_k"] = 1
        return data

    def _to_wire(self, **prompt: Any) -> types.Request:
        inputs = {name: getattr(self, name) for name in _SAME_ON_THE_WIRE & self.model_fields_set}
        if guide := self.guide():
            inputs.update(guide.as_inputs(), allow_truncation=True)
        if self.max_completion_tokens:
            inputs["max_tokens"] = self.max_completion_tokens
        if self.stop:
            inputs["stop_words"] = self.stop
        if self.ignore_eos:
            if guide:
                raise FieldError("ignore_eos", "cannot go with a guide, which ends the reply")
            inputs["end_id"] = -1
        if self.n > 1:
            inputs["num_return_sequences"] = self.n
        if self.grammar_engine == "guidance":
            inputs["grammar_engine"] = "llguidance"
        if any(names := [self.prompt_cache_key, self.safety_identifier, self.user]):
            inputs["cache_key"] = as_json(names)
        try:
            return types.Request(**{**prompt, **inputs})
        except ValidationError as error:
            raise FieldError.explain(error) from None


_SAME_ON_THE_WIRE = Body.model_fields.keys() & types.Request.model_fields.keys()


class CompletionBody(Body):
    prompt: Strings = Field(min_length=1)
    echo: bool = False

    def to_wire(self) -> list[types.Request]:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise FieldError("prompt", f"prompts times n may be at most {MAX_CHOICES}")
        echo = {"exclude_input_in_output": False} if self.echo else {}
        return [self._to_wire(text_input=prompt, **echo) for prompt in self.prompt]


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def to_wire(self) -> types.Request:
        inputs = self._conversation()
        if self.tools and self.tool_choice.type != "none":
            if self.ignore_eos:
                raise FieldError("ignore_eos", "cannot go with tools")
            inputs["tools"] = as_json([tool.model_dump(exclude_none=True) for tool in self.tools])
        return self._to_wire(**inputs, **self._thinking())

    def _thinking(self) -> dict[str, Any]:
        is_enabled = self.chat_template_kwargs.enable_thinking
        if is_enabled is False or self.reasoning_effort == "none":
            return {"thinking_budget": 0}
        if self.reasoning_effort is None:
            return {"thinking_end": THINKING_END} if is_enabled else {}
        budget = _THINKING_BUDGETS[self.reasoning_effort]
        if max_tokens := self.max_completion_tokens or self.max_tokens:
            budget = min(budget, max_tokens // 2)  # Leave room for an answer.
        return {"thinking_budget": budget}

    def _conversation(self) -> dict[str, Any]:
        turns = for_template(self.messages)
        if not self.continue_final_message:
            if not self.add_generation_prompt:
                raise FieldError("add_generation_prompt", "false needs continue_final_message")
            return {"messages": as_json(turns)}
        *earlier, last = turns
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            problem = "needs messages that end in an assistant's text, after some other message"
            raise FieldError("continue_final_message", problem)
        return {"messages": as_json(earlier), "reply_prefix": last["content"]}
