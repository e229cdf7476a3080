"""Where a server listens and how it is supervised. Each field is a flag of `jackstay serve`."""

import re
from typing import Annotated

from cyclopts import Parameter
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

Port = Annotated[int, Field(ge=0, le=65535)]
Switch = Annotated[bool, Parameter(negative="")]

_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])"
_ORIGIN = rf"[a-z][a-z0-9+.-]*://{_HOST}(:[0-9]+)?"


@Parameter(name="*", group="Server")
class ServerOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key or --allow-no-key."""
    http_port: Port = 8000
    """The port of Triton's HTTP API. For this and the other ports, 0 picks a free one."""
    grpc_port: Port = 8001
    """The port of Triton's gRPC API."""
    metrics_port: Port = 8002
    """The port of the Prometheus metrics."""
    openai_port: Port = 9000
    """The port of the OpenAI API."""
    openai: bool = True
    """Start the OpenAI API."""
    allow_no_key: Switch = False
    """Listen beyond loopback without an API key."""
    allow_admin: Switch = False
    """Open Triton's repository, shared-memory, logging and tracing endpoints, behind the key."""
    allowed_hosts: str | None = None
    """Further names, such as a proxy's, by which a loopback server without a key may be called."""
    allowed_origins: str | None = None
    """Web pages that may call the server, such as https://app.example.com, with commas between."""
    max_body_mib: int = Field(16, ge=1, lt=2048)
    """The largest request."""
    drain_timeout_s: PositiveFloat = 30
    """How long requests in flight may take to finish after SIGTERM or Ctrl-C."""
    hang_timeout_s: PositiveFloat = 20
    """How long a process may leave a health probe unanswered before the server is ended."""
    load_timeout_s: PositiveFloat = 1800
    """How long the model may take to load."""
    nodes: str | None = None
    """For pytorch across machines: their host names, with commas between, this one first."""
    verbose: Switch = False
    """Show all of Triton's log, not only its warnings and errors."""

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, names: str | None) -> str | None:
        return _check_each(names, _HOST, "a host name without a port")

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: str | None) -> str | None:
        return _check_each(origins, _ORIGIN, "an origin like https://app.example.com, with no path")

    @property
    def ports(self) -> dict[str, int]:
        """The ports in use, by field name."""
        names = ["http_port", "grpc_port", "metrics_port", *["openai_port"] * self.openai]
        return {name: getattr(self, name) for name in names}

    @property
    def node_names(self) -> list[str]:
        return split_list(self.nodes)

    @property
    def num_nodes(self) -> int:
        return len(self.node_names) or 1


def split_list(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def _check_each(text: str | None, pattern: str, description: str) -> str | None:
    items = [item.lower() for item in split_list(text)]
    for item in items:
        if not re.fullmatch(pattern, item):
            raise ValueError(f"{item!r} is not {description}")
    return ",".join(items) or None
