"""A build's plan in words. It needs a model's configs, and neither a GPU nor TensorRT-LLM."""

from collections.abc import Collection, Iterator

from jackstay.backends import get_backend
from jackstay.backends.base import Backend, BuildPlan
from jackstay.backends.choice import CONTAINER_BACKEND, find_backend
from jackstay.config import BuildOptions
from jackstay.models.cache import is_built
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report


def describe_build(
    checkpoint: Checkpoint, options: BuildOptions, triton_backends: Collection[str]
) -> str:
    backend = _choose_backend(checkpoint, options, triton_backends)
    if backend.is_installed():
        backend.check_installed(checkpoint)
    backend.check_model(checkpoint, options)
    source = f"{checkpoint.hub_id} at {checkpoint.revision}" if checkpoint.hub_id else None
    lines = [
        f"Model:   {source or checkpoint.folder} ({checkpoint.architecture})",
        f"Backend: {backend.name}",
        *_describe_steps(checkpoint, backend.plan_build(checkpoint, options)),
        *backend.describe_memory(checkpoint, options),
    ]
    return "\n".join(lines)


def _choose_backend(
    checkpoint: Checkpoint, options: BuildOptions, triton_backends: Collection[str]
) -> Backend:
    if options.backend:
        return get_backend(options.backend)
    if choice := find_backend(checkpoint, None, triton_backends):
        report(f"Backend: {choice.backend.name}, because {choice.reason}")
        return choice.backend
    report(f"Backend: {CONTAINER_BACKEND}, as in NVIDIA's container; TensorRT-LLM is missing here")
    return get_backend(CONTAINER_BACKEND)


def _describe_steps(checkpoint: Checkpoint, plan: BuildPlan | None) -> Iterator[str]:
    steps = ["download the weights, unless they are cached"] if checkpoint.hub_id else []
    if adapter := checkpoint.adapter:
        yield f"Adapter: {adapter.hub_id or adapter.folder}"
        steps.append("merge the adapter into a float32 copy of the model, in the cache")
    if plan is None:
        yield "Engine:  none; the checkpoint is loaded as it is"
    elif adapter:
        yield f"Engine:  {plan.obstacle or 'built from that copy'}"
        steps += (step.replace(str(checkpoint.folder), "COPY") for step in plan.steps)
    else:
        state = " (already built)" if is_built(plan.recipe) else ""
        yield f"Engine:  {plan.obstacle or plan.recipe.folder}{state}"
        steps += plan.steps
    if steps:
        yield "Steps:"
        yield from (f"  {number}. {step}" for number, step in enumerate(steps, 1))
