"""A request and its outputs, defined once for the core, the front ends and the clients.

Their fields are also the tensors of Triton's models `ensemble` and `tensorrt_llm_bls`.
"""

from collections.abc import Container
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    Self,
    cast,
    get_args,
)

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, create_model
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

MODEL_NAMES = ("ensemble", "tensorrt_llm_bls")
TOKEN_MODEL_NAME = "tensorrt_llm"
"""NVIDIA's model that takes token ids. On `cpp`, ours calls it."""

HEALTH_PROBE = "health_probe"
"""A request with this parameter generates nothing, and fails if the runtime is dead or stuck."""

ONE_RESPONSE = "one_response"
"""The request parameter that asks for all the rows of a batch in one response."""

RESPONSE_PER_SEQUENCE = "response_per_sequence"
"""The request parameter that asks for each sequence of a whole reply in a response of its own."""

TENANT = "jackstay-tenant"
"""The request parameter in which the gateway tells the model whose API key a request came with."""

FUNCTION_NAME = r"[\w.:/-]{1,128}"
"""A pattern for the name of a tool that may be called."""

FinishReason = Literal["stop", "length"]


class Tensor(NamedTuple):
    """A tensor's Triton type and its dims without the batch dimension."""

    datatype: str
    dims: tuple[int, ...] = (1,)


