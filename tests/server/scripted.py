"""A runtime that says what it is told to, whatever the guide, and a way to ask it."""

import asyncio
import json
from dataclasses import dataclass

from jackstay.config import Limits
from jackstay.core.pipeline import Pipeline
from jackstay.core.runtime import TokenLogprob, Update
from jackstay.frontends.triton.inputs import read_requests
from jackstay.types import INPUTS

LOGPROB = -0.5
NEVER = object()
"""A script whose job never answers."""


class ScriptedRuntime:
    """Each job takes the next script, a text or token ids. The last script repeats."""

    max_seq_len = 512
    max_prompt_len = 400
    grammar_engines = ("llguidance",)
    takes_grammar_text = False

    def __init__(self, tokenizer, *scripts, tokens_per_update=1, pause_s=0):
        self.tokenizer = tokenizer
        self.num_logits = tokenizer.num_logits
        self.scripts = scripts
        self.tokens_per_update = tokens_per_update
        self.pause_s = pause_s
        self.jobs = []
        self.num_running = 0

    def choose_script(self, job):
        self.jobs.append(job)
        return self.scripts[min(len(self.jobs), len(self.scripts)) - 1]

    async def generate(self, job):
        script = self.choose_script(job)
        self.num_running += 1
        try:
            if script is NEVER:
                await asyncio.Event().wait()
            if isinstance(script, BaseException):
                raise script
            ids = self.tokenizer.encode_continuation(script) if isinstance(script, str) else script
            ids = ids[: next((i for i, id_ in enumerate(ids) if id_ in job.end_token_ids), None)]
            finish_reason = "length" if len(ids) >= job.max_tokens else "stop"
            ids = ids[: job.max_tokens]
            for start in range(0, len(ids), self.tokens_per_update):
                await asyncio.sleep(self.pause_s)
                new = ids[start : start + self.tokens_per_update]
                asks = job.num_top_logprobs is not None
                yield Update(new, logprobs=[TokenLogprob(id_, LOGPROB) for id_ in new if asks])
            yield Update([], finish_reason)
        finally:
            self.num_running -= 1

    def check_health(self):
        pass

    def read_stats(self):
        return {"jobs": self.num_running}

    def close(self):
        pass


@dataclass
class Reply:
    responses: list

    @property
    def pieces(self):
        return [piece for response in self.responses for piece in response]

    @property
    def text(self):
        return "".join(piece.text_output for piece in self.pieces)

    @property
    def reasoning(self):
        return "".join(piece.reasoning_output for piece in self.pieces)

    @property
    def last(self):
        return self.pieces[-1]


class Scripted:
    """A `Pipeline` over a `ScriptedRuntime`."""

    def __init__(self, tokenizer, *scripts, limits=None, runtime=ScriptedRuntime, **pace):
        self.runtime = runtime(tokenizer, *scripts, **pace)
        self.pipeline = Pipeline(tokenizer, self.runtime, limits or Limits())
        self.jobs = self.runtime.jobs
        self.metrics = self.pipeline.metrics
        self.reply = Reply([])
        """Of the latest request, even if that failed."""

    def ask(self, **inputs):
        return asyncio.run(self.answer(**inputs))

    async def answer(self, tenant="", **inputs):
        if "messages" not in inputs:
            inputs.setdefault("text_input", "Hello")
        for name in ("messages", "tools"):
            if isinstance(inputs.get(name), list):
                inputs[name] = json.dumps(inputs[name])
        tensors = {
            name: [value if INPUTS[name].dims == (-1,) else [value]]
            for name, value in inputs.items()
        }
        reply = self.reply = Reply([])
        flags = []

        def send(pieces, is_last):
            reply.responses.append(pieces)
            flags.append(is_last)

        (request,) = read_requests(tensors, ())
        await self.pipeline.answer(request, send, tenant)
        assert flags == [False] * (len(flags) - 1) + [True]
        finished = [piece.sequence_index for piece in reply.pieces if piece.finish_reason]
        assert sorted(finished) == list(range(request.num_sequences))
        return reply


def guided(kind, source=""):
    source = source if isinstance(source, str) else json.dumps(source)
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": source}


def user(content):
    return [{"role": "user", "content": content}]


def spell(tokenizer, token_ids):
    return b"".join(tokenizer.token_bytes[id_] for id_ in token_ids).decode()
