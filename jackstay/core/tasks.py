"""Running coroutines at once, as one piece of work."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def run_together(parts: list[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the others, and is raised."""
    if len(parts) == 1:
        return [await parts[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in parts]
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first  # Outside the handler, so that it keeps its own cause and context.
