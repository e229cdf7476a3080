#!/usr/bin/env python3
"""Convert a Hugging Face model to a TensorRT-LLM checkpoint, for trtllm-build.

Example: convert_checkpoint.py --model_dir tinyllama --output_dir checkpoint --dtype float16
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import get_args

if not find_spec("jackstay"):
    run_path(f"{Path(__file__).resolve().parents[1]}/scripts/setup_venv.py")["enter_venv"]()

from jackstay.backends.trtllm.convert import Conversion, convert_checkpoint
from jackstay.backends.trtllm.engine_build import require_engine_builder
from jackstay.config import Dtype
from jackstay.errors import JackstayError
from jackstay.models.sources import fetch_checkpoint, fetch_weights

PRECISIONS = {"int8": "int8", "int4": "int4", "int4_awq": "awq"}


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model_dir", required=True, help="an alias, a hub id or a folder")
    parser.add_argument("--output_dir", type=Path, default="tllm_checkpoint")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="auto")
    parser.add_argument("--tp_size", type=count, default=1)
    parser.add_argument("--pp_size", type=count, default=1)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--use_weight_only", action="store_true")
    weights.add_argument("--use_fp8", action="store_true")
    parser.add_argument("--weight_only_precision", choices=PRECISIONS, nargs="?", const="int8")
    parser.add_argument("--group_size", type=count)
    parser.add_argument("--fp8_kv_cache", action="store_true")
    parser.add_argument("--calib_dataset")
    parser.add_argument("--calib_size", type=count)
    parser.add_argument("--calib_max_seq_length", type=count)
    parser.add_argument("--use_parallel_embedding", action="store_true", default=None)
    parser.add_argument("--load_model_on_cpu", action="store_true")
    parser.add_argument("--workers", type=count, default=1)
    parser.add_argument("--log_level", choices=["error", "warning", "info", "verbose", "debug"])
    parser.add_argument("--trust_remote_code", action="store_true")
    args, others = parser.parse_known_args()
    if others:
        parser.error(f"not supported: {' '.join(others)}")
    if args.weight_only_precision and not args.use_weight_only:
        parser.error("--weight_only_precision needs --use_weight_only")
    if args.fp8_kv_cache and args.use_weight_only and args.weight_only_precision != "int4_awq":
        parser.error("--fp8_kv_cache does not go with int8 or int4 weights")
    return args


def main() -> None:
    args = parse_arguments()
    quantization = "fp8" if args.use_fp8 else "none"
    if args.use_weight_only:
        quantization = PRECISIONS[args.weight_only_precision or "int8"]
    conversion = Conversion(
        dtype=args.dtype,
        quantization=quantization,
        fp8_kv_cache=args.fp8_kv_cache,
        tensor_parallel=args.tp_size,
        pipeline_parallel=args.pp_size,
        group_size=args.group_size,
        calibration_dataset=args.calib_dataset,
        calibration_samples=args.calib_size,
        calibration_seq_len=args.calib_max_seq_length,
        parallel_embedding=args.use_parallel_embedding,
        load_on_cpu=args.load_model_on_cpu,
        workers=args.workers,
    )
    if args.log_level:
        os.environ["TLLM_LOG_LEVEL"] = args.log_level
    try:
        checkpoint = fetch_checkpoint(args.model_dir, False, None, args.trust_remote_code)
        require_engine_builder(checkpoint)
        convert_checkpoint(fetch_weights(checkpoint), args.output_dir, conversion)
    except (JackstayError, OSError) as error:
        sys.exit(f"error: {error}")
    print(args.output_dir)


if __name__ == "__main__":
    main()
