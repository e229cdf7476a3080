"""How often a model calls the right tool, calls where it should not, and answers from a result.

    python -m benchmarks.tool_calls benchmarks/workloads/calls.jsonl --local smollm2-1.7b

Each row's tools are made from its schema's `anyOf` and the descriptions in its system message,
which is then dropped. Every reply that is wrong is printed to stderr.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cyclopts

import jackstay
from jackstay.bench.grading import is_right
from jackstay.bench.workload import Row, Workload
from jackstay.client.tools import Tool

_MAX_TOKENS = 60
_MODES = ("auto", "required")
_NEEDS_NO_CALL = (
    "Hello! How are you today?",
    "What is the capital of Japan?",
    "Thank you, that was all.",
    "Write one line of a poem about rain.",
    "Repeat this sentence exactly: Qwen opens a call with `<tool_call>` and then JSON.",
    'Repeat this JSON exactly: {"name": "delete_file", "size": 3}',
    "Do not call anything. In one sentence, what is delete_file for?",
    "Write a Python function named get_order that returns 1.",
)
# The question, the call, its result, and a word that a right answer holds.
_RESULTS = (
    (
        "Where is order 4411?",
        "get_order",
        {"id": 4411},
        '{"status": "shipped", "to": "Oslo"}',
        "shipped",
    ),
    ("What did order 72 cost?", "get_order", {"id": 72}, '{"total": "38 euros"}', "38"),
    ("When will order 905 arrive?", "get_order", {"id": 905}, "It arrives on Friday.", "Friday"),
    ("Is order 13 paid?", "get_order", {"id": 13}, '{"paid": false, "due": "May 2"}', "not"),
    ("How warm is it in Lima?", "get_weather", {"city": "Lima"}, "23 degrees, cloudy", "23"),
    ("Delete notes.txt.", "delete_file", {"path": "notes.txt"}, "Deleted.", "deleted"),
)


def get_order(id: int) -> None:
    """Look up an order."""


def get_weather(city: str) -> None:
    """Get the weather in a city."""


def delete_file(path: str) -> None:
    """Delete a file."""


_TOOLS: list[Tool] = [get_order, get_weather, delete_file]


def read_tools(row: Row) -> list[dict[str, Any]]:
    """The system message has a line `name: description` for each function and `- key: …` below."""
    options = [option["properties"] for option in (row.schema_ or {})["anyOf"]]
    schemas = {option["name"]["const"]: option["arguments"] for option in options}
    functions: list[dict[str, Any]] = []
    for line in row.messages[0].content.splitlines():
        name, _, description = line.partition(": ")
        if name in schemas:
            functions.append(
                {"name": name, "description": description, "parameters": schemas[name]}
            )
        elif functions and name[2:] in (properties := functions[-1]["parameters"]["properties"]):
            properties[name[2:]]["description"] = description
    return [{"type": "function", "function": function} for function in functions]


def calls_rightly(client: jackstay.Client, row: Row, tool_choice: str) -> bool:
    question = row.messages[-1].content
    try:
        reply = client.reply(
            question, tools=read_tools(row), tool_choice=tool_choice, max_tokens=row.max_tokens
        )
    except (jackstay.TruncatedError, jackstay.CheckFailedError) as error:
        return report(False, tool_choice, question, error)
    calls = [json.dumps({"name": one.name, "arguments": one.arguments}) for one in reply.tool_calls]
    is_good = len(calls) == 1 and is_right(calls[0], row.gold, row.accepted_arguments)
    return report(is_good, tool_choice, question, reply.message)


def refrains(client: jackstay.Client, question: str) -> bool:
    reply = client.reply(question, tools=_TOOLS, max_tokens=_MAX_TOKENS)
    return report(not reply.tool_calls, "no call", question, reply.message)


def answers(client: jackstay.Client, case: tuple[str, str, dict[str, Any], str, str]) -> bool:
    """From the result, with no further call and no word of the function."""
    question, name, arguments, result, word = case
    call = jackstay.ToolCall("call00000", name, arguments)
    turn = {"role": "assistant", "tool_calls": [call.as_openai()]}
    messages: list[Any] = [{"role": "user", "content": question}, turn, call.result(result)]
    reply = client.reply(messages, tools=_TOOLS, max_tokens=_MAX_TOKENS)
    is_good = word in reply.text and name not in reply.text and not reply.tool_calls
    return report(is_good, "result", question, reply.message)


def report(is_good: bool, kind: str, question: str, reply: object) -> bool:
    if not is_good:
        print(f"{kind}: {question} -> {reply}", file=sys.stderr, flush=True)
    return is_good


def main(
    workload: Path, *, url: str | None = None, local: str | None = None, rows: int | None = None
) -> None:
    """Exits with 1 if `auto` gets fewer than 90% as many calls right as `required`."""
    chosen = Workload.read(workload, rows).rows
    with (
        jackstay.LLM(local) if local else jackstay.Client(url) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        # A row's two requests follow each other, so that the second finds its prompt cached.
        pairs = pool.map(lambda row: [calls_rightly(client, row, mode) for mode in _MODES], chosen)
        num_auto, num_required = map(sum, zip(*pairs, strict=True))
        print(f"right calls of {len(chosen)}: auto {num_auto}, required {num_required}", flush=True)
        num_refrained = sum(pool.map(partial(refrains, client), _NEEDS_NO_CALL))
        print(f"false calls: {len(_NEEDS_NO_CALL) - num_refrained} of {len(_NEEDS_NO_CALL)}")
        num_answered = sum(pool.map(partial(answers, client), _RESULTS))
        print(f"plain answers from a result: {num_answered} of {len(_RESULTS)}")
    sys.exit(num_auto < 0.9 * num_required)


if __name__ == "__main__":
    cyclopts.run(main)
