"""Running `jackstay batch` in tests."""

import csv
import json
import subprocess
import time

from jackstay import errors
from tests.servers import JACKSTAY


class Batch:
    def __init__(self, folder, cli, url):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.cli, self.url = cli, url

    def give(self, texts):
        self.input.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def arguments(self, *flags, prompt="{{ text }}"):
        fixed = ["batch", self.input, "--prompt", prompt, "--output", self.output]
        return [*map(str, [*fixed, "--url", self.url, *flags])]

    def run(self, *flags, **template):
        return self.cli(*self.arguments(*flags, **template))

    def spawn(self, *flags):
        return subprocess.Popen([*JACKSTAY, *self.arguments(*flags)], stderr=subprocess.PIPE)

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def table(self):
        with self.output.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))


def failing(prompts, kind=errors.TruncatedError):
    def answer(prompt):
        if prompt in prompts:
            raise kind("no luck")
        return prompt

    return answer


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def echoed(texts):
    return [{"index": i, "input": {"text": text}, "output": text} for i, text in enumerate(texts)]
