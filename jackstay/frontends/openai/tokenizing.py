"""/tokenize and /detokenize, in vLLM's shapes."""

import json
from contextlib import aclosing
from typing import Any

from pydantic import Field, StrictInt

from jackstay.client.transports import Transport
from jackstay.frontends.http import Json
from jackstay.frontends.openai.bodies import ModelBody, make_request
from jackstay.frontends.openai.chat import ConversationFields
from jackstay.frontends.openai.fields import FieldError
from jackstay.frontends.openai.messages import Message, ToolChoice, tool_inputs


class TokenizeBody(ModelBody, ConversationFields):
    prompt: str | None = None
    messages: list[Message] = Field([])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    async def answer(self, transport: Transport) -> Json:
        if (self.prompt is None) == (not self.messages):
            raise FieldError("prompt", "send either prompt or messages")
        inputs: Json = {"text_input": self.prompt, "add_special_tokens": self.add_special_tokens}
        if self.messages:
            tools = tool_inputs(self.tools, ToolChoice(type="auto"), is_parallel=True)
            inputs = self.message_inputs() | tools | self.template_inputs(None, None)
        prompt = await _describe_prompt(transport, **inputs)
        return {
            "count": len(prompt["tokens"]),
            "max_model_len": prompt["max_model_len"],
            "tokens": prompt["tokens"],
            "token_strs": prompt["token_strs"] if self.return_token_strs else None,
        }


class DetokenizeBody(ModelBody):
    tokens: list[StrictInt]

    async def answer(self, transport: Transport) -> Json:
        if not self.tokens:
            return {"prompt": ""}
        return {"prompt": (await _describe_prompt(transport, input_ids=self.tokens))["prompt"]}


async def _describe_prompt(transport: Transport, **inputs: Any) -> Json:
    async with aclosing(transport.send(make_request(tokenize_only=True, **inputs))) as responses:
        texts = [output.text_output async for outputs in responses for output in outputs]
    return json.loads("".join(texts))
