import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load, save

from jackstay.models.cache import Manifest
from tests.models.conftest import edit_json, start_command
from tests.models.mock_hub import COMMIT, MockHub
from tests.tiny_models import make_adapter

CONFIGS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
CLUTTER = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py"]


@pytest.fixture
def hub(llama):
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    server = MockHub(files | {name: name.encode() for name in CLUTTER})
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def build(hub, tmp_path):
    """The hub's client reads its settings on import, so each command is a process."""

    def run(*arguments, **variables):
        hub.requests.clear()
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": ""}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "0", **variables}
        process = start_command("build", *arguments, env=env)
        out, err = process.communicate()
        assert "Traceback" not in err
        return SimpleNamespace(status=process.returncode, out=out.strip(), err=err)

    return run


def test_only_needed_files_are_fetched_once_and_without_telemetry(hub, build, cache):
    first = build("acme/model")
    assert hub.downloads == sorted([*CONFIGS, "model.safetensors"])
    assert all("acme/model" in path for _, path in hub.requests)
    assert not any("torch" in agent or "agent/" in agent for agent in hub.user_agents)
    recipe = Manifest.read(Path(first.out)).recipe
    assert (recipe.model, recipe.revision) == ("acme/model", COMMIT)

    assert build("acme/model").out == first.out
    assert hub.requests == []

    shutil.rmtree(cache)  # now it is as if another program had downloaded the model
    assert build("acme/model").out == first.out
    assert hub.requests == []


def test_a_broken_download_is_finished_and_shards_follow_the_index(hub, build):
    tensors = load(hub.files.pop("model.safetensors"))
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        hub.files[shard] = save({k: v for k, v in tensors.items() if shard_of[k] == shard})
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()

    hub.refused = {"part-1.safetensors"}
    assert build("acme/model").status == 1
    hub.refused = set()
    assert build("acme/model").status == 0
    assert hub.downloads == ["part-1.safetensors"]


def test_a_dry_run_fetches_no_weights_and_code_comes_only_on_request(hub, build):
    del hub.files["generation_config.json"]
    assert "trtllm-build" in build("acme/model", "--backend", "cpp", "--dry-run").out
    assert hub.downloads == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert build("acme/model", "--dry-run", "--trust-remote-code").status == 0
    assert [path.rpartition("/")[2] for _, path in hub.requests] == ["modeling.py"] * 2


@pytest.mark.parametrize(
    ("flags", "advice"), [(["--backend=cpu"], "--backend transformers"), ([], "state-space")]
)
def test_an_unsupported_model_is_refused_before_its_weights_come(hub, build, flags, advice):
    hub.files["config.json"] = b'{"model_type": "mamba", "state_size": 8, "n_positions": 64}'
    assert advice in build("acme/model", *flags).err
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["acme/gated"], "is gated. Accept its terms at"),
        (["acme/absent"], "neither a folder here nor a model on the hub"),
        (["acme/model", "--revision", "v9"], "no branch, tag or commit named v9"),
    ],
)
def test_a_refusal_of_the_hub_says_what_to_do(build, arguments, advice):
    result = build(*arguments)
    assert result.status == 1
    assert advice in result.err


@pytest.mark.parametrize("others", [{}, {"config.json": b"{}"}])
def test_a_repository_of_gguf_files_gets_advice(hub, build, others):
    hub.files = {"model.gguf": b"GGUF", **others}
    assert "cannot read GGUF" in build("acme/model").err


def test_an_adapter_and_its_base_come_from_the_hub(hub, build, llama, tmp_path):
    adapter = make_adapter(llama, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/model")
    hub.others["tuned"] = {path.name: path.read_bytes() for path in adapter.iterdir()}
    assert "merge the adapter" in build("acme/tuned", "--dry-run").out
    assert hub.downloads == ["adapter_config.json", *CONFIGS]
    engine = build("acme/tuned").out
    assert hub.downloads == ["adapter_model.safetensors", "model.safetensors"]
    assert build("acme/tuned").out == engine
    assert hub.requests == []
    assert build("acme/model").out not in ("", engine)


def test_offline_with_a_cold_cache(hub, build):
    assert "HF_HUB_OFFLINE is set" in build("acme/model", HF_HUB_OFFLINE="1").err
    assert hub.requests == []
