#!/usr/bin/env python3
"""Fill the ${name} placeholders of a Triton config.pbtxt, and name those that are left.

Example: fill_template.py -i repo/ensemble/config.pbtxt triton_max_batch_size:64
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

if not find_spec("jackstay"):
    run_path(f"{Path(__file__).resolve().parents[1]}/scripts/setup_venv.py")["enter_venv"]()

from jackstay.errors import SetupError
from jackstay.repository.placeholders import fill_file, parse_substitutions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file_path", type=Path)
    parser.add_argument("substitutions", help=r"key:value,key:value; write a comma as \,")
    parser.add_argument("-i", "--in_place", action="store_true", help="rewrite the file")
    args = parser.parse_args()
    try:
        text = fill_file(args.file_path, parse_substitutions(args.substitutions), args.in_place)
    except SetupError as error:
        sys.exit(f"error: {error}")
    if not args.in_place:
        print(text, end="")


if __name__ == "__main__":
    main()
