"""Asking the model one question: for its answer, or for the probability of each choice."""

import json
import re
import sys
from typing import Any, cast

import numpy as np

from jackstay.client.batch.job import Job
from jackstay.client.batch.labelling.embeddings import Floats
from jackstay.client.batch.patient_client import PatientClient
from jackstay.client.batch.progress import Progress
from jackstay.client.batch.results import Answer, round_probability
from jackstay.client.batch.template import Messages
from jackstay.client.outputs import is_json
from jackstay.client.replies import Reply
from jackstay.client.requests import Options
from jackstay.client.seeds import derive_seed
from jackstay.errors import RequestError, SetupError

_NAMES_PROBABILITIES = re.compile(r"log_?probs|score_options")
_SCORING_OPTIONS = ("system", "raw", "reply_prefix", "cache_salt", "timeout_s")
_ASSUMED_CONFIDENCE = 0.9
_MAX_CONFIDENCE = 0.999
"""Models are wrong more often than they say. Unbounded, one such answer would spoil a fit."""


class Asker:
    def __init__(self, client: PatientClient, job: Job, progress: Progress) -> None:
        self._client = client
        self._job = job
        self._progress = progress
        self._asks_for_confidence = job.guide is not None and job.options.get("logprobs", True)

    async def answer(self, prompt: str | Messages, seed_part: int) -> Answer:
        reply = await self._reply(prompt, seed_part)
        if is_json(self._job.guide):  # In JSON, a line break can only be padding.
            output_json = re.sub(r"[\r\n][ \t\r\n]*", " ", reply.text.strip())
        else:
            output_json = json.dumps(reply.text, ensure_ascii=False)
        by_field = {at: round_probability(p) for at, p in (reply.field_confidence or {}).items()}
        return Answer(
            output_json,
            None if reply.confidence is None else round_probability(reply.confidence),
            by_field or None,
            reply.quotes or None,
            self._job.max_tokens if reply.finish_reason == "length" else None,
        )

    async def estimate_choices(self, prompt: str | Messages, seed_part: int) -> Floats:
        """Each choice's log-probability, from one guided reply: the others share what it leaves.

        Beside a vote this is as accurate as scoring every choice, and every backend can do it.
        """
        reply, choices = await self._reply(prompt, seed_part), self._job.choices
        confidence = _ASSUMED_CONFIDENCE if reply.confidence is None else reply.confidence
        confidence = min(max(confidence, 1 / (len(choices) - 0.5)), _MAX_CONFIDENCE)
        probabilities = np.full(len(choices), (1 - confidence) / max(len(choices) - 1, 1))
        probabilities[choices.index(reply.text)] = confidence
        return np.log(probabilities)

    async def score_choices(self, prompt: str | Messages) -> Floats:
        """Each choice's log-probability as a whole text."""
        job = self._job
        options = cast(Options, {k: v for k, v in job.options.items() if k in _SCORING_OPTIONS})
        if job.guide and job.options.get("describe_guide"):  # A scoring request has no guide.
            prompt = _append(prompt, job.guide.describe())
        try:
            scores = await self._client.call(lambda c: c.score(prompt, job.choices, **options))
        except RequestError as error:
            if _refuses_probabilities(error):
                message = f"--calibrate needs a server that can score options: {error}"
                raise SetupError(message) from None
            raise
        return np.log([max(scores[choice], sys.float_info.min) for choice in job.choices])

    async def _reply(self, prompt: str | Messages, seed_part: int) -> Reply[Any]:
        options = derive_seed(self._job.options, seed_part)
        if self._asks_for_confidence:
            try:
                return await self._send(prompt, options | Options(logprobs=True))
            except RequestError as error:
                if options.get("logprobs") or not _refuses_probabilities(error):
                    raise
                if self._asks_for_confidence:
                    self._progress.note(f"the model gives no confidence here: {error}")
                self._asks_for_confidence = False
        return await self._send(prompt, options)

    async def _send(self, prompt: str | Messages, options: Options) -> Reply[Any]:
        return await self._client.call(lambda c: c.reply(prompt, self._job.guide, **options))


def _refuses_probabilities(error: RequestError) -> bool:
    # A subclass, such as a failed check, may quote the user's own text.
    return type(error) is RequestError and bool(_NAMES_PROBABILITIES.search(str(error)))


def _append(prompt: str | Messages, instruction: str) -> str | Messages:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{instruction}"
    *earlier, last = prompt
    if isinstance(content := last.get("content") or "", list):
        return [*earlier, last | {"content": [*content, {"type": "text", "text": instruction}]}]
    return [*earlier, last | {"content": f"{content}\n\n{instruction}"}]
