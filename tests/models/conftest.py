import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jackstay.cli import main
from tests.standins import StandIns
from tests.tiny_models import make_tiny_llama, make_tiny_qwen

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty build cache, on a machine whose own GPUs do not count."""
    monkeypatch.setenv("JACKSTAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    make_tiny_llama(folder / "llama")
    make_tiny_qwen(folder / "qwen")
    return folder


@pytest.fixture
def llama(originals, tmp_path):
    return shutil.copytree(originals / "llama", tmp_path / "llama")


@pytest.fixture
def qwen(originals, tmp_path):
    return shutil.copytree(originals / "qwen", tmp_path / "qwen")


@pytest.fixture
def jackstay(monkeypatch, capfd):
    """Run the command in this process. `error` is the message with which it exited, if any."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["jackstay", *map(str, arguments)])
        monkeypatch.delenv("PYTEST_VERSION", raising=False)  # or cyclopts warns about sys.argv
        error = None
        try:
            main()
        except SystemExit as exit_:
            error = exit_.code or None
        return SimpleNamespace(error=error, **capfd.readouterr()._asdict())

    return run


@pytest.fixture
def gpu_machine(tmp_path, monkeypatch):
    def start(**settings):
        standins = StandIns(tmp_path / "machine", **settings)
        for name, value in standins.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.syspath_prepend(standins.folder / "site")
        return standins

    return start


def run_script(path, *arguments, **options):
    command = [sys.executable, ROOT / path, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def start_command(*arguments, env=None, **options):
    command = [sys.executable, "-c", "from jackstay.cli import main; main()", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes, **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
