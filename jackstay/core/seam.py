"""The seam between prompt and reply.

A word's token begins with its space. So after "A:" a model wants to write " 42", which a guide for
digits forbids, and after "A: " it is already off its tracks. The masks therefore take a space in
front of the guide, which is no part of the reply.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from jackstay.core.runtime import Job, Update
from jackstay.guides.translation import Seam

Generate = Callable[[Job], AsyncGenerator[Update, None]]


def find_seam(prompt: Sequence[int], token_bytes: list[bytes]) -> Seam:
    """A prompt that ends in a word and one space gives that space up to the reply."""
    *before, last = (token_bytes[token_id] for token_id in prompt[-2:])
    if not last[-1:].isspace():
        return "optional"
    return "required" if last == b" " and before and not before[0][-1:].isspace() else "none"


def trim_prompt(prompt: list[int], seam: Seam) -> list[int]:
    return prompt[:-1] if seam == "required" else prompt


def list_spaces(seam: Seam, text: str) -> list[str]:
    """What may stand between the trimmed prompt and a given text."""
    if seam == "required":
        return [" "]
    return [" ", ""] if seam == "optional" and not text[:1].isspace() else [""]


async def generate_across_seam(
    generate: Generate, job: Job, token_bytes: list[bytes], max_seq_len: int
) -> AsyncGenerator[Update, None]:
    """Where the space is a token by itself, as before digits, `max_tokens` does not count it."""
    assert job.guide
    prompt = trim_prompt(job.prompt, job.guide.seam)
    widened = replace(
        job, prompt=prompt, max_tokens=min(job.max_tokens + 1, max_seq_len - len(prompt))
    )
    num_left, is_first = job.max_tokens, True
    async with aclosing(generate(widened)) as updates:
        async for update in updates:
            if is_first and update.token_ids:
                num_left += token_bytes[update.token_ids[0]] == b" "
                is_first = False
            if len(update.token_ids) > num_left:
                yield replace(
                    update,
                    token_ids=update.token_ids[:num_left],
                    logprobs=update.logprobs[:num_left],
                    finish_reason="length",
                    end_logprob=0.0,
                )
                return
            num_left -= len(update.token_ids)
            yield update
