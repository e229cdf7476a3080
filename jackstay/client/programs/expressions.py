"""What a program can append to its state. An expression only describes; the state runs it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from jackstay.client.requests import Options
from jackstay.errors import RequestError
from jackstay.guides import Guide


@dataclass(frozen=True)
class Gen:
    name: str | None
    output: Any
    options: Options


@dataclass(frozen=True)
class BeginTurn:
    role: str


@dataclass(frozen=True)
class EndTurn:
    pass


Step = str | Gen | BeginTurn | EndTurn


@dataclass(frozen=True)
class Expression:
    steps: tuple[Step, ...]

    def __add__(self, other: "Expression | str") -> "Expression":
        return Expression(self.steps + steps_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(steps_of(other) + self.steps)

    def __format__(self, _: str) -> str:
        raise TypeError("join text and gen() with +: an f-string would turn gen() into text")


def steps_of(part: Expression | str) -> tuple[Step, ...]:
    if isinstance(part, Expression):
        return part.steps
    if isinstance(part, str):
        return (part,)
    raise TypeError(f"a program appends text, turns and gen(), not {type(part).__name__}")


def gen(
    name: str | None = None,
    output: Any = None,
    *,
    regex: str | None = None,
    choices: Iterable[str] | None = None,
    json_schema: Any = None,
    **options: Unpack[Options],
) -> Expression:
    """Generate here, and keep the value as `state[name]`.

    `output` is a type or a `Guide`, as for `Client.generate`; the others are shorthands.
    """
    if sum(guide is not None for guide in (output, regex, choices, json_schema)) > 1:
        raise RequestError("gen() takes one of output, regex, choices and json_schema")
    refuse_prompt_options(options)
    if regex is not None:
        output = Guide.regex(regex)
    if choices is not None:
        output = Guide.choice(choices)
    if json_schema is not None:
        output = Guide.json_schema(json_schema)
    return Expression((Gen(name, output, options),))


def select(name: str, choices: Iterable[str], **options: Unpack[Options]) -> Expression:
    """Generate one of `choices`."""
    return gen(name, choices=choices, **options)


def system(content: Expression | str) -> Expression:
    return _turn("system", content)


def user(content: Expression | str) -> Expression:
    return _turn("user", content)


def assistant(content: Expression | str) -> Expression:
    return _turn("assistant", content)


def refuse_prompt_options(options: Options) -> None:
    if names := options.keys() & {"system", "raw", "reply_prefix"}:
        raise RequestError(f"a program writes its own prompt, and takes no {min(names)} option")


def _turn(role: str, content: Expression | str) -> Expression:
    return Expression((BeginTurn(role), *steps_of(content), EndTurn()))
