"""The questions that the supervisor asks of its server over HTTP."""

import json
import re
from pathlib import Path

import httpx

from jackstay import errors, types
from jackstay.client.access import KEY_HEADER, bearer
from jackstay.launch.plan import LaunchPlan
from jackstay.launch.workspace import Workspace

_GENERATE = "/v2/models/ensemble/generate"
_PROOF_PATTERN = "#[0-9]"
_PROOF = {
    "text_input": "Go",
    "max_tokens": 8,
    "guided_decoding_guide_type": "regex",
    "guided_decoding_guide": _PROOF_PATTERN,
}
# Triton's batcher refuses a request that has no tensor at all.
_HEALTH_PROBE = {types.HEALTH_PROBE: True, "text_input": ""}
_QUEUE_DEPTH = re.compile(r"^jackstay_queue_depth\S* (\S+)$", re.MULTILINE)
_QUICK_TIMEOUT_S = 2


class Probes:
    """Triton is asked over its private sockets, so that a hang is blamed on the right process."""

    def __init__(self, plan: LaunchPlan, workspace: Workspace) -> None:
        self._plan = plan
        self._server_name = workspace.name
        self._triton = self._connect("http://triton", workspace.http_socket)
        self._metrics = self._connect("http://triton", workspace.metrics_socket)
        self._gateway = self._connect(plan.url("http", plan.options.http_port))
        if plan.api_keys:
            self._gateway.headers[KEY_HEADER] = bearer(plan.api_keys[0])

    def is_ready(self) -> bool:
        """The name tells our server from one that took the port while ours was starting."""
        is_loaded = _get(self._triton, "/v2/health/ready") is not None
        return is_loaded and self._server_name in (_get(self._gateway, "/v2") or "")

    def prove_guides(self) -> dict[str, int]:
        """Send one guided request along the whole path, and return the runtime's limits."""
        timeout_s = self._plan.options.load_timeout_s
        try:
            reply = self._gateway.post(_GENERATE, json=_PROOF, timeout=timeout_s).json()
            if re.fullmatch(_PROOF_PATTERN, reply.get("text_output", "")):
                return self._ask_runtime()
        except httpx.HTTPError as error:
            raise errors.ServerError(f"A first guided request got no reply: {error}") from error
        raise errors.ServerError(f"A first guided request failed: {reply.get('error', reply)}")

    def check_triton(self) -> None:
        """Triton 2.51 stays "ready" when a Python model is dead, so ours are asked themselves."""
        if self._plan.deployment:
            self._ask_runtime()
        elif self._triton.get("/v2/health/live").is_error:
            raise errors.ServerError("Triton is no longer live.")

    def check_gateway(self) -> None:
        """Any reply will do. The gateway refuses this path without asking Triton."""
        self._gateway.get("/")

    def is_idle(self) -> bool:
        """False also where that cannot be known."""
        depth = _QUEUE_DEPTH.search(_get(self._metrics, "/metrics") or "")
        return depth is not None and float(depth[1]) == 0

    def _ask_runtime(self) -> dict[str, int]:
        """Its effective limits. Raises `ServerError` if it knows itself to be dead or stuck."""
        reply = self._triton.post(_GENERATE, json=_HEALTH_PROBE).json()
        if fault := reply.get("error"):
            raise errors.ServerError(f"The runtime failed: {errors.from_wire(fault)}")
        return json.loads(reply["text_output"])

    def _connect(self, url: str, socket: Path | None = None) -> httpx.Client:
        transport = httpx.HTTPTransport(
            uds=str(socket) if socket else None,
            # An idle connection would keep Triton from shutting down.
            limits=httpx.Limits(max_keepalive_connections=0),
            verify=False,  # plain HTTP only; spares loading the certificates
        )
        timeout_s = self._plan.options.hang_timeout_s
        return httpx.Client(base_url=url, transport=transport, timeout=timeout_s, trust_env=False)


def _get(client: httpx.Client, path: str) -> str | None:
    try:
        response = client.get(path, timeout=_QUICK_TIMEOUT_S)
    except httpx.HTTPError:
        return None
    return response.text if response.is_success else None
