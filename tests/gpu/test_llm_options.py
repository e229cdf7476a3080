"""`--llm-options`: what reaches `LLM`, and what is refused at the start or per request."""

import asyncio
import re
from pathlib import Path

import pytest

from jackstay import LLM, Guide
from jackstay.config import Deployment, GpuOptions, to_flags
from jackstay.errors import RequestError, SetupError
from tests.servers import run_jackstay
from tests.standins import StandIns

NGRAM = {"decoding_type": "NGram", "max_draft_len": 4}
EAGLE = {"decoding_type": "Eagle", "max_draft_len": 3, "speculative_model": "head"}


@pytest.fixture
def recipe(tmp_path):
    """The file that the docs show."""
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
    (tmp_path / "drafts.yaml").write_text(re.search("```yaml\n(.*?)```", page, re.DOTALL)[1])
    return tmp_path / "drafts.yaml"


def test_the_documented_recipe_answers_within_a_guide(install_standins, pupil, recipe):
    standins = install_standins()
    with LLM(pupil, "pytorch", llm_options=recipe, grammar_engine="llguidance") as llm:
        reply = llm.reply("Go:", Guide.choice(["north", "south"]), logprobs=True)
    assert reply.text in ("north", "south")
    assert 0 < reply.confidence <= 1
    (arguments,) = standins.events("llm")
    drafts, kv_cache = arguments["speculative_config"], arguments["kv_cache_config"]
    assert (drafts["decoding_type"], drafts["is_public_pool"]) == ("NGram", False)
    assert (kv_cache["dtype"], kv_cache["enable_partial_reuse"]) == ("fp8", False)
    assert arguments["cuda_graph_config"] == {"enable_padding": True}


def test_a_repository_and_a_command_line_outlive_the_file(pupil, cache_env, recipe, tmp_path):
    expected = GpuOptions(llm_options=recipe, grammar_engine="llguidance")
    recipe.unlink()
    flags = ["--backend=pytorch", *to_flags(expected), "--output", tmp_path / "repository"]
    done = run_jackstay("repo", pupil, *flags, env=cache_env | StandIns(tmp_path / "machine").env)
    assert done.returncode == 0, done.stderr
    assert Deployment.read(tmp_path / "repository").gpu == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_config": NGRAM}, "need --grammar-engine llguidance"),
        ({"speculative_config": NGRAM | {"is_public_pool": True}}, "probe another's text"),
        ({"speculative_config": {"decoding_type": "AUTO"}}, "must be one of NGram"),
        ({"speculative_config": EAGLE | {"use_dynamic_tree": True}}, "not a tree"),
        ({"guided_decoding_backend": "llguidance"}, "--grammar-engine chooses it"),
        ({"kv_cache_config": {"enable_partial_reuse": True}}, "probe another's prompt"),
        ({"kv_cache_config": "fp8"}, "must be a mapping"),
        ({"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}, "evicted"),
        ({"max_batch_size": 8}, "use --max-batch-size"),
        ("missing.yaml", "llm_options.*No such file"),
    ],
)
def test_what_would_break_a_promise_is_refused_at_the_start(
    install_standins, pupil, options, cause
):
    standins = install_standins()
    with pytest.raises(SetupError, match=cause):
        LLM(pupil, "pytorch", llm_options=options)
    assert standins.events("llm") == []


@pytest.mark.parametrize(
    ("drafts", "version", "job", "name"),
    [
        (NGRAM, "1.2.1", {"sampling": {"repetition_penalty": 1.1}}, "repetition_penalty"),
        (NGRAM, "1.2.1", {"sampling": {"min_tokens": 9}}, "min_tokens"),
        (NGRAM, "1.2.1", {"bad_words": ((7,),)}, "bad_words"),
        (NGRAM, "1.2.1", {"sampling": {"temperature": 1}, "num_top_logprobs": 0}, "logprobs"),
        (EAGLE, "1.2.1", {"sampling": {"temperature": 1}}, "temperature"),
        (EAGLE, "1.4.0rc1", {"num_top_logprobs": 0}, "logprobs"),
    ],
)
def test_what_the_sampler_of_drafts_would_ignore_is_refused_by_name(
    install_standins, load, write, drafts, version, job, name
):
    install_standins(version=version)
    options = {"llm_options": {"speculative_config": drafts}, "grammar_engine": "llguidance"}

    async def scenario(runtime):
        with pytest.raises(RequestError, match=f"drafts has no `\\w*{name}`"):
            await write(runtime, **job)
        assert await write(runtime, sampling={"repetition_penalty": 1.0}) == " one two"

    with load("pytorch", **options) as runtime:
        asyncio.run(scenario(runtime))


def test_a_later_release_takes_drafts_with_xgrammar_and_bad_words(
    install_standins, load, tokenizer, write
):
    install_standins(version="1.4.0rc1")
    job = {"bad_words": (tuple(tokenizer.encode(" one two")),)}
    with load("pytorch", llm_options={"speculative_config": NGRAM}) as runtime:
        assert " one two" not in asyncio.run(write(runtime, **job))
