"""Runs the checks in turn."""

import re
from dataclasses import dataclass
from typing import Literal

from jackstay.errors import AuthenticationError, JackstayError, RequestError, UnavailableError
from jackstay.verify.checks import CHECKS, Check
from jackstay.verify.subject import Failure, Skip, Subject

# How a backend, and a client on a `/v1` URL, refuse by name what they lack.
_UNSUPPORTED = re.compile("has no `|does not take ")


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["pass", "FAIL", "skip"]
    detail: str


async def run_suite(subject: Subject) -> list[Result]:
    """A server that cannot be asked at all is an error, not a result."""
    try:
        await subject.ask(max_tokens=1)
    except (UnavailableError, AuthenticationError):
        raise
    except JackstayError:
        pass  # The checks will say what fails.
    return [await _run(check, subject) for check in CHECKS]


async def _run(check: Check, subject: Subject) -> Result:
    name = check.__name__.replace("_", " ")
    try:
        return Result(name, "pass", await check(subject))
    except Skip as reason:
        return Result(name, "skip", str(reason))
    except (Failure, JackstayError) as error:
        is_unsupported = isinstance(error, RequestError) and _UNSUPPORTED.search(str(error))
        return Result(name, "skip" if is_unsupported else "FAIL", str(error))