def config_type(datatype: str) -> str:
    """A datatype as a config.pbtxt spells it."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


Text = Annotated[str | None, Tensor("BYTES")]
Texts = Annotated[list[str] | None, Tensor("BYTES", (-1,))]
Flag = Annotated[bool | None, Tensor("BOOL")]
Off = Annotated[Literal[False] | None, Tensor("BOOL")]
Int = Annotated[int | None, Tensor("INT32"), Field(lt=2**31)]
Float = Annotated[float | None, Tensor("FP32")]
Number = Annotated[int, Tensor("INT32")]


def _parse_if_text(value: Any) -> Any:
    return from_json(value) if isinstance(value, str | bytes) else value


_FLOAT, _INT = Tensor("FP32"), Tensor("INT32")
_Option = Annotated[str, Field(max_length=16384)]
_Bias = dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]]


class SamplingParams(TypedDict, total=False):
    """How a token is chosen. A setting that is absent or 0 is off, so the default is greedy.

    The tensors, the client's options, the flags and OpenAI's fields are all derived from this.

    Attributes:
        temperature: Above 0 samples. Default: greedy.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Sample from the likeliest tokens that add up to this probability. 0 turns it off.
        min_p: Drop tokens less likely than this share of the likeliest.
        seed: Makes sampling repeatable.
        repetition_penalty: Above 1 discourages tokens that have been seen.
        presence_penalty: Subtracted from the logit of each token that has been generated.
        frequency_penalty: Subtracted from a token's logit each time it is generated.
        min_tokens: The fewest tokens to generate.
        logit_bias: Added to logits: from -100 to 100 by token id, as in {"504": -100}.
    """

    temperature: Annotated[float, _FLOAT, Field(ge=0)]
    top_k: Annotated[int, _INT, Field(ge=0, lt=2**31)]
    top_p: Annotated[float, _FLOAT, Field(ge=0, le=1)]
    min_p: Annotated[float, _FLOAT, Field(ge=0, le=1)]
    seed: Annotated[int, Tensor("UINT64"), Field(ge=0, lt=2**64)]
    repetition_penalty: Annotated[float, _FLOAT, Field(gt=0)]
    presence_penalty: Annotated[float, _FLOAT, Field(ge=-2, le=2)]
    frequency_penalty: Annotated[float, _FLOAT, Field(ge=-2, le=2)]
    min_tokens: Annotated[int, _INT, Field(ge=0, lt=2**31)]
    logit_bias: Annotated[_Bias, Tensor("BYTES"), BeforeValidator(_parse_if_text)]


def _optional(hint: Any) -> tuple[Any, None]:
    kind, *notes = get_args(hint)
    return Annotated[kind | None, *notes], None


if TYPE_CHECKING:
    SamplingFields = BaseModel
else:
    SamplingFields = create_model(
        "SamplingFields",
        **{name: _optional(hint) for name, hint in SamplingParams.__annotations__.items()},
    )
    """The base of every model that takes `SamplingParams` as fields of its own."""


class Request(SamplingFields):
    """One field per input tensor. None means that the tensor is not sent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    text_input: Text = None
    messages: Text = None
    """Chat messages as a JSON array, in place of `text_input`."""
    input_ids: Annotated[list[NonNegativeInt] | None, Tensor("INT32", (-1,))] = None
    """A prompt of token ids, in place of `text_input`."""
    tools: Text = None
    """OpenAI-style tools as a JSON array, shown to the model beside `messages`."""
    tool_choice: Text = Field(None, pattern="^(auto|required|none)$")
    """Return calls as `tool_calls`. Without it, a call that the model writes is plain text."""
    allowed_tools: Texts = None
    """The functions that may be called, if not all of `tools`."""
    parallel_tool_calls: Flag = None
    chat_template_kwargs: Text = None
    """Variables for the chat template, as a JSON object."""
    add_special_tokens: Flag = None
    """False encodes `text_input` without the start token that the tokenizer would add."""
    truncate_prompt_tokens: Int = Field(None, ge=-1)
    """Keep only this many of the prompt's last tokens, or with -1 as many as fit."""
    tokenize_only: Flag = None
    """Generate nothing. The reply is the prompt's tokens and their text, as a JSON object."""
    reply_prefix: Text = None
    """With `messages`: how the assistant's turn begins. The reply, and its guide, go on from it."""
    max_tokens: Int = Field(None, ge=0)
    stream: Flag = None
    timeout_s: Float = Field(None, gt=0)

    guided_decoding_guide_type: Text = None
    guided_decoding_guide: Text = None
    extra_properties: Flag = None
    quote_source: Text = None
    """The text that a schema's quotes come from. Default: the last user message, or the prompt."""
    grammar_engine: Text = None
    describe_guide: Flag = None
    """Tell the model about the guide in the prompt."""
    thinking_end: Text = None
    """Let the model write freely up to this marker before its answer."""
    thinking_budget: Int = Field(None, ge=0)
    """The most tokens of thinking. 0 keeps even a reasoning model from it."""
    allow_truncation: Flag = None
    """Report a guided reply that was cut as `finish_reason` "length" rather than as an error."""

    stop_words: Texts = None
    stop_token_ids: Annotated[list[NonNegativeInt] | None, Tensor("INT32", (-1,))] = Field(
        None, max_length=256
    )
    include_stop_str_in_output: Flag = None
    skip_special_tokens: Flag = None
    bad_words: Texts = None
    num_return_sequences: Int = Field(None, ge=1, le=128)
    embedding_bias_words: Texts = None
    embedding_bias_weights: Annotated[list[float] | None, Tensor("FP32", (-1,))] = None
    beam_width: Int = Field(None, ge=1, le=16)
    length_penalty: Float = Field(None, ge=-10, le=10)
    """Beams are ranked by their log-probability over their length to this power."""

    return_log_probs: Flag = None
    top_logprobs: Int = Field(None, ge=0, le=20)
    return_prompt_log_probs: Flag = None
    score_options: Annotated[list[_Option] | None, Tensor("BYTES", (-1,))] = Field(
        None, max_length=1024
    )
    """Generate nothing. Each of these texts is a sequence, with its `cum_log_probs`."""

    cache_salt: Text = Field(None, max_length=4096)
    """A secret. Requests with the same one share the prefix cache to the token, and drafts."""
    cache_key: Text = Field(None, max_length=4096)
    """No secret, such as a user's name. Requests with different ones share nothing."""
    batch_id: Text = Field(None, max_length=4096)
    """Requests with the same one together get the share of the server that one request gets."""

    end_id: Int = None
    pad_id: Int = None
    exclude_input_in_output: Flag = None
    return_num_input_tokens: Flag = None
    return_num_output_tokens: Flag = None

    # NVIDIA's clients send these by habit. Each is taken at the value that does nothing.
    return_context_logits: Off = None
    return_generation_logits: Off = None
    return_perf_metrics: Off = None

    @property
    def may_call_tools(self) -> bool:
        return self.tool_choice in ("auto", "required")

    @property
    def searches_beams(self) -> bool:
        return (self.beam_width or 1) > 1

    @property
    def num_sequences(self) -> int:
        """How many the reply has."""
        return len(self.score_options or ()) or self.num_return_sequences or self.beam_width or 1

    @property
    def sampling(self) -> SamplingParams:
        """The settings that are on."""
        given = {name: getattr(self, name) for name in SamplingParams.__annotations__}
        is_on = {name: v for name, v in given.items() if v or (name == "seed" and v is not None)}
        return cast(SamplingParams, is_on)


class Logprob(TypedDict):
    """A token's log-probability after the guide's mask, and before any sampling setting."""

    id: int
    token: str
    bytes: list[int]
    """What the token adds to the text, which may be part of a character."""
    logprob: float
    top: NotRequired[list["Logprob"]]
    """The likeliest tokens at its place, the best first."""


class QuoteSpan(TypedDict):
    """Where a quote first stands in its source: it is `source[start:end]`, in code points."""

    pointer: str
    """The JSON pointer of the string in the reply, or in the arguments of a call."""
    start: int
    end: int


class CallPiece(TypedDict):
    """A tool call, or when streaming the next part of its arguments."""

    index: int
    """Which of its sequence's calls this is."""
    id: str
    name: str
    arguments: str
    """JSON text."""
    is_complete: bool
    """On a call's last piece: the arguments have passed the final check."""
    quotes: NotRequired[list[QuoteSpan]]
    """On a call's last piece, if its arguments have any."""


