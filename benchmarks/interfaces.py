"""Each feature through each interface that users call, on a short text and one ten times as long.

The interfaces take turns at the same prompts, each with a cache of its own. It exits with 1 if any
of them answers differently.

    python -m benchmarks.interfaces smollm2-135m
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cyclopts
from pydantic import BaseModel

import jackstay
from benchmarks.server_load import serve_model
from jackstay.bench.workload import Workload
from jackstay.config import ModelSettings

WORKLOADS = Path(__file__).with_name("workloads")
TOPICS = ["travel", "food", "calendar", "shopping", "home"]
NUM_IN_FLIGHT = 16


class Topic(BaseModel):
    topic: str
    is_urgent: bool


class Keyword(BaseModel):
    keyword: jackstay.Quote


def open_ticket(topic: str, is_urgent: bool) -> None:
    """Open a ticket for a request."""


def ask(client: jackstay.Client, text: str, output: Any, **options: Any) -> str:
    messages = [
        {"role": "user", "content": "Describe this request as JSON: Find me a cheap tent."},
        {"role": "assistant", "content": '{"topic": "shopping", "is_urgent": false}'},
        {"role": "user", "content": f"Describe this request as JSON: {text}"},
    ]
    try:
        reply = client.reply(messages, output, max_tokens=32, **options)
    except jackstay.TruncatedError:
        return "cut"
    return reply.text + "".join(str(call.arguments) for call in reply.tool_calls)


def score(client: jackstay.Client, text: str) -> str:
    scores = client.score(f"{text}\nName the topic of this in one word.", TOPICS)
    return max(scores, key=scores.__getitem__)


FEATURES: dict[str, Callable[[jackstay.Client, str], str]] = {
    "schema": lambda client, text: ask(client, text, Topic),
    "logprobs": lambda client, text: ask(client, text, Topic, top_logprobs=5),
    "quote": lambda client, text: ask(client, text, Keyword),
    "tool call": lambda c, text: ask(c, text, None, tools=[open_ticket], tool_choice="required"),
    "score": score,
}


def compare(name: str, clients: dict[str, jackstay.Client], turns: list[Any], run: Any) -> bool:
    """Print the mean time of a turn. False if the answers differ."""
    seconds, answers = defaultdict(list), defaultdict(list)
    interfaces = list(clients)
    for number, turn in enumerate(turns):
        first = number % len(interfaces)
        for interface in interfaces[first:] + interfaces[:first]:
            start = time.perf_counter()
            answers[interface].append(run(clients[interface], turn))
            seconds[interface].append(time.perf_counter() - start)
    times = " | ".join(f"{statistics.fmean(seconds[each]) * 1000:.0f}" for each in interfaces)
    agree = all(some == answers[interfaces[0]] for some in answers.values())
    print(f"| {name} | {times} |{'' if agree else ' ANSWERS DIFFER'}", flush=True)
    return agree


def main(model: str = "smollm2-135m", *, turns: int = 4) -> None:
    rows = Workload.read(WORKLOADS / "slots.jsonl").rows
    texts = [row.messages[-1].content for row in rows]
    sizes = {
        "short": texts[:turns],
        "10×": [" ".join(texts[at :: len(texts) // 10]) for at in range(turns)],
    }
    with ExitStack() as stack:
        server = stack.enter_context(serve_model(model, ModelSettings(backend="cpu")))
        urls = {"gRPC": server.grpc_url, "HTTP": server.http_url, "OpenAI": server.openai_url}
        clients: dict[str, jackstay.Client] = {"LLM": jackstay.LLM(model, "cpu")}
        clients |= {name: jackstay.Client(url) for name, url in urls.items()}
        for client in clients.values():
            stack.enter_context(client)
        time.sleep(20)  # Both runtimes warm up while they are idle.
        print(f"| Milliseconds | {' | '.join(clients)} |")
        agreements = []
        for name, feature in FEATURES.items():
            for size, some in sizes.items():
                # The first word keeps one feature from finding another's prompts in the cache.
                tagged = [f"({name}) {text}" for text in some]
                agreements.append(compare(f"{name}, {size}", clients, tagged, feature))
        lists = [texts[at * NUM_IN_FLIGHT :][:NUM_IN_FLIGHT] for at in range(turns)]
        sentence = jackstay.Guide.regex(r"[A-Z][a-z]+( [a-z]+){2,6}\.")
        agreements.append(
            compare(
                f"{NUM_IN_FLIGHT} at once",
                clients,
                lists,
                lambda client, some: client.generate_many(some, sentence, progress=False),
            )
        )
    sys.exit(not all(agreements))


if __name__ == "__main__":
    cyclopts.run(main)
