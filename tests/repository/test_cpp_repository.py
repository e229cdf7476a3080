"""`jackstay repo --backend cpp --engine-dir`, on a machine with no GPU and no TensorRT-LLM."""

import json
from pathlib import Path

import pytest
from tritonclient.grpc.model_config_pb2 import DataType

from jackstay.backends.gpus import Gpu
from jackstay.backends.trtllm.gpu_memory import check_deployment_fits
from jackstay.config import Deployment
from jackstay.errors import SetupError
from jackstay.repository.templates import parse_config
from tests.models.conftest import edit_json

# The tensors of NVIDIA's templates for TensorRT-LLM 1.1 and later, by type and dims.
# They declare `early_stopping` as a BOOL, but the backend reads it as an INT32.
SCALAR_INPUTS = {
    "INT32": "input_lengths request_output_len num_return_sequences end_id pad_id beam_width "
    "runtime_top_k min_tokens early_stopping",
    "FP32": "temperature runtime_top_p len_penalty repetition_penalty presence_penalty "
    "frequency_penalty",
    "UINT64": "seed",
    "BOOL": "return_log_probs return_context_logits return_generation_logits return_perf_metrics "
    "return_num_input_tokens return_num_output_tokens exclude_input_in_output stop streaming",
}
RAGGED_INPUTS = {
    ("INT32", (-1,)): "input_ids",
    ("INT32", (2, -1)): "stop_words_list bad_words_list",
    ("FP32", (-1,)): "embedding_bias",
    ("STRING", (1,)): "guided_decoding_guide_type guided_decoding_guide",
}
OUTPUTS = {
    ("INT32", (-1, -1)): "output_ids",
    ("INT32", (-1,)): "sequence_length",
    ("FP32", (-1,)): "cum_log_probs",
    ("FP32", (-1, -1)): "output_log_probs context_logits",
    ("FP32", (-1, -1, -1)): "generation_logits",
    ("FP32", (1,)): "acceptance_rate",
    ("INT32", (1,)): "batch_index sequence_index num_input_tokens num_output_tokens "
    "kv_cache_alloc_new_blocks kv_cache_reused_blocks kv_cache_alloc_total_blocks "
    "total_accepted_draft_tokens total_draft_tokens",
    ("INT64", (1,)): "arrival_time_ns first_scheduled_time_ns first_token_time_ns "
    "last_token_time_ns",
}
TEXT_INPUTS = {
    ("STRING", (1,)): "text_input guided_decoding_guide_type guided_decoding_guide",
    ("STRING", (-1,)): "stop_words bad_words",
    ("INT32", (1,)): "max_tokens top_k min_tokens end_id pad_id beam_width num_return_sequences",
    ("FP32", (1,)): "temperature top_p length_penalty repetition_penalty presence_penalty "
    "frequency_penalty",
    ("UINT64", (1,)): "seed",
    ("BOOL", (1,)): "stream exclude_input_in_output return_num_input_tokens "
    "return_num_output_tokens",
}
TEXT_OUTPUTS = {
    ("STRING", (-1,)): "text_output",
    ("INT32", (1,)): "sequence_index num_input_tokens num_output_tokens",
}


def by_name(table):
    return {name: facts for facts, names in table.items() for name in names.split()}


def declared(tensors):
    return {t.name: (DataType.Name(t.data_type)[5:], tuple(t.dims)) for t in tensors}


@pytest.fixture
def repo(jackstay, llama, tmp_path):
    def run(engine, *flags):
        output = tmp_path / "repository"
        result = jackstay(
            "repo", llama, "--backend", "cpp", "--engine-dir", engine, "-o", output, *flags
        )
        if result.error is None:
            result.deployment = Deployment.read(output)
            result.configs = {
                path.parent.name: parse_config(path.read_text(), path)
                for path in output.glob("*/config.pbtxt")
            }
            parameters = result.configs["tensorrt_llm"].parameters
            result.parameters = {key: value.string_value for key, value in parameters.items()}
        return result

    return run


def test_the_tensors_are_nvidias(repo, make_engine):
    configs = repo(make_engine()).configs
    config = configs["tensorrt_llm"]
    scalars = {name: (kind, (1,)) for name, kind in by_name(SCALAR_INPUTS).items()}
    assert declared(config.input) == scalars | by_name(RAGGED_INPUTS)
    assert declared(config.output) == by_name(OUTPUTS)
    for tensor in config.input:
        assert tensor.HasField("reshape") == (tensor.name in scalars) != tensor.allow_ragged_batch
        assert not tensor.reshape.shape
        assert tensor.optional == (tensor.name not in ("input_lengths", "request_output_len"))
    for name in ("ensemble", "tensorrt_llm_bls"):
        assert by_name(TEXT_INPUTS).items() <= declared(configs[name].input).items()
        assert by_name(TEXT_OUTPUTS).items() <= declared(configs[name].output).items()
    assert config.backend == "tensorrtllm"
    assert all(config.model_transaction_policy.decoupled for config in configs.values())


