"""What every body that asks for a reply takes, and the request to the core that it means."""

from typing import Any

from pydantic import AliasChoices, Field, ValidationError, model_validator

from jackstay import types
from jackstay.frontends.openai.fields import FieldError, Fields, Strings, as_json
from jackstay.frontends.openai.spellings import GuideFields

MAX_CHOICES = 128

_HINTS_TO_OPENAI = (
    "metadata prediction prompt_cache_options prompt_cache_retention service_tier store verbosity"
)
_HINTS_TO_OTHERS = (
    "cache_prompt custom_labels data_parallel_rank media_io_kwargs mm_processor_kwargs priority "
    "request_id rid routed_dp_rank session_id spaces_between_special_tokens stream_interval "
    "stream_reasoning"
)
_EXTRA_OUTPUTS = (
    "return_cached_tokens_details return_hidden_states return_prompt_text return_routed_experts "
    "return_spec_tokens_details return_token_ids return_token_offsets"
)


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Fields):
    model: str | None = None


class Body(ModelBody, GuideFields, types.SamplingFields):
    """Ranges are checked by `types.Request`."""

    harmless = frozenset(f"{_HINTS_TO_OPENAI} {_HINTS_TO_OTHERS}".split())
    only_as = {  # noqa: RUF012
        **dict.fromkeys(_EXTRA_OUTPUTS.split(), False),
        "best_of": 1,
        "echo": False,
        "max_tokens": -1,
        "modalities": ["text"],
        "n_predict": -1,
        "separate_reasoning": True,
        "suffix": "",
        "truncation_side": "left",
        "watermarking": False,
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "n_predict")
    )
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    timeout_s: float | None = None
    truncate_prompt_tokens: int | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    score_options: list[str] | None = None

    stop: Strings | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = Field(
        None, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    bad_words: Strings | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    return_tokens_as_token_ids: bool = False
    return_logprob_details: bool = False

    cache_salt: str | None = None
    prompt_cache_key: str | None = Field(
        None, validation_alias=AliasChoices("prompt_cache_key", "extra_key")
    )
    safety_identifier: str | None = None
    user: str | None = None

    extra_properties: bool | None = None
    describe_guide: bool | None = None
    quote_source: str | None = None
    grammar_engine: str | None = Field(
        None, validation_alias=AliasChoices("grammar_engine", "guided_decoding_backend")
    )
    thinking_end: str | None = None
    thinking_budget: int | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    include_reasoning: bool = True

    @property
    def num_choices(self) -> int:
        """For each prompt."""
        return len(self.score_options or ()) or self.n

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

    def _to_request(self, **more: Any) -> types.Request:
        inputs = {name: getattr(self, name) for name in _SAME_ON_THE_WIRE & self.model_fields_set}
        if guide := self.guide():
            inputs.update(guide.as_inputs(), allow_truncation=True)
        if self.max_completion_tokens:
            inputs["max_tokens"] = self.max_completion_tokens
        if self.stop:
            inputs["stop_words"] = self.stop
        if self.ignore_eos:
            if guide or "tools" in more:
                raise FieldError("ignore_eos", "cannot go with a guide or with tools")
            inputs["end_id"] = -1
        if self.n > 1:
            inputs["num_return_sequences"] = self.n
        if self.use_beam_search:  # As in vLLM, there are as many beams as choices.
            inputs["beam_width"] = self.n
        if self.grammar_engine == "guidance":
            inputs["grammar_engine"] = "llguidance"
        if any(names := [self.prompt_cache_key, self.safety_identifier, self.user]):
            inputs["cache_key"] = as_json(names)
        return make_request(**{**more, **inputs})


_SAME_ON_THE_WIRE = Body.model_fields.keys() & types.Request.model_fields.keys()


def make_request(**inputs: Any) -> types.Request:
    try:
        return types.Request(**inputs)
    except ValidationError as error:
        raise FieldError.explain(error) from None
