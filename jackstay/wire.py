"""The tensors of `ensemble` and `tensorrt_llm_bls`, defined once for server, clients and config."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

MODEL_NAMES = ("ensemble", "tensorrt_llm_bls")

HEALTH_PROBE = "health_probe"
"""A request with this parameter generates nothing, and fails if the runtime is dead or stuck."""

FinishReason = Literal["stop", "length"]


class Tensor(NamedTuple):
    """A tensor's Triton type and its dims without the batch dimension."""

    datatype: str
    dims: tuple[int, ...] = (1,)


Text = Annotated[str | None, Tensor("BYTES")]
Texts = Annotated[list[str] | None, Tensor("BYTES", (-1,))]
Flag = Annotated[bool | None, Tensor("BOOL")]
Off = Annotated[Literal[False] | None, Tensor("BOOL")]
Int = Annotated[int | None, Tensor("INT32"), Field(lt=2**31)]
Float = Annotated[float | None, Tensor("FP32")]
Number = Annotated[int, Tensor("INT32")]


class Request(BaseModel):
    """One field per input tensor. None means that the tensor is not sent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    text_input: Text = None
    messages: Text = None
    """Chat messages as a JSON array, in place of `text_input`."""
    tools: Text = None
    """OpenAI-style tools as a JSON array, shown to the model beside `messages`."""
    reply_prefix: Text = None
    """With `messages`: how the assistant's turn begins. The reply, and its guide, go on from it."""
    max_tokens: Int = Field(None, ge=1)
    stream: Flag = None
    timeout_s: Float = Field(None, gt=0)

    guided_decoding_guide_type: Text = None
    guided_decoding_guide: Text = None
    extra_properties: Flag = None
    grammar_engine: Text = None
    describe_guide: Flag = None
    """Tell the model about the guide in the prompt."""
    thinking_end: Text = None
    """Let the model write freely up to this marker before its answer."""
    thinking_budget: Int = Field(None, ge=0)
    """The most tokens of thinking. 0 keeps even a reasoning model from it."""
    allow_truncation: Flag = None
    """Report a guided reply that was cut as `finish_reason` "length" rather than as an error."""

    temperature: Float = Field(None, ge=0)
    top_k: Int = Field(None, ge=0)
    top_p: Float = Field(None, ge=0, le=1)
    min_p: Float = Field(None, ge=0, le=1)
    seed: Annotated[int | None, Tensor("UINT64")] = Field(None, ge=0, lt=2**64)
    repetition_penalty: Float = Field(None, gt=0)
    presence_penalty: Float = Field(None, ge=-2, le=2)
    frequency_penalty: Float = Field(None, ge=-2, le=2)
    min_tokens: Int = Field(None, ge=0)
    stop_words: Texts = None
    bad_words: Texts = None
    num_return_sequences: Int = Field(None, ge=1, le=128)

    end_id: Int = None
    pad_id: Int = None
    exclude_input_in_output: Flag = None
    return_num_input_tokens: Flag = None
    return_num_output_tokens: Flag = None

    # NVIDIA's clients send these by habit. Each is taken at the value that does nothing.
    beam_width: Annotated[Literal[1] | None, Tensor("INT32")] = None
    length_penalty: Annotated[Literal[0, 1] | None, Tensor("FP32")] = None
    return_log_probs: Off = None
    return_context_logits: Off = None
    return_generation_logits: Off = None
    return_perf_metrics: Off = None


@dataclass(slots=True)
class Piece:
    """What one response says of one sequence: all of it, or when streaming what is new.

    A response holds one piece or more; each output tensor has one element per piece.
    Input and output tokens are totals so far; the other counts come with a sequence's last piece.
    An output that a response leaves out has its default.
    """

    text_output: Annotated[str, Tensor("BYTES", (-1,))] = ""
    reasoning_output: Annotated[str, Tensor("BYTES", (-1,))] = ""
    finish_reason: Annotated[FinishReason | Literal[""], Tensor("BYTES", (-1,))] = ""
    """Empty until the sequence's last piece."""
    sequence_index: Number = 0
    num_input_tokens: Number = 0
    num_output_tokens: Number = 0
    num_cached_tokens: Number = 0
    num_forced_tokens: Number = 0
    num_attempts: Number = 1


INPUTS: dict[str, Tensor] = {
    name: next(note for note in field.metadata if isinstance(note, Tensor))
    for name, field in Request.model_fields.items()
}
OUTPUTS: dict[str, Tensor] = {
    name: hint.__metadata__[0] for name, hint in Piece.__annotations__.items()
}