def test_guides_are_on_and_the_engine_stays_in_place(repo, make_engine, llama, monkeypatch):
    engine = make_engine('my "engine" \\ é\n${x} {{y}} #', tp_size=2)
    monkeypatch.chdir(engine.parent)
    result = repo(engine.name, "--kv-cache-fraction", "0.5")
    info = Path(result.parameters.pop("xgrammar_tokenizer_info_path"))
    assert info.is_absolute()
    assert json.loads(info.read_text())["stop_token_ids"] == [2]
    assert result.parameters == {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": str(engine),
        "guided_decoding_backend": "xgrammar",
        "tokenizer_dir": str(llama),
        "max_beam_width": "1",
        "decoding_mode": "top_k_top_p",
        "batch_scheduler_policy": "guaranteed_no_evict",
        "exclude_input_in_output": "true",
        "enable_kv_cache_reuse": "false",
        "normalize_log_probs": "false",
        "enable_chunked_context": "true",
        "kv_cache_free_gpu_mem_fraction": "0.5",
    }
    assert "$" not in (info.parents[1] / "config.pbtxt").read_text()
    assert result.deployment.world_size == 2
    assert "--world_size 2" in result.out


def test_the_cache_is_shared_only_if_asked(repo, make_engine):
    engine = make_engine()
    assert "cannot keep clients' prompts apart" in repo(engine).err
    assert repo(engine, "--prefix-cache").parameters["enable_kv_cache_reuse"] == "true"


def test_the_engine_is_told_the_models_attention_window(repo, make_engine, llama):
    config = json.loads((llama / "config.json").read_text())
    windows = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    (llama / "config.json").write_text(json.dumps(config | windows))
    assert repo(make_engine()).parameters["max_attention_window_size"] == "16,1024"


def test_the_limits_are_the_engines_unless_lowered(repo, make_engine):
    engine = make_engine()
    result = repo(engine)
    assert {config.max_batch_size for config in result.configs.values()} == {8}
    assert "8 sequences at once, 1024 tokens each, prompts of up to 1023" in result.out
    lowered = repo(engine, "--max-batch-size", 4, "--max-seq-len", 100).deployment
    assert (lowered.max_batch_size, lowered.max_seq_len) == (4, 100)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-batch-size 9", "built for 8"),
        ("--max-seq-len 1025", "built for 1024"),
        ("--tensor-parallel 2", "built for 1"),
        ("--max-beam-width 2", "built for 1"),
        ("--quantization int8", "already built"),
        ("--threads 2", "--threads cannot be used: it is not for the cpp backend"),
        ("--grammar-engine llguidance", "--backend pytorch"),
    ],
)
def test_what_the_engine_cannot_do_is_refused(repo, make_engine, flags, message):
    assert message in repo(make_engine(), *flags.split()).error


def test_without_paged_context_there_is_no_reuse_and_prompts_are_capped(repo, make_engine):
    engine = make_engine(plugins={"use_paged_context_fmha": False})
    result = repo(engine)
    assert result.parameters["enable_kv_cache_reuse"] == "false"
    assert result.parameters["enable_chunked_context"] == "false"
    assert "prefix cache is off" in result.err
    assert "prompts of up to 256" in result.out
    assert "--use_paged_context_fmha enable" in repo(engine, "--prefix-cache").error


def test_the_logits_have_the_engines_type(repo, make_engine):
    config = repo(make_engine(model={"logits_dtype": "float16"})).configs["tensorrt_llm"]
    assert declared(config.output)["generation_logits"][0] == "FP16"


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"kv_cache_type": "CONTINUOUS"}, "--kv_cache_type paged"),
        ({"plugins": {"remove_input_padding": False}}, "--remove_input_padding enable"),
        ({"model": {"mapping": {"pp_size": 2}}}, "rank1.engine is missing"),
        ({"model": {"vocab_size": 32000}}, "model from which the engine was built"),
        ({"max_batch_size": "many"}, "build_config.max_batch_size"),
    ],
)
def test_an_engine_that_cannot_serve_is_refused(repo, make_engine, engine, message):
    assert message in repo(make_engine(**engine)).error


def test_mixed_up_folders_are_told_apart(jackstay, repo, make_engine, llama, tmp_path):
    assert "config.json is missing" in repo(tmp_path / "absent").error
    assert "not an engine" in repo(llama).error
    assert "--engine-dir" in jackstay("repo", make_engine(), "-o", tmp_path / "out").error


def test_a_kv_cache_too_small_for_one_sequence_is_refused(repo, make_engine, llama):
    edit_json(llama / "config.json", num_hidden_layers=8192)  # 1 GiB a sequence
    gpu, engine = Gpu("GPU-1", "A GPU", 16384), make_engine()
    check_deployment_fits(repo(engine, "--kv-cache-fraction", 0.07).deployment, gpu)
    with pytest.raises(SetupError, match=r"Try --kv-cache-fraction 0\.9, or --max-seq-len 512"):
        check_deployment_fits(repo(engine, "--kv-cache-fraction", 0.05).deployment, gpu)


def test_another_backend_drops_the_token_level_model(jackstay, repo, make_engine, llama, tmp_path):
    engine, output = make_engine(), tmp_path / "repository"
    repo(engine)
    jackstay("repo", llama, "--backend", "python", "--engine-dir", engine, "-o", output)
    assert sorted(path.name for path in output.iterdir()) == ["ensemble", "tensorrt_llm_bls"]

    (output / "tensorrt_llm").mkdir()
    (output / "tensorrt_llm" / "config.pbtxt").write_text("mine")
    assert "not written by jackstay" in repo(engine).error
