"""The Makefile and its set-up. CI runs the installs themselves."""

import os
import shlex
import subprocess
import sys

import pytest

from scripts import setup_venv
from tests.build.conftest import ROOT


def dry_run(*arguments):
    command = ["make", "--dry-run", "--no-print-directory", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    return [shlex.split(line) for line in output.splitlines()]


@pytest.mark.parametrize("target", ["setup", "demo", "serve", "engine", "test"])
def test_every_target_sets_itself_up(target, tmp_path):
    first, *_ = dry_run(target, f"VENV={tmp_path}", "BACKEND=cpu")
    assert first[1:4] == ["scripts/setup_venv.py", str(tmp_path), "--cpu"]


def test_a_models_path_stays_one_word():
    *_, last = dry_run("engine", "MODEL=my models/it's; here", "BACKEND=cpp")
    assert last[1:3] == ["repo", "my models/it's; here"]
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
