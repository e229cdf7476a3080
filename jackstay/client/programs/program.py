"""Running a program's function, once or over many inputs."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache, update_wrapper
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Unpack, overload

from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.client.programs.expressions import refuse_prompt_options
from jackstay.client.programs.run import Run
from jackstay.client.programs.state import State
from jackstay.client.requests import Options
from jackstay.client.sync_client import Client
from jackstay.errors import JackstayError

P = ParamSpec("P")

_default_client = cache(Client)


class Program(Generic[P]):
    def __init__(
        self, body: Callable[Concatenate[State, P], Any], client: Client | None, defaults: Options
    ) -> None:
        update_wrapper(self, body)
        self._body = body
        self._client = client
        self._defaults = defaults

    def __call__(self, state: State, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run as part of another program, on that program's state."""
        return self._body(state, *args, **kwargs)

    def using(self, client: Client | None = None, **defaults: Unpack[Options]) -> "Program[P]":
        """The same program on `client`, with defaults for each `gen()`."""
        refuse_prompt_options(defaults)
        return Program(self._body, client or self._client, self._defaults | defaults)

    def run(self, /, *args: P.args, **kwargs: P.kwargs) -> State:
        """The program's state, once it and all of its branches have finished."""
        return self._finish(self._new_run(), args, kwargs)

    @overload
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = ...,
        return_exceptions: Literal[False] = False,
    ) -> list[State]: ...
    @overload
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = ...,
        return_exceptions: bool,
    ) -> list[State | JackstayError]: ...
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """A state for each mapping of arguments, in order, with `concurrency` runs at a time.

        The first error cancels the rest, unless `return_exceptions` puts errors in the list.
        """
        runs = [(self._new_run(), arguments) for arguments in inputs]
        with ThreadPoolExecutor(concurrency, thread_name_prefix="jackstay-program") as threads:
            try:
                futures = [threads.submit(self._finish, run, (), kwargs) for run, kwargs in runs]
                for future in as_completed(futures):
                    if not (return_exceptions and isinstance(future.exception(), JackstayError)):
                        future.result()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for run, _ in runs:
                    run.cancel()
                raise
        return [future.exception() or future.result() for future in futures]

    def _new_run(self) -> Run:
        return Run((self._client or _default_client()).aio, self._defaults)

    def _finish(self, run: Run, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> State:
        state = State(run)
        try:
            state.ret_value = self._body(state, *args, **kwargs)
            state.wait()
            run.wait()
        except BaseException:
            run.cancel()
            raise
        return state


def function(body: Callable[Concatenate[State, P], Any]) -> Program[P]:
    """Make a program of a function whose first parameter is its `State`."""
    return Program(body, None, Options())
