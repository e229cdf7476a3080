"""4-bit weights. benchmarks/quality.py measures them on real models."""

from functools import partial

import numpy as np
import pytest

from benchmarks.quality import compare, make_reference, run_engine
from jackstay import LLM, Guide
from jackstay.backends.openvino import int4
from jackstay.backends.prepare import prepare
from jackstay.config import ModelSettings
from tests.cpu.harness import make_runner
from tests.models.conftest import cache
from tests.tiny_models import make_tiny_qwen

__all__ = ["cache"]


def expand(packed, scales):
    halves = np.stack([packed << 4, packed], axis=-1).view(np.int8) >> 4
    return (halves.reshape(*packed.shape[:2], -1) * scales).reshape(len(packed), -1)


@pytest.mark.parametrize("width", [64, 48])
def test_plain_rounding_is_off_by_under_a_tenth_and_keeps_zeros(width):
    matrix = np.random.default_rng(0).standard_normal((50, width), np.float32)
    matrix[3] = 0
    rounded = expand(*int4.quantize(matrix, None))
    assert np.linalg.norm(rounded - matrix) < 0.09 * np.linalg.norm(matrix)
    assert not rounded[3].any()


def test_inputs_that_move_together_make_up_for_each_others_errors():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((50, 128), np.float32)
    inputs = random.standard_normal((1024, 8)) @ random.standard_normal((8, 128))
    seen, unseen = np.split(inputs + 0.3 * random.standard_normal(inputs.shape), 2)
    plain, fitted = (
        np.linalg.norm(unseen @ (expand(*int4.quantize(matrix, feedback)) - matrix).T)
        for feedback in (None, int4.derive_feedback(seen))
    )
    assert fitted < plain / 2


def test_a_4_bit_engine_is_smaller_stays_close_and_answers(tmp_path):
    model = make_tiny_qwen(tmp_path / "tiny", initializer_range=0.08)
    reference = make_reference(model, [list(range(100, 200))])
    sizes, divergences = [], []
    for quantization in ("int8", "int4"):
        engine = prepare(model, ModelSettings(backend="cpu", quantization=quantization)).engine_dir
        sizes.append((engine / "0.up.npy").stat().st_size)
        divergences.append(compare(reference, partial(run_engine, make_runner(engine))).mean_kl)
    assert sizes[1] < 0.55 * sizes[0]
    assert divergences[0] < divergences[1] < 0.01
    with LLM(model, "cpu", quantization="int4", kv_cache_mib=1, threads=1) as llm:
        assert llm.generate("Pick", Guide.regex("[0-9]{3}")).isdigit()
