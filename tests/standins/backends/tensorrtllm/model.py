"""Triton's C++ `tensorrtllm` backend, as a Python-based backend with the same tensors."""

import json
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

# The Triton in NVIDIA's wheel starts Python without PYTHONPATH.
sys.path.insert(0, str(Path(os.environ["STANDIN_DIR"], "site")))

from tensorrt_llm.bindings import executor as trtllm

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
MODEL_TYPES = ("inflight_fused_batching", "inflight_batching", "v1", "V1")
GUIDE_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")
TRUE = ("true", "True", "TRUE", "1")
FALSE = ("false", "False", "FALSE", "0")
SAMPLING_INPUTS = {
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
    "length_penalty": "len_penalty",
    **{name: name for name in ("seed", "temperature", "min_tokens", "early_stopping")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
}


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        params = {key: value["string_value"] for key, value in config["parameters"].items()}
        trtllm.check(params["gpt_model_type"] in MODEL_TYPES, "Invalid gpt_model_type")
        self.is_decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        self.excludes_input = params.get("exclude_input_in_output") in TRUE
        fraction = params.get("kv_cache_free_gpu_mem_fraction", "0.9")
        windows = params.get("max_attention_window_size")
        self.can_search_beams = params.get("decoding_mode", "beam_search") == "beam_search"
        # There is no parameter for partial reuse, and no input for a cache salt.
        self.executor = trtllm.Executor(
            params["gpt_model_path"],
            trtllm.ModelType.DECODER_ONLY,
            trtllm.ExecutorConfig(
                max_beam_width=int(params.get("max_beam_width", 1)),
                normalize_log_probs=params.get("normalize_log_probs") not in FALSE,
                enable_chunked_context=params.get("enable_chunked_context") in TRUE,
                kv_cache_config=trtllm.KvCacheConfig(
                    enable_block_reuse=params.get("enable_kv_cache_reuse") not in FALSE,
                    free_gpu_memory_fraction=float(fraction),
                    max_attention_window=windows and [int(each) for each in windows.split(",")],
                ),
                guided_decoding_config=read_guided_config(params),
            ),
        )
        if not self.executor.can_enqueue_requests():
            self.executor.shutdown()
            os._exit(0)
        self.calls = {}
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.forward_responses)
        self.thread.start()

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            try:
                with self.lock:
                    self.enqueue(request, sender)
            except Exception as error:
                fail(sender, str(error))

    def enqueue(self, request, sender):
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        values = {name: array.item() for name, array in tensors.items() if array.size == 1}
        triton_id = request.request_id()
        if values.get("stop"):
            trtllm.check(triton_id, "Trying to stop a request but request ID is not provided")
            for request_id, (other_id, _) in self.calls.items():
                if other_id == triton_id:
                    self.executor.cancel_request(request_id)
            sender.send(pb_utils.InferenceResponse([]), FINAL)
            return
        outputs = {"output_ids", "sequence_length"}
        trtllm.check(outputs <= set(request.requested_output_names()), f"{outputs} must be present")
        trtllm.check(self.is_decoupled or not values.get("streaming"), "Streaming needs decoupled")
        if values.get("runtime_top_p", 1) <= 0:
            del values["runtime_top_p"]
        sampling = {name: values.get(source) for name, source in SAMPLING_INPUTS.items()}
        excludes_input = values.get("exclude_input_in_output", self.excludes_input)
        trtllm.check(self.can_search_beams or values.get("beam_width", 1) == 1, "decoding_mode")
        bias = tensors.get("embedding_bias")
        request_id = self.executor.enqueue_request(
            trtllm.Request(
                tensors["input_ids"][0].tolist(),
                values["request_output_len"],
                streaming=values.get("streaming", False),
                sampling_config=trtllm.SamplingConfig(values.get("beam_width", 1), **sampling),
                output_config=trtllm.OutputConfig(
                    exclude_input_from_output=excludes_input,
                    return_log_probs=values.get("return_log_probs", False),
                ),
                embedding_bias=None if bias is None else torch.tensor(bias[0]),
                end_id=values.get("end_id"),
                bad_words=read_words(tensors.get("bad_words_list")),
                stop_words=read_words(tensors.get("stop_words_list")),
                guided_decoding_params=read_guide(values),
            )
        )
        self.calls[request_id] = triton_id, sender

    def forward_responses(self):
        while not self.stopping.is_set():
            with self.lock:
                for request_id, (_, sender) in self.calls.items():
                    if sender.is_cancelled():
                        self.executor.cancel_request(request_id)
            for response in self.executor.await_responses(timeout=timedelta(milliseconds=100)):
                is_final = response.has_error() or response.result.is_final
                with self.lock:
                    _, sender = self.calls[response.request_id]
                    if is_final:
                        del self.calls[response.request_id]
                if response.has_error():
                    fail(sender, f"Executor failed process requestId: {response.error_msg}")
                    continue
                tensors = write_outputs(response.result)
                sender.send(pb_utils.InferenceResponse(tensors), FINAL if is_final else 0)

    def finalize(self):
        self.stopping.set()
        self.thread.join()
        self.executor.shutdown()


def write_outputs(result):
    def pad(rows, dtype):
        width = max(map(len, rows))
        return np.array([[row + [-1] * (width - len(row)) for row in rows]], dtype)

    arrays = {
        "output_ids": pad(result.output_token_ids, np.int32),
        "sequence_length": np.array([[len(beam) for beam in result.output_token_ids]], np.int32),
    }
    if result.log_probs is not None:
        arrays["output_log_probs"] = pad(result.log_probs, np.float32)
        arrays["cum_log_probs"] = np.array([result.cum_log_probs], np.float32)
    return [pb_utils.Tensor(name, array) for name, array in arrays.items()]


def fail(sender, message):
    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(message)), FINAL)


def read_guided_config(params):
    """All three keys must exist. Without a value, guides are off and nothing says so."""
    keys = ("guided_decoding_backend", "xgrammar_tokenizer_info_path", "tokenizer_dir")
    backend, path, _ = (params[key] for key in keys)
    if any(not value or value.startswith("${") for value in (backend, path)):
        return None
    trtllm.check(backend == "xgrammar", "Guided decoding is only supported with xgrammar")
    info = json.loads(Path(path).read_text())
    trtllm.check(None not in info["stop_token_ids"], "type must be number, but is null")
    return trtllm.GuidedDecodingConfig(
        trtllm.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR,
        *(info[key] for key in ("encoded_vocab", "tokenizer_str", "stop_token_ids")),
    )


def read_guide(values):
    """Any other guide type runs unguided, with no error."""
    kind = values.get("guided_decoding_guide_type", b"").decode()
    if kind not in GUIDE_TYPES:
        return None
    guide = values.get("guided_decoding_guide")
    guide_type = trtllm.GuidedDecodingParams.GuideType[kind.upper()]
    return trtllm.GuidedDecodingParams(guide_type, guide and guide.decode())


def read_words(tensor):
    if tensor is None:
        return None
    tokens, offsets = tensor[0].tolist()
    ends = [end for end in offsets if end != -1]
    trtllm.check(offsets[: len(ends)] == sorted(set(ends)), "Sparse list offsets must increase")
    trtllm.check(max(ends, default=0) <= len(tokens), "Sparse list offset is out of bounds")
    return [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]
