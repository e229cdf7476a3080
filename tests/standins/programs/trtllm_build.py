"""`trtllm-build` 1.2.1: its flags and no others, and only a whole checkpoint."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import standin_machine as machine
from safetensors import safe_open

DTYPES = ["auto", "float16", "float32", "bfloat16", "int32", "disable"]
LOG_LEVELS = ["internal_error", "error", "warning", "info", "verbose", "debug", "trace"]
MODES = ["draft_tokens_external", "lookahead_decoding", "medusa", "explicit_draft_tokens", "eagle"]
NUMBERS = {
    "max_batch_size": 2048,
    "max_seq_len": None,
    "max_num_tokens": 8192,
    "max_input_len": 1024,
    "opt_num_tokens": None,
    "max_beam_width": 1,
    "max_draft_len": 0,
}
SWITCHES = {
    "context_fmha": "enable",
    "remove_input_padding": "enable",
    "use_paged_context_fmha": "enable",
    "use_fp8_context_fmha": "enable",
    "use_fused_mlp": "enable",
    "multiple_profiles": "disable",
    "reduce_fusion": "disable",
}

parser = argparse.ArgumentParser("trtllm-build", allow_abbrev=False)
parser.add_argument("--checkpoint_dir", type=Path, required=True)
parser.add_argument("--output_dir", type=Path, default="engine_outputs")
parser.add_argument("--output_timing_cache", type=Path, default="model.cache")
for name, default in {**NUMBERS, "tokens_per_block": 32, "workers": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name, default in SWITCHES.items():
    parser.add_argument(f"--{name}", choices=["enable", "disable"], default=default)
for name in ("gather_context_logits", "gather_generation_logits", "fast_build", "dry_run"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--kv_cache_type", choices=["paged", "continuous", "disabled"])
parser.add_argument("--gpt_attention_plugin", choices=DTYPES, default="auto")
parser.add_argument("--gemm_plugin", choices=[*DTYPES, "fp8", "nvfp4"])
parser.add_argument("--logits_dtype", choices=["float16", "float32"])
parser.add_argument("--speculative_decoding_mode", choices=MODES)
parser.add_argument("--log_level", choices=LOG_LEVELS, default="info")
args = parser.parse_args()
flags = vars(args)

model = json.loads((args.checkpoint_dir / "config.json").read_text())
shards = [
    args.checkpoint_dir / f"rank{n}.safetensors" for n in range(model["mapping"]["world_size"])
]
for rank, shard in enumerate(shards):
    if not shard.exists():
        sys.exit(f"AssertionError: {shard} does not exist")
    with safe_open(shard, "np") as weights:
        if weights.metadata() != {"rank": str(rank), "dtype": model["dtype"]}:
            sys.exit(f"RuntimeError: {shard} does not match config.json")
for plugin in (args.gpt_attention_plugin, args.gemm_plugin):
    if plugin in ("float16", "bfloat16", "float32") and plugin != model["dtype"]:
        sys.exit(f"RuntimeError: a {plugin} plugin cannot take {model['dtype']} tensors")
if args.workers > machine.read("num_gpus"):
    sys.exit("RuntimeError: CUDA error: invalid device ordinal")

plugins = {name: flags[name] == "enable" for name in SWITCHES}
if model["dtype"] == "float32":
    plugins["context_fmha"] = False
plugins["use_paged_context_fmha"] &= plugins["context_fmha"]
build = {name: flags[name] for name in (*NUMBERS, "gather_context_logits")}
build["max_seq_len"] = args.max_seq_len or model["max_position_embeddings"]
build["max_input_len"] = min(args.max_input_len, build["max_seq_len"])
build["max_num_tokens"] = min(args.max_num_tokens, build["max_seq_len"] * args.max_batch_size)
build["kv_cache_type"] = (args.kv_cache_type or "paged").upper()
build["plugin_config"] = plugins | {
    "paged_kv_cache": build["kv_cache_type"] == "PAGED",
    "tokens_per_block": args.tokens_per_block,
    "gpt_attention_plugin": args.gpt_attention_plugin,
    "gemm_plugin": args.gemm_plugin,
}

machine.record("build", argv=sys.argv[1:], **flags)
if not args.dry_run:
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for shard in shards:
        shutil.copyfile(shard, args.output_dir / f"{shard.stem}.engine")
    config = {"version": machine.read("version"), "pretrained_config": model, "build_config": build}
    (args.output_dir / "config.json").write_text(json.dumps(config, indent=4))
    args.output_timing_cache.write_bytes(b"timings")
