"""Running a program's function, once or over many inputs."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache, update_wrapper
from inspect import Parameter, signature
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Unpack, overload

from jackstay.client.async_client import AsyncClient
from jackstay.client.concurrency import DEFAULT_CONCURRENCY
from jackstay.client.programs.expressions import refuse_prompt_options
from jackstay.client.programs.run import BranchPath, Run
from jackstay.client.programs.state import State
from jackstay.client.progress import progress_bar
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

    def run(self, /, *args: Any, **kwargs: Any) -> State:
        """The program's state, once it and all of its branches have finished.

        A keyword such as `temperature` is a default for each `gen()`, unless the function takes it.
        """
        names = [name for name in kwargs if self._is_option(name)]
        program = self.using(**{name: kwargs.pop(name) for name in names})
        return self._finish(program._new_run(), (), args, kwargs)

    @overload
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[State]: ...
    @overload
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[State | JackstayError]: ...
    def run_batch(
        self,
        inputs: Iterable[Mapping[str, Any]],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """A state for each mapping of arguments, in order, with `concurrency` runs at a time.

        The first error cancels the rest, unless `return_exceptions` puts errors in the list.
        `progress` shows a bar once the batch has taken a few seconds.
        """
        program = self.using(**options)
        runs = [(program._new_run(), arguments) for arguments in inputs]
        is_shown = self._choose_client().shows_progress if progress is None else progress
        with (
            progress_bar(len(runs), "runs", is_shown) as bar,
            ThreadPoolExecutor(concurrency, thread_name_prefix="jackstay-program") as threads,
        ):
            try:
                futures = [
                    threads.submit(self._finish, run, (number,), (), kwargs)
                    for number, (run, kwargs) in enumerate(runs)
                ]
                for future in as_completed(futures):
                    if not (return_exceptions and isinstance(future.exception(), JackstayError)):
                        future.result()
                    bar.update()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for run, _ in runs:
                    run.cancel()
                raise
        return [future.exception() or future.result() for future in futures]

    def _is_option(self, name: str) -> bool:
        parameters = signature(self._body).parameters
        takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
        return name in Options.__optional_keys__ and name not in parameters and not takes_any

    def _choose_client(self) -> AsyncClient:
        return (self._client or _default_client()).aio

    def _new_run(self) -> Run:
        return Run(self._choose_client(), self._defaults)

    def _finish(
        self, run: Run, path: BranchPath, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> State:
        state = State(run, path)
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
