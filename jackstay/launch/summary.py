"""What a server prints once it is ready."""

import json
import os
import shlex

from jackstay.launch.plan import LaunchPlan

_EXAMPLE = {
    "text_input": "What is the year after 2024? Answer:",
    "max_tokens": 20,
    "guided_decoding_guide_type": "regex",
    "guided_decoding_guide": "[0-9]{4}",
}


def summarize(plan: LaunchPlan, limits: dict[str, int]) -> str:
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
    curl = f"{_curl_with_key()} {shlex.quote(f'{http_url}/v2/models/ensemble/generate')}"
    return "\n".join(
        [
            f"Ready: {title}, listening on {options.host}",
            *(f"  {name:<12} {value}" for name, value in rows.items() if value),
            "Try it:",
            f"  {curl} -d {shlex.quote(json.dumps(_EXAMPLE))}",
        ]
    )


def _curl_with_key() -> str:
    """The shell pipes in the first key, so that it is neither printed nor on a command line."""
    if os.environ.get("JACKSTAY_API_KEY"):
        first_key = "printenv JACKSTAY_API_KEY | grep -m1 ."
    elif os.environ.get("JACKSTAY_API_KEY_FILE"):
        first_key = 'grep -m1 . "$JACKSTAY_API_KEY_FILE"'
    else:
        return "curl"
    return f"printf 'Authorization: Bearer %s' \"$({first_key})\" | curl -H @-"
