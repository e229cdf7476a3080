"""Outputs in the shape that chat and text completions share: choices, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, Generic, Protocol, TypeVar

from jackstay.errors import JackstayError
from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import Body
from jackstay.frontends.openai.fields import error_object
from jackstay.frontends.openai.streams import Outputs
from jackstay.types import Logprob, Output, QuoteSpan, join_outputs

AnyBody = TypeVar("AnyBody", bound=Body)


class Reply(Protocol):
    names_events: ClassVar[bool]
    """Whether each event is named after its `type`. If not, `[DONE]` ends the stream."""

    async def whole(self) -> Json: ...

    def events(self) -> AsyncGenerator[list[Json]]:
        """The events of a stream, grouped as they became ready."""

    def error_event(self, error: JackstayError) -> Json: ...


class ChoicesReply(ABC, Generic[AnyBody]):
    names_events: ClassVar[bool] = False
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: AnyBody, model: str, outputs: Outputs) -> None:
        self.body = body
        self._outputs = outputs
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._latest: dict[int, Output] = {}

    async def whole(self) -> Json:
        by_choice: dict[int, list[Output]] = {}
        async with aclosing(self._outputs):
            async for outputs in self._outputs:
                for output in outputs:
                    by_choice.setdefault(output.sequence_index, []).append(output)
        self._latest = {index: join_outputs(by_choice[index]) for index in sorted(by_choice)}
        choices = [{"index": at, **self._whole_choice(one)} for at, one in self._latest.items()]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._usage()}

    async def events(self) -> AsyncGenerator[list[Json]]:
        head, options = {**self._head, "object": self.chunk_object}, self.body.stream_options
        choices = self._openings()
        async with aclosing(self._outputs):
            async for outputs in self._outputs:
                for output in outputs:
                    if output.has_news:
                        self._latest[output.sequence_index] = output
                    choices += [{"index": output.sequence_index, **self._streamed_choice(output)}]
                usage = self._usage() if options.continuous_usage_stats else {}
                yield [{**head, "choices": [choice], **usage} for choice in choices]
                choices = []
        if options.include_usage:
            yield [{**head, "choices": [], **self._usage()}]

    def error_event(self, error: JackstayError) -> Json:
        return error_object(error)

    @abstractmethod
    def _whole_choice(self, output: Output) -> Json: ...

    @abstractmethod
    def _streamed_choice(self, output: Output) -> Json: ...

    def _openings(self) -> list[Json]:
        return []

    def _reasoning(self, output: Output) -> Json:
        """Under vLLM's name and under SGLang's."""
        text = output.reasoning_output if self.body.include_reasoning else ""
        return {"reasoning": text, "reasoning_content": text} if text else {}

    def _extra_logprobs(self, output: Output) -> Json:
        """What OpenAI's shapes have no place for. SDKs add up the numbers of a stream, so the total
        comes only with a choice's last chunk.
        """
        extra: Json = {"cum_logprob": output.cum_log_probs} if output.finish_reason else {}
        return extra | {"details": output.logprobs} if self.body.return_logprob_details else extra

    def _usage(self) -> Json:
        outputs = self._latest.values()
        # The choices of one prompt count it once.
        prompts = [one for one in outputs if one.sequence_index % self.body.num_choices == 0]
        num_input_tokens = sum(output.num_input_tokens for output in prompts)
        num_output_tokens = sum(output.num_output_tokens for output in outputs)
        usage = {
            "prompt_tokens": num_input_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_input_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in prompts)},
        }
        if num_thought := sum(output.num_reasoning_tokens for output in outputs):
            usage["completion_tokens_details"] = {"reasoning_tokens": num_thought}
        return {"usage": usage}


def name_token(token: Logprob, body: Body) -> str:
    return f"token_id:{token['id']}" if body.return_tokens_as_token_ids else token["token"]


def spell_quotes(quotes: list[QuoteSpan] | None) -> Json:
    """A field of our own, beside the text or the call that has quotes."""
    return {"quotes": quotes} if quotes else {}


def spell_logprobs(tokens: list[Logprob], body: Body) -> list[Json]:
    """As chat completions and responses have them."""

    def spell(token: Logprob) -> Json:
        return {
            "token": name_token(token, body),
            "logprob": token["logprob"],
            "bytes": token["bytes"],
        }

    return [{**spell(t), "top_logprobs": list(map(spell, t.get("top", ())))} for t in tokens]
