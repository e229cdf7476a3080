"""The PyTorch runtime's `LLM`."""

import asyncio
import json
import zlib
from dataclasses import dataclass, field, replace

import standin_machine as machine
from packaging.version import Version

from ..bindings import executor as trtllm
from .params import KvCacheConfig

REASONS = {"END_ID": "stop", "STOP_WORDS": "stop", "LENGTH": "length", "CANCELLED": "cancelled"}
ARGUMENTS = {
    "pipeline_parallel_size": 1,
    "max_batch_size": 2048,
    "max_seq_len": None,
    "max_num_tokens": 8192,
    "enable_chunked_prefill": False,
    "kv_cache_config": KvCacheConfig(),
    "guided_decoding_backend": None,
    "sampler_type": "auto",
    "speculative_config": None,
    "cuda_graph_config": None,
}
HAS_TWO_SAMPLERS = Version(machine.read("version")) <= Version("1.3.0rc24")


class TorchLlmArgs:
    model_fields = ARGUMENTS.keys() - (set() if HAS_TWO_SAMPLERS else {"sampler_type"})


class RequestError(RuntimeError):
    pass


@dataclass
class Logprob:
    logprob: float


@dataclass
class CompletionOutput:
    index: int = 0
    token_ids: list = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list = field(default_factory=list)
    generation_logits: object = None


class RequestOutput:
    """Like upstream's, it can be awaited only if it was made on a running event loop."""

    def __init__(self, batcher, request, params, has_cpp_sampler):
        self._params, self._has_cpp_sampler = params, has_cpp_sampler
        self.context_logits = None
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self._batcher = batcher
        self._responses = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self.request_id = batcher.enqueue(
            request,
            lambda response: loop.call_soon_threadsafe(self._responses.put_nowait, response),
        )

    def abort(self):
        self._batcher.cancel(self.request_id)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if response.has_error():
            raise RequestError(response.error_msg)
        result, output = response.result, self.outputs[0]
        sequence, params = result._sequence, self._params
        output.token_ids += result.output_token_ids[0]
        if result.finish_reasons[0].name == "STOP_WORDS" and not params.include_stop_str_in_output:
            del output.token_ids[-1]
        output.finish_reason = REASONS.get(result.finish_reasons[0].name)
        self.finished, self.cached_tokens = result.is_final, sequence.num_cached_tokens
        if params.logprobs:
            places = range(len(output.logprobs), len(output.token_ids))
            output.logprobs += [self._rank(sequence, place) for place in places]
        if params.return_context_logits:
            self.context_logits = sequence.context_logits
        if params.return_generation_logits:
            import torch

            rows = torch.tensor([row.tolist() for row in sequence.logits])
            output.generation_logits = rows[: len(output.token_ids)]
        return self

    def _rank(self, sequence, place):
        """`TRTLLMSampler` gives the chosen token alone, and 1.2's `TorchSampler` the top alone."""
        import torch

        token = self.outputs[0].token_ids[place]
        if self._has_cpp_sampler:
            return {token: Logprob(sequence.logprobs[place])}
        row = torch.tensor(sequence.logits[place]).log_softmax(-1)
        tokens = row.topk(self._params.logprobs).indices.tolist()
        tokens += [] if HAS_TWO_SAMPLERS else [token]
        return {each: Logprob(row[each].item()) for each in tokens}


