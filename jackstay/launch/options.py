"""Where a server listens and how it is supervised. Each field is a flag of `jackstay serve`."""

from typing import Annotated

from cyclopts import Parameter
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

Port = Annotated[int, Field(ge=0, le=65535)]
Switch = Annotated[bool, Parameter(negative="")]


@Parameter(name="*", group="Server")
class ServerOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key or --allow-no-key."""
    http_port: Port = 8000
    """Triton's HTTP port. For this and the other ports, 0 picks a free one."""
    grpc_port: Port = 8001
    """Triton's gRPC port."""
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

    @property
    def ports(self) -> dict[str, int]:
        """The ports in use, by field name."""
        names = ["http_port", "grpc_port", "metrics_port", *["openai_port"] * self.openai]
        return {name: getattr(self, name) for name in names}

    @property
    def node_names(self) -> list[str]:
        return self.nodes.replace(",", " ").split() if self.nodes else []

    @property
    def num_nodes(self) -> int:
        return len(self.node_names) or 1
