#!/usr/bin/env python3
"""Make a virtual environment that holds jackstay. `make` runs this on whichever Python it finds."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

ROOT = Path(__file__).resolve().parents[1]
# Triton's wheel needs numpy 1, which ends at Python 3.12, and embeds Python's shared library.
FITS_CPU = """
import ctypes.util, os, sys, sysconfig, ensurepip
name = "python" + sysconfig.get_python_version()
folders = [sysconfig.get_config_var("LIBDIR"), os.path.join(sys.base_prefix, "lib")]
assert sys.version_info[:2] in ((3, 11), (3, 12))
is_beside = any(os.path.exists(f"{folder}/lib{name}.so.1.0") for folder in folders)
assert is_beside or ctypes.util.find_library(name)
"""
HAS_TENSORRT_LLM = "import importlib.util; assert importlib.util.find_spec('tensorrt_llm').origin"
LIST_SITES = "import site; print(site.getsitepackages())"
# The versions that a venv takes from its base. pip picks the tritonclient that fits the others.
LIST_INHERITED = """
import re, sys
from importlib.metadata import distributions
found = {}
for package in distributions():
    if package.name and not str(package.locate_file("")).startswith(sys.prefix + "/"):
        found.setdefault(re.sub(r"[-_.]+", "-", package.name).lower(), package.version)
for name in found.keys() - {"jackstay", "tritonclient"}:
    print(f"{name}==={found[name]}")
"""
OWN_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


def ask(python: str | Path, code: str) -> str | None:
    """What the code prints, or None if it fails."""
    try:
        return subprocess.check_output(
            [python, "-c", code], stderr=subprocess.DEVNULL, text=True, cwd="/"
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def choose_venv(base: str) -> str:
    """A checkout that is mounted into a container may hold a `.venv` from the other side."""
    needs = HAS_TENSORRT_LLM if ask(base, HAS_TENSORRT_LLM) is not None else ""
    if (ROOT / ".venv/pyvenv.cfg").exists() and ask(ROOT / ".venv/bin/python", needs) is None:
        return ".venv-trtllm" if needs else ".venv-cpu"
    return ".venv"


def enter_venv() -> None:
    """Run the current script again on the Python that `make` has set up."""
    venv = ROOT / choose_venv(sys.executable)
    if Path(sys.prefix) == venv or not (python := venv / "bin/python").exists():
        sys.exit(f"error: jackstay is not installed. Run `make setup` in {ROOT}.")
    os.execv(python, [str(python), *sys.argv])


def find_cpu_python(chosen: str | None) -> str:
    managed = [
        *Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.1[12]*"),
        *Path.home().glob(".local/share/uv/python/cpython-3.1[12]*"),
    ]
    others = ["python3", "python3.12", "python3.11", *(f"{path}/bin/python3" for path in managed)]
    for python in [chosen] if chosen else others:
        if ask(python, FITS_CPU) is not None:
            return python
    sys.exit(
        f"error: {chosen + ' does not fit' if chosen else 'no Python here fits'}. The cpu backend "
        "needs Python 3.11 or 3.12 with venv and libpython. On Debian or Ubuntu: "
        "`apt install python3-venv libpython3-dev`. To choose one: `make PYTHON=/path/to/python`."
    )


def build_on(base: str, venv: Path) -> None:
    """Let `venv` see the packages of `base`, which may be a virtual environment itself."""
    subprocess.check_call([base, "-m", "venv", "--without-pip", venv])
    link = Path(str(ask(venv / "bin/python", OWN_SITE)), "base-packages.pth")
    link.write_text(f"import site; list(map(site.addsitedir, {ask(base, LIST_SITES)}))\n")


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and run_quietly(["nvidia-smi", "-L"]) is None


def run_quietly(command: list[str]) -> str | None:
    """None on success, else all that the command printed."""
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return process.stdout if process.returncode else None


def pip_install(python: Path, arguments: list[str]) -> None:
    if (log := run_quietly([str(python), "-m", "pip", "install", *arguments])) is not None:
        sys.exit(f"{log}error: pip failed. Its output is above.")


def install_beside_tensorrt_llm(python: Path, project: list[str]) -> None:
    """TensorRT-LLM and Triton were built for the packages that are there, so none may change."""
    with NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(ask(python, LIST_INHERITED), file=constraints, flush=True)
        pip_install(python, ["--constraint", constraints.name, *project])


def install_with_cpu_torch(python: Path, project: list[str]) -> None:
    """Where pip has only torch's CUDA build, of several gigabytes, uv gets the CPU build."""
    pip = [str(python), "-m", "pip"]
    offer = subprocess.run([*pip, "index", "versions", "torch"], capture_output=True, text=True)
    if "+cpu" not in offer.stdout and "INSTALLED" not in offer.stdout:
        uv = [str(python), "-m", "uv", "pip", "install", "--python", str(python)]
        uv += ["--compile-bytecode", "--torch-backend", "cpu", *project]
        if run_quietly([*pip, "install", "uv"]) is None and run_quietly(uv) is None:
            return
        report("uv could not install torch's CPU build, so pip takes the larger default one")
    pip_install(python, project)


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, nargs="?", default=".venv")
    parser.add_argument("--choose", action="store_true", help="only print the folder to use")
    parser.add_argument("--python", help="default: the first that fits")
    parser.add_argument(
        "--cpu", action="store_true", help="the cpu extra, also on a machine with a GPU"
    )
    parser.add_argument("--dev", action="store_true", help="add the test tools")
    flags = parser.parse_args()
    if flags.choose:
        print(choose_venv(flags.python or "python3"))
        return
    if sys.platform != "linux":
        sys.exit("error: Triton runs only on Linux. For the client alone: `pip install .`")

    python = flags.venv.absolute() / "bin/python"
    base = python if python.exists() else flags.python or "python3"
    has_tensorrt_llm = ask(base, HAS_TENSORRT_LLM) is not None
    if not python.exists():
        report(f"Creating {flags.venv}")
        if has_tensorrt_llm:
            build_on(str(base), flags.venv)
        else:
            subprocess.check_call([find_cpu_python(flags.python), "-m", "venv", flags.venv])
    extras = ["server" if has_tensorrt_llm and not flags.cpu else "cpu"]
    extras += ["dev"] * flags.dev
    project = ["--editable", f"{ROOT}[{','.join(extras)}]"]
    wants_cuda = not (has_tensorrt_llm or flags.cpu) and has_gpu()
    torch = " and torch for CUDA" if wants_cuda else ""
    report(f"Installing jackstay[{','.join(extras)}]{torch}. The first time takes a few minutes.")
    if has_tensorrt_llm and not flags.cpu:
        install_beside_tensorrt_llm(python, project)
    elif has_tensorrt_llm or wants_cuda:
        pip_install(python, project)  # PyPI's torch for Linux is the CUDA build.
    else:
        install_with_cpu_torch(python, project)
    report(f"Installed. To use its commands: . {flags.venv}/bin/activate")


if __name__ == "__main__":
    main()
