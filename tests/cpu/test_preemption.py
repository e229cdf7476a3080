import copy
import re
from contextlib import closing
from dataclasses import replace

import pytest

from jackstay.guides import Guide
from tests.cpu.harness import open_runtime, run_together
from tests.cpu.test_runtime import Model
from tests.tiny_models import make_tiny_qwen


@pytest.mark.parametrize("engine", ["llguidance", "xgrammar"])
def test_a_guide_keeps_its_place_through_preemption_and_kv_reuse(tmp_path, engine):
    model = Model(tmp_path, make_tiny_qwen)
    patterns = [f"{index}<([a-z][0-9]){{50}}>" for index in range(6)]
    with closing(model.compiler):
        jobs = [model.job(Guide.regex(pattern), engine, max_tokens=110) for pattern in patterns]
    jobs = [replace(job, prompt=job.prompt * 20) for job in jobs]
    cramped = copy.copy(model.runner)
    cramped.num_blocks = 320 // model.runner.block_size

    with open_runtime(cramped) as runtime:
        updates = run_together(runtime, jobs)
        assert runtime.read_stats()["preemptions"] > 0

    assert any(update.num_cached_tokens for update in updates)
    for pattern, update in zip(patterns, updates, strict=True):
        assert re.fullmatch(pattern, model.text(update))
