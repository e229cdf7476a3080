"""The Makefile and its set-up. CI runs the installs themselves."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import setup_venv
from tests.models.conftest import ROOT

ODD_PATH = "my  models/it's; ${here}"


def dry_run(*arguments):
    command = ["make", "--dry-run", "--no-print-directory", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    return [shlex.split(line) for line in output.splitlines()]


@pytest.mark.parametrize("target", ["setup", "demo", "serve", "engine", "test"])
def test_every_target_sets_itself_up(target, tmp_path):
    first, *_ = dry_run(target, f"VENV={tmp_path}", "BACKEND=cpu")
    assert first[1:4] == ["scripts/setup_venv.py", str(tmp_path), "--cpu"]


def test_a_models_path_stays_one_word():
    *_, last = dry_run("engine", f"MODEL={ODD_PATH}", f"OUTPUT={ODD_PATH}", "BACKEND=cpp")
    assert last[1:5] == ["repo", ODD_PATH, "--output", ODD_PATH]
    assert last[-2:] == ["--backend", "cpp"]


def test_a_python_that_does_not_fit_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "python3").chmod(0o755)
    (tmp_path / "python3.11").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert setup_venv.find_cpu_python(None) == "python3.11"
    with pytest.raises(SystemExit, match="python3 does not fit"):
        setup_venv.find_cpu_python("python3")


def test_a_venv_can_build_on_another_venvs_packages(tmp_path):
    setup_venv.build_on(sys.executable, tmp_path)
    assert setup_venv.ask(tmp_path / "bin/python", "import pytest; print(pytest.__file__)") == (
        pytest.__file__
    )


@pytest.fixture
def bare_python(tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    return tmp_path / "bare/bin/python"


def test_a_venv_from_the_other_side_of_a_container_is_left_alone(
    tmp_path, bare_python, monkeypatch
):
    monkeypatch.setattr(setup_venv, "ROOT", tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert setup_venv.choose_venv(bare_python) == ".venv"
    shutil.copytree(tmp_path / "bare", tmp_path / ".venv", symlinks=True)
    assert setup_venv.choose_venv(bare_python) == ".venv"
    Path(setup_venv.ask(bare_python, setup_venv.OWN_SITE), "tensorrt_llm.py").touch()
    assert setup_venv.choose_venv(bare_python) == ".venv-trtllm"
    (tmp_path / ".venv/bin/python").unlink()
    assert setup_venv.choose_venv("no-tensorrt-llm") == ".venv-cpu"


@pytest.mark.parametrize(
    "script",
    [
        "build_engine/convert_checkpoint.py",
        "build_engine/generate_xgrammar_tokenizer_info.py",
        "client/end_to_end_grpc_client.py",
        "scripts/fill_template.py",
        "scripts/launch_triton_server.py",
    ],
)
def test_nvidias_scripts_need_no_activated_venv(tmp_path, bare_python, script):
    for name in (script, "scripts/setup_venv.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def ask_for_help():
        command = [bare_python, script, "--help"]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    assert "Run `make setup`" in ask_for_help().stderr
    setup_venv.build_on(sys.executable, tmp_path / ".venv")
    assert ask_for_help().stdout.startswith(f"usage: {Path(script).name}")
