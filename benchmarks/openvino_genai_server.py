"""OpenVINO GenAI behind just enough of OpenAI's API for `jackstay bench`: greedy chat completions.

It has its own environment, with openvino-genai, fastapi and uvicorn[standard], and no jackstay:

    optimum-cli export openvino --model MODEL --weight-format int8 EXPORT
    python benchmarks/openvino_genai_server.py EXPORT --port 8081
"""

import argparse
import asyncio
import itertools
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing OpenVINO sends usage analytics.

import openvino_genai as genai

LOOP_TURNS_BETWEEN_STEPS = 6
"""`step` holds the GIL, so a thread would not help. A new request needs a few turns to get in."""


class Chat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    messages: list[dict[str, str]]
    model: str | None = None
    max_tokens: int = 256
    temperature: Literal[0] = 0
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: dict[str, bool] | None = None


class Generation:
    """One request in the pipeline. Its text arrives in `pieces`, and then None."""

    def __init__(self, handle: Any, tokenizer: Any, num_input_tokens: int) -> None:
        self.handle = handle
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self.finish_reason: str | None = None
        self.usage = {"prompt_tokens": num_input_tokens, "completion_tokens": 0}
        self._streamer = genai.TextStreamer(tokenizer, self._put)
        self._is_cut = False

    def collect(self) -> None:
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.usage["completion_tokens"] += len(output.generated_ids)
                self._streamer.write(output.generated_ids)
                self._is_cut = output.finish_reason == genai.GenerationFinishReason.LENGTH
        status = self.handle.get_status()
        if status != genai.GenerationStatus.RUNNING:
            self._streamer.end()
            is_whole = status == genai.GenerationStatus.FINISHED
            self.finish_reason = "length" if self._is_cut else "stop" if is_whole else "abort"
            self.pieces.put_nowait(None)

    async def text(self) -> AsyncIterator[str]:
        try:
            while (piece := await self.pieces.get()) is not None:
                yield piece
        finally:
            if not self.finish_reason:
                self.handle.cancel()

    def _put(self, piece: str) -> None:
        if piece:
            self.pieces.put_nowait(piece)


class Engine:
    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.cache_size = options.cache_gib
        scheduler.max_num_batched_tokens = options.max_batched_tokens
        properties = dict(setting.split("=", 1) for setting in options.property)
        self._pipeline = genai.ContinuousBatchingPipeline(
            options.export, scheduler, "CPU", properties
        )
        self._tokenizer = self._pipeline.get_tokenizer()
        self._request_ids = itertools.count()
        self._running: list[Generation] = []
        self._stepping: asyncio.Task[None] | None = None

    def start(self, chat: Chat) -> Generation:
        config = self._pipeline.get_config()
        config.do_sample = False
        config.max_new_tokens = chat.max_tokens
        if chat.response_format:
            schema = json.dumps(chat.response_format["json_schema"]["schema"])
            config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
        prompt = self._tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True)
        input_ids = self._tokenizer.encode(prompt, add_special_tokens=False).input_ids
        handle = self._pipeline.add_request(next(self._request_ids), input_ids, config)
        self._running.append(Generation(handle, self._tokenizer, input_ids.size))
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        return self._running[-1]

    async def _step_until_idle(self) -> None:
        while self._running:
            self._pipeline.step()
            for generation in self._running:
                generation.collect()
            self._running = [each for each in self._running if not each.finish_reason]
            for _ in range(LOOP_TURNS_BETWEEN_STEPS):
                await asyncio.sleep(0)


async def as_events(generation: Generation) -> AsyncIterator[str]:
    async for piece in generation.text():
        yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': piece}}]})}\n\n"
    choice = {"index": 0, "delta": {}, "finish_reason": generation.finish_reason}
    yield f"data: {json.dumps({'choices': [choice], 'usage': generation.usage})}\n\n"
    yield "data: [DONE]\n\n"


def create_app(engine: Engine, name: str) -> FastAPI:
    app = FastAPI()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"data": [{"id": name, "object": "model", "owned_by": "openvino-genai"}]}

    @app.post("/v1/chat/completions")
    async def complete(chat: Chat) -> Response:
        generation = engine.start(chat)
        if chat.stream:
            return StreamingResponse(as_events(generation), media_type="text/event-stream")
        text = "".join([piece async for piece in generation.text()])
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": generation.finish_reason}
        return JSONResponse({"choices": [choice], "usage": generation.usage})

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("export", type=Path, help="the folder that optimum-cli wrote")
    parser.add_argument("--port", type=int, default=8081)
    parser.add_argument("--cache-gib", type=int, default=1, help="memory for the KV cache")
    parser.add_argument("--max-batched-tokens", type=int, default=256, help="tokens in one step")
    parser.add_argument(
        "--property", action="append", default=[], metavar="KEY=VALUE", help="for the CPU plugin"
    )
    options = parser.parse_args()
    app = create_app(Engine(options), options.export.name)
    uvicorn.run(app, port=options.port, log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    main()