class LLM:
    def __init__(
        self,
        model,
        tokenizer=None,
        trust_remote_code=False,
        tensor_parallel_size=1,
        dtype="auto",
        revision=None,
        **kwargs,
    ):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from .._batcher import Batcher
        from .._grammars import Grammars

        for name in kwargs.keys() - TorchLlmArgs.model_fields:
            raise ValueError(f"LLM got invalid argument: {name}")
        self._args = args = ARGUMENTS | kwargs
        if None in (args["max_batch_size"], args["max_num_tokens"]):
            raise ValueError("max_batch_size and max_num_tokens must be numbers")
        if tensor_parallel_size * args["pipeline_parallel_size"] > machine.read("num_gpus"):
            raise RuntimeError("CUDA error: invalid device ordinal")
        if (drafts := args["speculative_config"]) and args["sampler_type"] == "TRTLLMSampler":
            raise ValueError("trtllm_sampler and drafts enabled together is not supported yet.")
        configs = {"kv_cache_config": vars(args["kv_cache_config"])}
        configs["speculative_config"] = drafts and vars(drafts)
        machine.record("llm", tensor_parallel_size=tensor_parallel_size, **args | configs)

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        network = AutoModelForCausalLM.from_pretrained(model).float()  # `dtype` has no effect.
        self._generation_config = network.generation_config
        grammars = None
        if args["guided_decoding_backend"]:
            vocab = self.tokenizer.get_vocab()
            grammars = Grammars(
                args["guided_decoding_backend"],
                encoded_vocab=sorted(vocab, key=vocab.get),
                tokenizer_str=self.tokenizer.backend_tokenizer.to_str(),
                stop_token_ids=[self.tokenizer.eos_token_id],
                vocab_size=network.config.vocab_size,
            )
        max_seq_len = args["max_seq_len"] or network.config.max_position_embeddings
        self._batcher = Batcher(
            network,
            grammars,
            max_batch_size=args["max_batch_size"],
            max_seq_len=max_seq_len,
            max_prompt_len=max_seq_len - 1,
            kv_cache=args["kv_cache_config"],
            is_pytorch=True,
            num_stages=args["pipeline_parallel_size"],
        )

    def generate_async(self, inputs, sampling_params=None, *, streaming=False, cache_salt=None):
        args, params = self._args, sampling_params
        if not args["enable_chunked_prefill"] and len(inputs) > args["max_num_tokens"]:
            raise ValueError("The sum of prompt length and query length exceeds max_num_tokens")
        if params.end_id is None:
            params._setup(self.tokenizer, self._generation_config)
        sampling = trtllm.SamplingConfig(
            **{name: getattr(params, name) for name in trtllm.SamplingConfig.SHARED_WITH_LLM_API}
        )
        bad_words = params._get_bad_words()
        has_cpp_sampler = args["sampler_type"] == "TRTLLMSampler"
        if not has_cpp_sampler:
            if sampling.temperature and not sampling.top_p:
                sampling = replace(sampling, top_p=1.0)
            if HAS_TWO_SAMPLERS:  # The default sampler drops these without a word.
                dropped = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_p")
                sampling, bad_words = replace(sampling, **dict.fromkeys(dropped)), []
        request = trtllm.Request(
            inputs,
            params.max_tokens,
            streaming=streaming,
            sampling_config=sampling,
            output_config=trtllm.OutputConfig(exclude_input_from_output=True),
            end_id=-1 if params.ignore_eos else params.end_id,
            bad_words=bad_words,
            stop_words=[] if params.ignore_eos else [[id_] for id_ in params.stop_token_ids or []],
            embedding_bias=params.embedding_bias,
            cache_salt_id=cache_salt and zlib.crc32(cache_salt.encode()),
            guided_decoding_params=self._translate(params.guided_decoding),
        )
        return RequestOutput(self._batcher, request, params, has_cpp_sampler)

    def _translate(self, guide):
        if guide is None or not self._args["guided_decoding_backend"]:
            return None
        types = trtllm.GuidedDecodingParams.GuideType
        if guide.json_object:
            return trtllm.GuidedDecodingParams(types.JSON)
        if guide.json is not None:
            schema = guide.json if isinstance(guide.json, str) else json.dumps(guide.json)
            return trtllm.GuidedDecodingParams(types.JSON_SCHEMA, schema)
        if guide.regex is not None:
            return trtllm.GuidedDecodingParams(types.REGEX, guide.regex)
        return trtllm.GuidedDecodingParams(types.EBNF_GRAMMAR, guide.grammar)

    def _check_health(self):
        return self._batcher.is_running()

    def shutdown(self):
        self._batcher.shutdown()
