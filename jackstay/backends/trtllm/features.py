"""Which parts of a job a backend honours. Whatever is not listed for it is refused by name."""

from dataclasses import dataclass, fields

from jackstay.core.runtime import Job
from jackstay.errors import RequestError
from jackstay.types import SamplingParams

MAX_SCALE = 1000
"""How far logits may be stretched or shrunk. Overflow would leave no token to sample."""

ESSENTIALS = frozenset(
    {"prompt", "max_tokens", "end_token_ids", "sampling", "guide", "stream", "request_id", "cache"}
)
"""The fields of `Job` that every backend honours."""
SAMPLING = frozenset({"temperature", "top_k", "top_p", "seed"})
PENALTIES = frozenset({"repetition_penalty", "presence_penalty", "frequency_penalty"})
ENGINE_FEATURES = (
    SAMPLING | PENALTIES | {"bad_words", "min_tokens", "logit_bias", "logprobs", "sampled_logprobs"}
)

_ADVICE = {
    "min_p": "Use `top_p`.",
    "sampled_logprobs": "Ask for `logprobs` without a `temperature`.",
    "top_logprobs": "Ask for those of the chosen tokens alone.",
    "prompt_logprobs": "Scoring a given text takes them; `--backend pytorch` without drafts can.",
}


@dataclass(frozen=True)
class Features:
    backend: str
    """As the subject of a refusal."""
    names: frozenset[str]

    def check(self, job: Job) -> None:
        if lacking := sorted(_list_needs(job) - ESSENTIALS - self.names):
            names = ", ".join(f"`{name}`" for name in lacking)
            advice = [_ADVICE[name] for name in lacking if name in _ADVICE]
            raise RequestError(" ".join([f"{self.backend} has no {names}.", *advice]))


def is_greedy(sampling: SamplingParams) -> bool:
    return sampling.get("temperature", 0) < 1 / MAX_SCALE or sampling.get("top_k") == 1


def _list_needs(job: Job) -> set[str]:
    """Every setting and every field that is in use, so that a new one is never ignored."""
    needs = {name for name, value in job.sampling.items() if value}
    if job.sampling.get("repetition_penalty") == 1:
        needs.remove("repetition_penalty")
    if is_greedy(job.sampling):
        needs -= SAMPLING | {"min_p"}
    defaults = type(job)([], 0, ())
    for name in (field.name for field in fields(job)):
        if getattr(job, name) != getattr(defaults, name):
            needs.add(name)
    return (needs - {"num_top_logprobs", "score_from"}) | _list_logprob_needs(job)


def _list_logprob_needs(job: Job) -> set[str]:
    needs = set() if job.score_from is None else {"prompt_logprobs"}
    if job.num_top_logprobs is None or not job.max_tokens:
        return needs
    samples = not is_greedy(job.sampling)
    needs |= {"logprobs", "sampled_logprobs"} if samples else {"logprobs"}
    # Greedy decoding chooses the top token, so it knows one without any ranking.
    if job.num_top_logprobs > (0 if samples else 1):
        needs.add("top_logprobs")
    return needs
