"""Thinking first: free text up to a marker or a budget, which the answer then follows."""

from contextlib import aclosing
from dataclasses import replace

from jackstay.core.detokenizer import Detokenizer
from jackstay.core.sequence import Sequence
from jackstay.core.thinking_plan import ThinkingPlan


async def think(sequence: Sequence, plan: ThinkingPlan) -> None:
    job = sequence.make_job(stream=True)
    job = replace(
        job,
        max_tokens=plan.budget,
        end_token_ids=job.end_token_ids + plan.end_token_ids,
        sampling=job.sampling | {"min_tokens": 0},
        num_top_logprobs=None,
    )
    thought = Detokenizer(sequence.services.tokenizer.token_bytes, [plan.end])
    opening = _OpeningTag(plan.opening_tag)
    async with aclosing(thought.read(sequence.generate(job))) as pieces:
        async for piece in pieces:
            text = opening.strip(piece.text, is_last=thought.finish_reason is not None)
            if plan.needs_tag and opening.has_tag is False:
                return  # The model went straight to its answer, which is now written afresh.
            sequence.output.reasoning_output += text
            sequence.notify()
    sequence.keep(thought)
    sequence.output.num_reasoning_tokens = len(thought.token_ids)
    sequence.append(plan.closing)


class _OpeningTag:
    """Drops a tag from the start of a text that arrives in pieces, and the blanks around it."""

    def __init__(self, tag: str) -> None:
        self.has_tag: bool | None = None
        """None until there is enough text to tell."""
        self._tag = tag
        self._held = ""
        self._is_past = False

    def strip(self, text: str, is_last: bool) -> str:
        if self.has_tag is None:
            text = self._held = (self._held + text).lstrip()
            if self._tag.startswith(text) and text != self._tag and not is_last:
                return ""
            self.has_tag = text.startswith(self._tag)
            text = text.removeprefix(self._tag)
        if not self._is_past:
            text = text.lstrip()
            self._is_past = bool(text)
        return text
