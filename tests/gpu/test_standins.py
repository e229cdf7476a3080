"""The other tests prove something only if the stand-ins are as touchy as TensorRT-LLM."""

import asyncio
import os
import subprocess
from datetime import timedelta

import pytest

from jackstay.backends.trtllm.tokenizer_info import describe_tokenizer


@pytest.fixture
def trtllm(install_standins):
    install_standins()
    from tensorrt_llm.bindings import executor

    return executor


@pytest.fixture
def run_batch(trtllm, engine_dir, tokenizer):
    xgrammar = trtllm.GuidedDecodingConfig.GuidedDecodingBackend.XGRAMMAR
    guided = trtllm.GuidedDecodingConfig(xgrammar, **describe_tokenizer(tokenizer))
    config = trtllm.ExecutorConfig(guided_decoding_config=guided)
    executor = trtllm.Executor(engine_dir, trtllm.ModelType.DECODER_ONLY, config)

    def run(*requests):
        ids, responses = [executor.enqueue_request(request) for request in requests], {}
        while len(responses) < len(ids):
            responses |= {r.request_id: r for r in executor.await_responses(timedelta(seconds=1))}
        return [responses[request_id] for request_id in ids]

    yield run
    executor.shutdown()


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [("root ::= missing", "missing"), ('root ::= "42"', "terminated after accepting the stop")],
    ids=["bad guide", "stop token that does not end the request"],
)
def test_one_request_fails_the_whole_batch(trtllm, tokenizer, run_batch, grammar, cause):
    prompt = tokenizer.encode("Digits:")
    guide = trtllm.GuidedDecodingParams(trtllm.GuidedDecodingParams.GuideType.EBNF_GRAMMAR, grammar)
    culprit = trtllm.Request(
        prompt, 20, end_id=tokenizer.end_token_ids[0], guided_decoding_params=guide
    )

    bystander, _ = run_batch(trtllm.Request(prompt, 2000), culprit)

    assert "Encountered an error in forwardAsync function" in bystander.error_msg
    assert cause in bystander.error_msg


def test_a_temperature_alone_is_greedy(trtllm, run_batch):
    samplings = [trtllm.SamplingConfig(temperature=5.0, seed=seed) for seed in (1, 2)]
    first, second = run_batch(*(trtllm.Request([1], 8, sampling_config=s) for s in samplings))
    assert first.result.output_token_ids == second.result.output_token_ids


def test_stages_hand_out_slots_that_have_no_grammar(trtllm, pupil):
    from tensorrt_llm import LLM, SamplingParams
    from tensorrt_llm.llmapi import GuidedDecodingParams, RequestError

    async def ask(llm):
        params = SamplingParams(guided_decoding=GuidedDecodingParams(regex="a"))
        await anext(llm.generate_async([1], params))

    llm = LLM(pupil, pipeline_parallel_size=2, max_batch_size=1, guided_decoding_backend="xgrammar")
    asyncio.run(ask(llm))
    with pytest.raises(RequestError, match="index out of range"):
        asyncio.run(ask(llm))
    llm.shutdown()


def test_unknown_keywords_raise(trtllm, pupil):
    from tensorrt_llm import LLM, SamplingParams

    with pytest.raises(TypeError):
        trtllm.SamplingConfig(random_seed=1)
    with pytest.raises(TypeError):
        SamplingParams(max_new_tokens=1)
    with pytest.raises(ValueError, match="tp_size"):
        LLM(pupil, tp_size=2)


def test_trtllm_build_takes_only_its_flags_and_a_whole_checkpoint(
    install_standins, pupil, tmp_path
):
    env = os.environ | install_standins().env
    from tensorrt_llm import Mapping
    from tensorrt_llm.models.automodel import AutoModelForCausalLM

    def convert(rank):
        mapping = Mapping(world_size=2, rank=rank, tp_size=2)
        model = AutoModelForCausalLM.from_hugging_face(str(pupil), mapping=mapping)
        model.save_checkpoint(tmp_path)

    def build(*flags):
        command = ["trtllm-build", "--checkpoint_dir", tmp_path, *flags]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    convert(0)
    assert "rank1.safetensors does not exist" in build().stderr
    convert(1)
    assert "unrecognized arguments: --tp_size" in build("--tp_size", "2").stderr
    assert build().returncode == 0
