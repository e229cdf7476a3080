"""Refusing, by name, inputs that do not go together. `Request` checks each one's own range."""

from pydantic import ValidationError

from jackstay.errors import RequestError
from jackstay.types import Request

MAX_WORDS = 256
MAX_WORD_CHARS = 256
MAX_OPTIONS_CHARS = 2**18
MAX_BIASED_TOKENS = 4096

_MAX_REPORTED = 5
_NEEDS = {
    "tools": "messages",
    "reply_prefix": "messages",
    "chat_template_kwargs": "messages",
    "allowed_tools": "tool_choice",
    "guided_decoding_guide": "guided_decoding_guide_type",
    "describe_guide": "guided_decoding_guide_type",
    "top_logprobs": "return_log_probs",
}
# What shapes a generated reply. Neither scoring nor beam search can honour any of it.
_SHAPING = (
    "guided_decoding_guide_type",
    "thinking_end",
    "thinking_budget",
    "tool_choice",
    "stop_words",
    "stop_token_ids",
    "bad_words",
    "embedding_bias_words",
    "top_logprobs",
)


def validate(request: Request) -> None:
    prompts = (request.text_input, request.messages, request.input_ids)
    if sum(prompt is not None for prompt in prompts) != 1:
        raise RequestError("Send either `text_input`, `messages` or `input_ids`.")
    for name, needed in _NEEDS.items():
        if getattr(request, name) and not getattr(request, needed):
            raise RequestError(f"`{name}` needs `{needed}`.")
    if request.may_call_tools and not request.tools:
        raise RequestError("`tool_choice` needs `tools`.")
    if not request.guided_decoding_guide_type and not request.may_call_tools:
        if request.extra_properties:
            raise RequestError("`extra_properties` needs `guided_decoding_guide_type`.")
        if request.grammar_engine not in (None, "", "auto"):
            raise RequestError("`grammar_engine` needs `guided_decoding_guide_type`.")
    if request.include_stop_str_in_output and request.guided_decoding_guide_type:
        raise RequestError("`include_stop_str_in_output` cannot go with a guide.")
    if request.truncate_prompt_tokens == 0:
        raise RequestError("`truncate_prompt_tokens` must be 1 or more, or -1.")
    if request.exclude_input_in_output is False and request.messages is not None:
        raise RequestError("`exclude_input_in_output`: `messages` cannot be echoed.")
    if request.input_ids is not None and request.describe_guide:
        raise RequestError("`describe_guide` cannot add text to `input_ids`.")
    if request.max_tokens == 0 and not request.return_prompt_log_probs:
        raise RequestError("`max_tokens` may be 0 only with `return_prompt_log_probs`.")
    if request.tokenize_only and request.num_sequences > 1:
        raise RequestError("`tokenize_only` returns one sequence.")
    _validate_words(request)
    if len(request.sampling.get("logit_bias", ())) > MAX_BIASED_TOKENS:
        raise RequestError(f"`logit_bias` takes up to {MAX_BIASED_TOKENS} tokens.")
    if request.score_options:
        _validate_options(request)
    if request.searches_beams:
        _validate_beams(request)


def explain(error: ValidationError, *parents: str) -> str:
    """Name each fault's place, and leave out the values: they may hold a prompt."""
    faults = error.errors(include_url=False, include_input=False)[:_MAX_REPORTED]
    return " ".join(
        f"`{'.'.join(map(str, (*parents, *fault['loc'])))}`: {fault['msg']}." for fault in faults
    )


def _validate_words(request: Request) -> None:
    for name in ("stop_words", "bad_words", "embedding_bias_words"):
        words = getattr(request, name)
        if words and (len(words) > MAX_WORDS or max(map(len, words)) > MAX_WORD_CHARS):
            raise RequestError(
                f"`{name}` takes up to {MAX_WORDS} words of up to {MAX_WORD_CHARS} characters."
            )
    if len(request.thinking_end or "") > MAX_WORD_CHARS:
        raise RequestError(f"`thinking_end` takes up to {MAX_WORD_CHARS} characters.")
    if len(request.embedding_bias_words or ()) != len(request.embedding_bias_weights or ()):
        raise RequestError("`embedding_bias_weights` needs one for each `embedding_bias_words`.")


def _validate_options(request: Request) -> None:
    _refuse_beside("score_options", request, "num_return_sequences", *request.sampling)
    if request.exclude_input_in_output is False:
        raise RequestError("`exclude_input_in_output`: `score_options` cannot echo the prompt.")
    if sum(map(len, request.score_options or ())) > MAX_OPTIONS_CHARS:
        raise RequestError(f"`score_options` take up to {MAX_OPTIONS_CHARS} characters in all.")


def _validate_beams(request: Request) -> None:
    if request.max_tokens == 0:
        raise RequestError("`max_tokens` must be 1 or more beside `beam_width`.")
    # NVIDIA's clients send these by habit. At 1 they do nothing, and top_k 1 means "no sampling".
    habits = ("temperature", "top_k", "top_p", "repetition_penalty", "min_tokens")
    settings = [name for name, v in request.sampling.items() if not (name in habits and v == 1)]
    _refuse_beside("beam_width", request, "score_options", *(set(settings) - {"seed"}))
    if request.num_sequences > (request.beam_width or 1):
        raise RequestError("`num_return_sequences` must be at most `beam_width`.")


def _refuse_beside(mode: str, request: Request, *names: str) -> None:
    for name in (*_SHAPING, *names):
        if getattr(request, name) not in (None, 0, "", [], [""]):
            raise RequestError(f"`{name}` cannot go with `{mode}`.")
