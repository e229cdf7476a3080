"""The machine that the stand-ins pretend to be, and their log."""

import json
import os
from pathlib import Path


def _folder():
    return Path(os.environ["STANDIN_DIR"])


def read(setting):
    return json.loads((_folder() / "machine.json").read_text())[setting]


def has_engines():
    return read("version") < "1.3"


def read_fault():
    path = _folder() / "fault"
    return path.read_text() if path.exists() else ""


def record(kind, **facts):
    with (_folder() / "events.jsonl").open("ab", buffering=0) as log:
        log.write(json.dumps({"kind": kind, **facts}, default=str).encode() + b"\n")
