"""Notes on a build's progress."""

import sys


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
