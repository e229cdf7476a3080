"""Talking to a server: typed clients, programs and batches. Imports no torch."""

from jackstay.client.async_client import AsyncClient
from jackstay.client.outputs import Quote
from jackstay.client.programs import Program, State, assistant, function, gen, select, system, user
from jackstay.client.replies import AsyncStream, Reply, Stream
from jackstay.client.requests import Options
from jackstay.client.sync_client import Client
from jackstay.client.tools import ToolCall

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Options",
    "Program",
    "Quote",
    "Reply",
    "State",
    "Stream",
    "ToolCall",
    "assistant",
    "function",
    "gen",
    "select",
    "system",
    "user",
]
