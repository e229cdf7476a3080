"""Every failure that jackstay expects, and how one crosses the wire."""

import json
import re
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pydantic import ValidationError


class JackstayError(Exception):
    """A failure whose message is meant for the user."""

    code: ClassVar[str] = "error"
    http_status: ClassVar[int] = 500

    def to_wire(self) -> str:
        """Tag the message with its kind: a Triton gRPC stream carries no status code."""
        return f"[{self.code}] {self}"


class SetupError(JackstayError):
    """A model cannot be fetched, built, rendered or launched as asked."""

    code = "setup"


class RequestError(JackstayError):
    """The request is malformed, out of range or unsupported."""

    code = "invalid_request"
    http_status = 400


class GuideError(RequestError):
    """The guide is malformed, unsatisfiable, unsupported or past a limit."""

    code = "invalid_guide"


class TruncatedError(RequestError):
    """`max_tokens` ended a guided reply before its grammar was finished."""

    code = "truncated"

    def __init__(self, message: str, partial_text: str = "") -> None:
        super().__init__(message)
        self.partial_text = partial_text
        """The reply as far as it got. It does not satisfy the guide."""

    def to_wire(self) -> str:
        return f"{super().to_wire()} partial_text={json.dumps(self.partial_text)}"


class CheckFailedError(RequestError):
    """A finished text does not satisfy its guide."""

    code = "check_failed"


class AuthenticationError(JackstayError):
    """The API key is missing or wrong."""

    code = "unauthenticated"
    http_status = 401


class ForbiddenError(JackstayError):
    """The server takes no calls from this web page, under this host name or to this model."""

    code = "forbidden"
    http_status = 403


class TooLargeError(RequestError):
    """The request's body is past the server's limit."""

    code = "request_too_large"
    http_status = 413


class UnavailableError(JackstayError):
    """The server cannot be reached, is full or is shutting down. Worth another try."""

    code = "unavailable"
    http_status = 503


class DeadlineError(JackstayError):
    """The request ran out of time."""

    code = "deadline"
    http_status = 504


class ServerError(JackstayError):
    """The server failed through no fault of the request."""

    code = "internal"


_BY_CODE = {
    kind.code: kind
    for kind in (
        RequestError,
        GuideError,
        TruncatedError,
        CheckFailedError,
        AuthenticationError,
        ForbiddenError,
        TooLargeError,
        UnavailableError,
        DeadlineError,
        ServerError,
    )
}
_TAG = re.compile(rf"\[({'|'.join(_BY_CODE)})\] ")
_PARTIAL_TEXT = re.compile(r' partial_text=("(?:[ !#-\[\]-~]|\\["\\bfnrt]|\\u[0-9a-f]{4})*+")\Z')


def from_wire(message: str, untagged: type[JackstayError] = ServerError) -> JackstayError:
    """Undo `to_wire`, dropping what Triton put in front. Triton's own errors have no tag."""
    if not (tag := _TAG.search(message)):
        return untagged(message)
    kind, message = _BY_CODE[tag[1]], message[tag.end() :]
    if kind is TruncatedError and (partial := _PARTIAL_TEXT.search(message)):
        return TruncatedError(message[: partial.start()], json.loads(partial[1]))
    return kind(message)


def first_fault(error: "ValidationError") -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'content'}: {fault['msg']}"
