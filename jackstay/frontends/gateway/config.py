"""What the supervisor tells the gateway. It travels on the command line, so it holds no key."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


class GatewayConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str
    http_port: int
    metrics_port: int
    openai_port: int | None
    grpc_port: int | None
    """None where Triton listens on the public gRPC port itself."""

    triton_grpc_address: str
    triton_http_socket: Path
    triton_metrics_socket: Path
    drain_file: Path

    model_names: tuple[str, ...]
    """What OpenAI requests may call the model. Empty for a repository that is not jackstay's."""
    internal_model: str | None
    """A model that only other models may call."""

    allowed_hosts: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    max_body_bytes: int
