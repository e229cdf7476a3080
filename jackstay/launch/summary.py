"""What a server prints once it is ready."""

import json
import os
import shlex

from jackstay.launch.plan import Plan

_EXAMPLE = {
    "text_input": "What is the year after 2024? Answer:",
    "max_tokens": 20,
    "guided_decoding_guide_type": "regex",
    "guided_decoding_guide": "[0-9]{4}",
}


def summarize(plan: Plan, limits: dict[str, int]) -> str:
    options, deployment = plan.options, plan.deployment
    http_url = plan.url("http", options.http_port)
    rows = {
        "Triton HTTP": http_url,
        "Triton gRPC": plan.url("grpc", options.grpc_port),
        "OpenAI API": options.openai and f"{plan.url('http', options.openai_port)}/v1",
        "Metrics": f"{plan.url('http', options.metrics_port)}/metrics",
    }
    if deployment:
        rows["Limits"] = (
            f"{deployment.max_batch_size} sequences at once, of {limits['max_seq_len']} tokens; "
            f"prompts of {limits['max_prompt_len']}"
        )
    title = f"{deployment.model} ({deployment.backend})" if deployment else plan.repository
    curl = f"curl {shlex.quote(f'{http_url}/v2/models/ensemble/generate')}{_key_header()}"
    return "\n".join(
        [
            f"Ready: {title}, listening on {options.host}",
            *(f"  {name:<12} {value}" for name, value in rows.items() if value),
            "Try it:",
            f"  {curl} -d {shlex.quote(json.dumps(_EXAMPLE))}",
        ]
    )


def _key_header() -> str:
    """The shell fills in the key, so that it is never printed."""
    if os.environ.get("JACKSTAY_API_KEY"):
        return ' -H "Authorization: Bearer $JACKSTAY_API_KEY"'
    if os.environ.get("JACKSTAY_API_KEY_FILE"):
        return ' -H "Authorization: Bearer $(cat "$JACKSTAY_API_KEY_FILE")"'
    return ""
