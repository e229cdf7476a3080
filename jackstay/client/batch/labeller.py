"""From a row to its answer: fill the prompt, add examples, ask, and weigh the examples' vote."""

import asyncio
from typing import Any

import numpy as np

from jackstay.client.batch.asking import Asker
from jackstay.client.batch.examples import Example, Examples, Question
from jackstay.client.batch.job import Job
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.labelling.calibration import pick_best
from jackstay.client.batch.labelling.embeddings import Floats
from jackstay.client.batch.labelling.weights import fit_weights
from jackstay.client.batch.patient_client import PatientClient
from jackstay.client.batch.progress import Progress
from jackstay.client.batch.results import Answer
from jackstay.client.concurrency import for_each
from jackstay.errors import JackstayError

NUM_TRIAL_EXAMPLES = 64

_PRIOR_WEIGHTS = np.array([1.0, 0.5])
"""Of the model and of the vote. Until examples show otherwise, the model counts for more."""
_PRIOR_SPREAD = 0.5


class Labeller:
    def __init__(
        self, client: PatientClient, job: Job, examples: Examples | None, progress: Progress
    ) -> None:
        self._client = client
        self._job = job
        self._examples = examples
        self._progress = progress
        self._asker = Asker(client, job, progress)
        self._model_weight, self._vote_weight = 1.0, 0.0

    async def prepare(self, journal: Journal, concurrency: int) -> None:
        """The weights are stored, so that every row of a batch is judged alike."""
        if self._examples is None:
            return
        self._progress.preparation = "indexing the examples"
        await self._examples.build_index()
        if self._job.choices:
            if (weights := journal.read_facts().get("weights")) is None:
                trials = self._examples.list_hardest(NUM_TRIAL_EXAMPLES)
                journal.write_fact("weights", weights := await self._fit(trials, concurrency))
            self._model_weight, self._vote_weight = weights
            self._progress.note(
                f"fitted on the examples, the model has the weight {self._model_weight:.2f} "
                f"and their vote {self._vote_weight:.2f}"
            )
        self._progress.preparation = ""

    async def answer(self, index: int, row: dict[str, Any]) -> Answer:
        job = self._job
        question = await self._pose(job.fill(row), job.extract_text(row) if self._examples else "")
        if question.vote is None and not job.calibrate:
            return await self._asker.answer(question.prompt, index)
        model = self._model_weight * await self._consult_model(question, index)
        vote = None if question.vote is None else self._vote_weight * question.vote
        answer = pick_best(model if vote is None else model + vote, job.choices)
        if not job.calibrate:
            return answer
        return answer._replace(
            model_scores=model.round(4).tolist(),
            vote_scores=None if vote is None else vote.round(4).tolist(),
        )

    async def _fit(self, trials: list[tuple[Example, int]], concurrency: int) -> list[float]:
        """Label examples as if they were rows. Those that the vote finds hard tell the most."""
        outcomes: dict[int, tuple[Floats, Floats | None, int]] = {}

        async def try_one(number: int) -> None:
            self._progress.preparation = f"trying {len(trials)} examples, {len(outcomes)} done"
            example, answer = trials[number]
            question = await self._pose(example.prompt, example.text)
            try:
                scores = await self._consult_model(question, -1 - number)
                outcomes[number] = scores, question.vote, answer
            except JackstayError as error:
                if await self._client.would_meet_every_row(error):
                    raise
                failures.append(error)

        failures: list[JackstayError] = []
        await for_each(range(len(trials)), try_one, concurrency)
        if not outcomes:
            raise failures[0]
        in_order = [outcomes[number] for number in sorted(outcomes)]
        model, vote, answers = map(np.array, zip(*in_order, strict=True))
        if self._job.calibrate:
            model -= model.mean(axis=0)
        evidence = np.stack([model, vote], axis=-1)
        return fit_weights(evidence, answers, _PRIOR_WEIGHTS, _PRIOR_SPREAD).tolist()

    async def _pose(self, prompt: Any, text: str) -> Question:
        if self._examples is None:
            return Question(prompt)
        return await asyncio.to_thread(self._examples.pose, text, prompt)

    async def _consult_model(self, question: Question, seed_part: int) -> Floats:
        if self._job.calibrate:
            return await self._asker.score_choices(question.prompt)
        return await self._asker.estimate_choices(question.prompt, seed_part)
