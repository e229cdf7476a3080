#!/usr/bin/env python3
"""Write xgrammar_tokenizer_info.json for a model repository made from NVIDIA's templates.

Example: generate_xgrammar_tokenizer_info.py --model_dir tinyllama --output_dir tokenizer_info
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

if not find_spec("jackstay"):
    run_path(f"{Path(__file__).resolve().parents[1]}/scripts/setup_venv.py")["enter_venv"]()

from jackstay.backends.trtllm.tokenizer_info import describe_for_ensemble, write_tokenizer_info
from jackstay.errors import JackstayError
from jackstay.models.sources import fetch_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model_dir", required=True, help="an alias, a hub id or a folder")
    parser.add_argument("--output_dir", required=True, type=Path)
    parser.add_argument("--trust_remote_code", action="store_true")
    args = parser.parse_args()
    try:
        info = describe_for_ensemble(fetch_tokenizer(args.model_dir, args.trust_remote_code))
        print(write_tokenizer_info(info, args.output_dir))
    except (JackstayError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
