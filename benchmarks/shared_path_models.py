"""The two Triton models that shared_path.py compares."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import triton_python_backend_utils as pb_utils

from jackstay.config import Deployment
from jackstay.core.runtime import Job, Update
from jackstay.guides.translation import GrammarEngine
from jackstay.models.tokenizer import Tokenizer
from jackstay.server.model import TritonPythonModel

RECORD = '{"sentiment": "positive", "topic": "delivery times", "stars": 4, "is_urgent": false}'
START_UP_PROOF = "#1"


class DoNothingModel:
    """Answers with the text it got, as many times as `max_tokens` says."""

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            text = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
            count = pb_utils.get_input_tensor_by_name(request, "max_tokens").as_numpy().item()
            sender = request.get_response_sender()
            for left in reversed(range(count)):
                response = pb_utils.InferenceResponse([pb_utils.Tensor("text_output", text)])
                sender.send(response, 0 if left else pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class CostlessRuntime:
    """Knows its reply beforehand. A stream gets one token for each turn of the event loop."""

    grammar_engines: tuple[GrammarEngine, ...] = ("llguidance",)
    takes_grammar_text = False

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self.max_seq_len = self.max_prompt_len = deployment.max_seq_len
        self.num_logits = tokenizer.num_logits
        self._record = tokenizer.encode_continuation(RECORD)
        self._proof = tokenizer.encode_continuation(START_UP_PROOF)

    async def generate(self, job: Job) -> AsyncGenerator[Update, None]:
        if not job.stream:
            await asyncio.sleep(0)
            is_proof = job.guide and job.guide.guide.kind == "regex"
            yield Update(self._proof if is_proof else self._record, "stop")
            return
        for position in range(job.max_tokens):
            await asyncio.sleep(0)
            yield Update([self._record[position % len(self._record)]])
        yield Update([], "length")

    def check_health(self) -> None:
        pass

    def read_stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        pass


class SharedPathModel(TritonPythonModel):
    load_runtime = staticmethod(CostlessRuntime)
