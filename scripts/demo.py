#!/usr/bin/env python3
"""Serve a model, show a reply for each type of guide, and stop."""

import sys

import cyclopts

from jackstay.client import Client
from jackstay.config import ModelSettings
from jackstay.errors import JackstayError
from jackstay.guides import Guide
from jackstay.launch.options import ServerOptions
from jackstay.launch.serve import serving
from jackstay.launch.supervisor import interrupt_on_signals

DEFAULTS = ModelSettings()
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "born": {"type": "integer", "minimum": 1, "maximum": 2100},
    },
    "required": ["name", "born"],
}
EXAMPLES = [
    ("What is the capital of France?", None),
    ("List the three primary colours as a JSON array of strings.", Guide.json()),
    ("Ada Lovelace was born in 1815. Give her name and year of birth.", Guide.json_schema(PERSON)),
    ("In which year did people first land on the Moon?", Guide.regex(r"\d{4}")),
    ("What is 2 + 3?", Guide.ebnf('root ::= number " + " number " = " number\nnumber ::= [0-9]')),
    ("Is this review positive or negative? 'I loved it.'", Guide.choice(["positive", "negative"])),
]


def demo(model: str = "smollm2-360m", /, *, settings: ModelSettings = DEFAULTS) -> None:
    interrupt_on_signals()
    free_ports = ServerOptions(http_port=0, grpc_port=0, metrics_port=0, openai=False)
    with serving(model, settings, free_ports) as server:
        plan = server.plan
        with Client(plan.url("grpc", plan.options.grpc_port)) as client:
            for prompt, guide in EXAMPLES:
                print(f"\nGuide:  {guide.kind if guide else 'none'}\nPrompt: {prompt}")
                print(f"Reply:  {client.reply(prompt, guide, max_tokens=200).text}", flush=True)
        print()
    print(f"To keep a server running: make serve MODEL={model}")


if __name__ == "__main__":
    try:
        cyclopts.run(demo)
    except JackstayError as error:
        sys.exit(f"error: {error}")
