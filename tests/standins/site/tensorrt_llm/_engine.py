"""Turns the stand-in's engine files back into a model."""

from dataclasses import replace

from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from ._batcher import Batcher
from ._grammars import Grammars
from .bindings.executor import check


def start_engine(folder, engine, config):
    model, build = engine["pretrained_config"], engine["build_config"]
    weights = {}
    for rank in range(model["mapping"]["world_size"]):
        weights |= load_file(folder / f"rank{rank}.engine")
    kv_cache = config.kv_cache_config
    source = AutoConfig.for_model(**model["standin_source_config"])
    _set_windows(source, kv_cache.max_attention_window or [build["max_seq_len"]], build)
    network = AutoModelForCausalLM.from_config(source).float()
    missing = network.load_state_dict(weights, strict=False).missing_keys
    check(set(missing) <= {"lm_head.weight"}, f"the engine lacks {missing}")

    grammars = None
    if guided := config.guided_decoding_config:
        check(guided.backend.name == "XGRAMMAR", "LLGuidance is not supported in C++ runtime")
        grammars = Grammars(
            "xgrammar",
            encoded_vocab=guided.encoded_vocab,
            tokenizer_str=guided.tokenizer_str,
            stop_token_ids=guided.stop_token_ids,
            vocab_size=model["vocab_size"],
        )
    max_batch_size = config.max_batch_size or build["max_batch_size"]
    check(max_batch_size <= build["max_batch_size"], "maxBatchSize is above the engine's")
    check(config.max_beam_width <= build["max_beam_width"], "maxBeamWidth is above the engine's")
    is_paged = build["plugin_config"]["use_paged_context_fmha"]
    max_prompt_len = build["max_seq_len"] - 1
    if not (config.enable_chunked_context and is_paged):
        max_prompt_len = min(max_prompt_len, build["max_num_tokens"])
    return Batcher(
        network.eval(),
        grammars,
        max_batch_size=max_batch_size,
        max_seq_len=build["max_seq_len"],
        max_prompt_len=max_prompt_len,
        kv_cache=replace(kv_cache, enable_block_reuse=kv_cache.enable_block_reuse and is_paged),
        is_pytorch=False,
        max_beam_width=config.max_beam_width,
        normalizes_logprobs=config.normalize_log_probs,
    )


def _set_windows(config, windows, build):
    """An engine knows nothing of the model's own windows. It repeats the list that it is given."""
    windows = [windows[layer % len(windows)] for layer in range(config.num_hidden_layers)]
    slides = [window < build["max_seq_len"] for window in windows]
    config.sliding_window = min(windows) if any(slides) else None
    config.layer_types = ["sliding_attention" if each else "full_attention" for each in slides]
