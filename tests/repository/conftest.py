import json

import pytest

from tests.models.conftest import cache, jackstay, llama, originals, qwen

__all__ = ["cache", "jackstay", "llama", "originals", "qwen"]


@pytest.fixture
def make_engine(tmp_path, llama):
    """The folder of an engine that a user built for `llama`."""

    def make(name="engine", tp_size=1, plugins=None, model=None, **build):
        folder = tmp_path / name
        folder.mkdir()
        vocab_size = json.loads((llama / "config.json").read_text())["vocab_size"]
        limits = {"max_batch_size": 8, "max_seq_len": 1024, "max_num_tokens": 256}
        plugins = {"use_paged_context_fmha": True} | (plugins or {})
        config = {
            "version": "1.2.1",
            "pretrained_config": {"vocab_size": vocab_size, "mapping": {"tp_size": tp_size}}
            | (model or {}),
            "build_config": limits | {"kv_cache_type": "PAGED", "plugin_config": plugins} | build,
        }
        (folder / "config.json").write_text(json.dumps(config))
        for rank in range(tp_size):
            (folder / f"rank{rank}.engine").write_bytes(b"engine")
        return folder

    return make