@dataclass(slots=True)
class Output:
    """What one response says of one sequence: all of it, or when streaming what is new.

    A response holds one of these or more, and each tensor has one element for each.
    Input and output tokens are totals so far; the other counts come with a sequence's last output.
    A tensor that a response leaves out has its default. A list travels as a JSON array.
    """

    text_output: Annotated[str, Tensor("BYTES", (-1,))] = ""
    reasoning_output: Annotated[str, Tensor("BYTES", (-1,))] = ""
    finish_reason: Annotated[FinishReason | Literal[""], Tensor("BYTES", (-1,))] = ""
    """Empty until the sequence's last output."""
    sequence_index: Number = 0
    batch_index: Number = 0
    num_input_tokens: Number = 0
    num_output_tokens: Number = 0
    num_cached_tokens: Number = 0
    num_forced_tokens: Number = 0
    num_reasoning_tokens: Number = 0
    num_attempts: Number = 1
    tool_calls: Annotated[list[CallPiece], Tensor("BYTES", (-1,))] = field(default_factory=list)
    logprobs: Annotated[list[Logprob], Tensor("BYTES", (-1,))] = field(default_factory=list)
    """Those of the tokens of `text_output`."""
    prompt_logprobs: Annotated[list[Logprob], Tensor("BYTES", (-1,))] = field(default_factory=list)
    """Only the first sequence has them."""
    quotes: Annotated[list[QuoteSpan], Tensor("BYTES", (-1,))] = field(default_factory=list)
    cum_log_probs: Annotated[float, Tensor("FP32", (-1,))] = 0.0
    """The log-probability of the reply so far, with that of its ending where the model chose to."""

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or any(getattr(self, name) for name in _GROWING)

    def take_news(self) -> Self:
        """A copy to send. This one goes on with empty texts and lists."""
        news = replace(self)
        for name in _GROWING:
            setattr(self, name, getattr(self, name)[:0])
        return news


_DEFAULTS = asdict(Output())
_LISTS = [name for name, default in _DEFAULTS.items() if default == []]
_GROWING = ("text_output", "reasoning_output", *_LISTS)
_ALWAYS_SENT = ("text_output", "finish_reason", "num_input_tokens", "num_output_tokens")


def join_outputs(outputs: list[Output]) -> Output:
    """One sequence's streamed outputs as one."""
    if len(outputs) == 1 and not outputs[0].tool_calls:
        return outputs[0]
    whole = replace(outputs[-1])
    for name in _GROWING:
        parts = [getattr(output, name) for output in outputs]
        setattr(whole, name, list(chain(*parts)) if name in _LISTS else "".join(parts))
    whole.tool_calls = join_calls(whole.tool_calls)
    return whole


def join_calls(pieces: list[CallPiece]) -> list[CallPiece]:
    """Each call as one piece. One that `max_tokens` cut is left out."""
    calls = (list(group) for _, group in groupby(pieces, lambda piece: piece["index"]))
    return [
        {**call[-1], "arguments": "".join(piece["arguments"] for piece in call)}
        for call in calls
        if call[-1]["is_complete"]
    ]


def to_columns(outputs: list[Output], wanted: Container[str] = ()) -> dict[str, list[Any]]:
    """The elements of each tensor. Tensors are most of what a response costs, so one that holds
    only defaults is left out unless it is `wanted`."""
    columns = {}
    for name, default in _DEFAULTS.items():
        column = [getattr(output, name) for output in outputs]
        if name in _ALWAYS_SENT or name in wanted or column.count(default) < len(column):
            columns[name] = [to_json(v).decode() for v in column] if name in _LISTS else column
    if "output_log_probs" in wanted:
        rows = [[token["logprob"] for token in output.logprobs] for output in outputs]
        width = max(map(len, rows))
        columns["output_log_probs"] = [row + [0.0] * (width - len(row)) for row in rows]
    return columns


def from_columns(columns: dict[str, list[Any]]) -> list[Output]:
    known = {
        name: map(from_json, column) if name in _LISTS else column
        for name, column in columns.items()
        if name in _DEFAULTS
    }
    rows = zip(*known.values(), strict=True)
    return [Output(**dict(zip(known, row, strict=True))) for row in rows]


INPUTS: dict[str, Tensor] = {
    name: next(note for note in info.metadata if isinstance(note, Tensor))
    for name, info in Request.model_fields.items()
}
OUTPUTS: dict[str, Tensor] = {
    name: hint.__metadata__[0] for name, hint in Output.__annotations__.items()
}
OUTPUTS["output_log_probs"] = Tensor("FP32", (-1, -1))  # NVIDIA's form of `logprobs`.
