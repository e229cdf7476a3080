import json
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jackstay.models.cache import MANIFEST_FILE, Manifest, Recipe, build_once
from tests.models.conftest import edit_json, start_command

RECIPE = Recipe(kind="openvino", model="acme/model", revision="1", settings={})


def engine_of(result):
    assert result.error is None
    return Path(result.out.strip())


def leftovers(cache):
    return [path for path in (cache / "scratch").iterdir() if path.suffix != ".lock"]


def test_builds_are_cached_by_content_and_settings(jackstay, llama):
    int8 = engine_of(jackstay("build", llama))
    again = jackstay("build", llama, "--quantization", "int8", "--max-batch-size", "3")
    assert engine_of(again) == int8
    assert "Building" not in again.err
    full = engine_of(jackstay("build", llama, "--quantization", "none"))
    assert engine_of(jackstay("build", llama, "--dtype", "float32")) == full
    assert [np.load(engine / "0.up.npy").itemsize for engine in (int8, full)] == [1, 4]

    edit_json(llama / "config.json", rms_norm_eps=0.1)
    assert engine_of(jackstay("build", llama)) not in (int8, full)


@pytest.mark.parametrize("name", ["0.up.npy", MANIFEST_FILE])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"{")])
def test_a_damaged_build_is_made_again(jackstay, llama, name, damage):
    engine = engine_of(jackstay("build", llama))
    whole = (engine / "0.up.npy").read_bytes()
    damage(engine / name)
    assert engine_of(jackstay("build", llama)) == engine
    assert (engine / "0.up.npy").read_bytes() == whole
    assert Manifest.read(engine).file_sizes["0.up.npy"] == len(whole)


def test_builds_at_the_same_time_build_once():
    together, calls = threading.Barrier(4), []

    def make(output, _scratch):
        calls.append(output)
        assert not RECIPE.folder.exists()
        threading.Event().wait(0.2)
        (output / "weights").write_text("whole")

    def build(_):
        together.wait()
        return (build_once(RECIPE, make) / "weights").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(4))) == ["whole"] * 4
    assert len(calls) == 1


def test_another_build_leaves_a_running_one_alone():
    def make(output, _scratch):
        (output / "first").touch()
        build_once(RECIPE.model_copy(update={"revision": "2"}), lambda *_: None)
        (output / "second").touch()

    assert set(Manifest.read(build_once(RECIPE, make)).file_sizes) == {"first", "second"}


def test_the_next_build_clears_up_after_a_killed_one(jackstay, llama, cache):
    program = f"""
import os
from jackstay.models.cache import Recipe, build_once
def make(output, scratch):
    (output / "half").touch()
    os.kill(os.getpid(), 9)
build_once({RECIPE!r}, make)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert leftovers(cache)
    assert not RECIPE.folder.exists()
    engine_of(jackstay("build", llama))
    assert not leftovers(cache)
    assert Manifest.read(build_once(RECIPE, lambda *_: None)).file_sizes == {}


def test_a_build_that_runs_out_of_room_says_so_and_leaves_nothing(jackstay, llama, cache):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = start_command("build", llama, preexec_fn=limit_files)
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "JACKSTAY_CACHE_DIR" in errors
    assert not leftovers(cache)
    assert not list(cache.glob("builds/*"))
    engine_of(jackstay("build", llama))


def test_a_folder_that_changes_during_its_build_is_not_cached(jackstay, llama, cache, monkeypatch):
    def export_meanwhile(*_):
        edit_json(llama / "config.json", rms_norm_eps=0.1)

    monkeypatch.setattr("jackstay.backends.openvino.stored_engine.export_engine", export_meanwhile)
    assert "changed during the build" in jackstay("build", llama).error
    assert not list(cache.glob("builds/*"))


def test_stray_weight_files_are_not_read(jackstay, llama, cache):
    expected = (engine_of(jackstay("build", llama)) / "0.up.npy").read_bytes()
    shutil.rmtree(cache)
    tensors = load_file(llama / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, llama / "old.safetensors")
    assert (engine_of(jackstay("build", llama)) / "0.up.npy").read_bytes() == expected


def test_the_first_manifest_format_opens(tmp_path):
    stored = {
        "format_version": 1,
        "recipe": {
            "kind": "tensorrt",
            "model": "acme/model",
            "revision": "abc",
            "settings": {"dtype": "float16", "max_batch_size": 64},
            "tensorrt_llm": "1.2.1",
            "tensorrt": "10.14.1.48",
            "gpu": "NVIDIA L4",
        },
        "created": "2027-01-02T16:00:00Z",
        "file_sizes": {"rank0.engine": 1},
    }
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(stored))
    assert Manifest.read(tmp_path).model_dump(mode="json") == stored


def test_a_build_imports_neither_torch_nor_transformers(llama, tmp_path):
    process = start_command(
        "repo", llama, "--output", tmp_path / "out", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0
    assert "jinja2" in imported
    assert not imported & {"torch", "transformers", "openvino"}
