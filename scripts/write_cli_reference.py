#!/usr/bin/env python3
"""Print docs/cli.md, which is made from the commands' own help."""

from jackstay.cli import app

if __name__ == "__main__":
    _, _, reference = app.generate_docs().partition("\n")
    print(f"<!-- Written by `make docs`. -->\n# Command reference\n{reference.rstrip()}")
