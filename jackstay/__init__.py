"""From a Hugging Face model to guided answers from a Triton server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jackstay.errors import (
    AuthenticationError,
    CheckFailedError,
    DeadlineError,
    GuideError,
    JackstayError,
    RequestError,
    ServerError,
    SetupError,
    TruncatedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from jackstay.client import (
        AsyncClient,
        AsyncStream,
        Client,
        Options,
        Program,
        Quote,
        Reply,
        State,
        Stream,
        ToolCall,
        assistant,
        function,
        gen,
        select,
        system,
        user,
    )
    from jackstay.client.batch.label import Labelled, label
    from jackstay.frontends.local import LLM, AsyncLLM
    from jackstay.guides import Guide

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "AsyncStream",
    "AuthenticationError",
    "CheckFailedError",
    "Client",
    "DeadlineError",
    "Guide",
    "GuideError",
    "JackstayError",
    "Labelled",
    "Options",
    "Program",
    "Quote",
    "Reply",
    "RequestError",
    "ServerError",
    "SetupError",
    "State",
    "Stream",
    "ToolCall",
    "TruncatedError",
    "UnavailableError",
    "assistant",
    "function",
    "gen",
    "label",
    "select",
    "system",
    "user",
]

_HOMES = {
    "label": "client.batch.label",
    "Labelled": "client.batch.label",
    "Guide": "guides",
    "LLM": "frontends.local",
    "AsyncLLM": "frontends.local",
}
"""The other names are the client's."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that no process pays for a part that it does not need."""
        if name == "guides":
            return import_module("jackstay.guides")
        if name not in __all__:
            raise AttributeError(f"module 'jackstay' has no attribute {name!r}")
        return getattr(import_module(f"jackstay.{_HOMES.get(name, 'client')}"), name)
