"""The Makefile and its set-up. CI runs the installs themselves."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from scripts import setup_venv
from tests.models.conftest import ROOT, run_script

ODD_PATH = "my  models/it's; ${here}"
FAKE_PIP = """
import os, sys
with open(os.environ["LOG"], "a") as log:
    print(*sys.argv[1:], file=log)
    if "--constraint" in sys.argv:
        log.write(open(sys.argv[sys.argv.index("--constraint") + 1]).read())
print("Collecting\\n" * 300)
sys.exit(int(os.environ["STATUS"]))
"""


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
def set_up(tmp_path):
    """Runs the script on a venv whose pip only records its arguments and prints much."""
    setup_venv.build_on(sys.executable, venv := tmp_path / "venv")
    (site := tmp_path / "site").mkdir()
    (site / "pip.py").write_text(FAKE_PIP)

    def run(*flags, has_gpu=False, has_tensorrt_llm=False, status=0):
        (site / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not has_gpu)}\n")
        (site / "nvidia-smi").chmod(0o755)
        (site / "uv.py").write_text(FAKE_PIP)
        if has_tensorrt_llm:
            (site / "tensorrt_llm.py").touch()
        (log := tmp_path / "log").write_text("")
        env = {"PATH": str(site), "PYTHONPATH": str(site), "LOG": str(log), "STATUS": str(status)}
        return run_script("scripts/setup_venv.py", venv, *flags, env=env), log.read_text()

    return run


def test_pips_output_is_shown_only_when_it_fails(set_up):
    result, _ = set_up()
    assert result.returncode == 0
    assert len((result.stdout + result.stderr).splitlines()) < 5
    result, _ = set_up(status=1)
    assert result.returncode == 1
    assert result.stderr.count("Collecting") == 300


def test_a_machine_with_a_gpu_gets_cuda_torch(set_up):
    assert "--torch-backend cpu" in set_up()[1]
    assert "--torch-backend cpu" in set_up("--cpu", has_gpu=True)[1]
    (install,) = set_up(has_gpu=True)[1].splitlines()
    assert install == f"install --editable {ROOT}[cpu]"


def test_beside_tensorrt_llm_every_inherited_package_is_held(set_up):
    _, calls = set_up(has_tensorrt_llm=True)
    assert f"protobuf==={version('protobuf')}" in calls.splitlines()
    assert "tritonclient=" not in calls


def test_the_suite_fails_when_a_file_of_tests_is_not_collected(tmp_path):
    for name in ("test_seen.py", "build/test_hidden.py", "misnamed.py"):
        (path := tmp_path / "tests" / name).parent.mkdir(exist_ok=True)
        path.write_text("def test_it(): pass")
    shutil.copy(ROOT / "tests/collection.py", tmp_path / "conftest.py")
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = tests")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.findall(r"\w+\.py", result.stderr) == ["test_hidden.py", "misnamed.py"]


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
