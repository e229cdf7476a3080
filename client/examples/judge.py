"""Have a model grade answers. The reason comes first, so that the score can follow from it."""

import asyncio

from pydantic import BaseModel, Field

import jackstay


class Verdict(BaseModel):
    reason: str = Field(max_length=80)
    score: int = Field(ge=1, le=5)


RUBRIC = "Grade the answer from 1 (wrong) to 5 (right). Reply in JSON with a reason and a score."
ANSWERS = ["Jupiter.", "A kind of cheese."]


async def main() -> None:
    prompts = [f"Question: Which planet is the largest?\nAnswer: {answer}" for answer in ANSWERS]
    async with jackstay.AsyncClient() as client:
        verdicts = await client.generate_many(prompts, Verdict, system=RUBRIC)
    for answer, verdict in zip(ANSWERS, verdicts, strict=True):
        print(f"{verdict.score}/5 for {answer!r}: {verdict.reason!r}")


asyncio.run(main())
