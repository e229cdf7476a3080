"""The questions that the supervisor asks of its server over HTTP."""

import json
import re

import httpx

from jackstay import errors, types
from jackstay.client.access import KEY_HEADER, bearer
from jackstay.launch.plan import Plan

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
    def __init__(self, plan: Plan, api_key: str | None) -> None:
        self._plan = plan
        self._triton = plan.url("http", plan.options.http_port)
        self._openai = plan.url("http", plan.options.openai_port)
        self._metrics = plan.url("http", plan.options.metrics_port)
        self._key = {KEY_HEADER: bearer(api_key)} if api_key else {}
        self._http = httpx.Client(
            timeout=plan.options.hang_timeout_s,
            # An idle connection would keep Triton from shutting down.
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
            verify=False,  # plain HTTP only; spares loading the certificates
        )

    def is_ready(self, name: str) -> bool:
        """The name tells our Triton from one that took the port while ours was loading."""
        return (
            self._get(f"{self._triton}/v2/health/ready") is not None
            and name in (self._get(f"{self._triton}/v2", self._key) or "")
            and (not self._plan.options.openai or self._get(f"{self._openai}/health") is not None)
        )

    def prove_guides(self) -> dict[str, int]:
        """Send one guided request along the whole path, and return the runtime's limits."""
        try:
            reply = self._generate("ensemble", _PROOF, self._plan.options.load_timeout_s)
            if re.fullmatch(_PROOF_PATTERN, reply.get("text_output", "")):
                return self._ask_runtime()
        except httpx.HTTPError as error:
            raise errors.ServerError(f"A first guided request got no reply: {error}") from error
        raise errors.ServerError(f"A first guided request failed: {reply.get('error', reply)}")

    def check_triton(self) -> None:
        """Triton 2.51 stays "ready" when a Python model is dead, so ours are asked themselves."""
        if self._plan.deployment:
            self._ask_runtime()
        elif self._http.get(f"{self._triton}/v2/health/live").is_error:
            raise errors.ServerError("Triton is no longer live.")

    def check_openai(self) -> None:
        self._http.get(f"{self._openai}/health/live")

    def is_idle(self) -> bool:
        """False also where that cannot be known."""
        depth = _QUEUE_DEPTH.search(self._get(f"{self._metrics}/metrics") or "")
        return depth is not None and float(depth[1]) == 0

    def _ask_runtime(self) -> dict[str, int]:
        """Its effective limits. Raises `ServerError` if it knows itself to be dead or stuck."""
        reply = self._generate("ensemble", _HEALTH_PROBE)
        if fault := reply.get("error"):
            raise errors.ServerError(f"The runtime failed: {errors.from_wire(fault)}")
        return json.loads(reply["text_output"])

    def _generate(self, model: str, body: dict, timeout_s: float | None = None) -> dict:
        url = f"{self._triton}/v2/models/{model}/generate"
        timeout = timeout_s or self._http.timeout
        return self._http.post(url, json=body, headers=self._key, timeout=timeout).json()

    def _get(self, url: str, headers: dict[str, str] | None = None) -> str | None:
        try:
            response = self._http.get(url, headers=headers, timeout=_QUICK_TIMEOUT_S)
        except httpx.HTTPError:
            return None
        return response.text if response.is_success else None
