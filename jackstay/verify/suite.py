"""Runs the checks in turn."""

from dataclasses import dataclass
from typing import Literal

from jackstay.client.transports import Transport
from jackstay.errors import AuthenticationError, JackstayError, UnavailableError
from jackstay.verify.checks import CHECKS, Check
from jackstay.verify.subject import Failure, Skip, Subject


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["pass", "FAIL", "skip"]
    detail: str


async def run_suite(transport: Transport, metrics_url: str | None = None) -> list[Result]:
    """Closes the transport. A server that cannot be asked at all is an error, not a result."""
    async with transport:
        subject = Subject(transport, metrics_url)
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
        return Result(name, "FAIL", str(error))
