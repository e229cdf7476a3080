"""Triton's HTTP endpoints as curl sees them, with nothing of our client in between."""

import json
import time
from dataclasses import dataclass

import httpx

from benchmarks.server_load import read_metrics

HTTP = httpx.Client(timeout=120, trust_env=False)


@dataclass
class Answer:
    status: int
    events: list

    @property
    def error(self):
        return self.events[-1].get("error")

    @property
    def text(self):
        return "".join(event["text_output"] for event in self.events)

    @property
    def last(self):
        return self.events[-1]


def url(server, endpoint, model="ensemble"):
    return f"{server.http_url}/v2/models/{model}/{endpoint}"


def post(server, body, stream=False, model="ensemble"):
    if not stream:
        response = HTTP.post(url(server, "generate", model), json=body)
        return Answer(response.status_code, [response.json()])
    response = HTTP.post(url(server, "generate_stream", model), json={**body, "stream": True})
    events = [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n") if line]
    return Answer(response.status_code, events)


def wait_for_metrics(server, **expected):
    """The metrics, once those that are named have these values."""
    for _ in range(600):
        metrics = read_metrics(server.metrics_url)
        if expected.items() <= metrics.items():
            return metrics
        time.sleep(0.05)
    raise AssertionError(f"expected {expected}, and got {metrics}")
