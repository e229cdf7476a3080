#!/usr/bin/env python3
"""Make a virtual environment that holds jackstay. `make` runs this on whichever Python it finds."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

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


def install_with_cpu_torch(python: Path, project: list[str]) -> bool:
    """Where pip has only torch's CUDA build, of several gigabytes, try uv for the CPU build."""
    pip = [str(python), "-m", "pip"]
    offer = subprocess.run([*pip, "index", "versions", "torch"], capture_output=True, text=True)
    if "+cpu" in offer.stdout or "INSTALLED" in offer.stdout:
        return False
    uv = [str(python), "-m", "uv", "pip", "install", "--python", str(python), "--compile-bytecode"]
    commands = [[*pip, "install", "uv"], [*uv, "--torch-backend", "cpu", *project]]
    return all(subprocess.call(command) == 0 for command in commands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, nargs="?", default=".venv")
    parser.add_argument("--choose", action="store_true", help="only print the folder to use")
    parser.add_argument("--python", help="default: the first that fits")
    parser.add_argument(
        "--cpu", action="store_true", help="the cpu extra, also beside TensorRT-LLM"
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
        if has_tensorrt_llm:
            build_on(str(base), flags.venv)
        else:
            subprocess.check_call([find_cpu_python(flags.python), "-m", "venv", flags.venv])
    extras = ["server" if has_tensorrt_llm and not flags.cpu else "cpu"]
    extras += ["dev"] * flags.dev
    project = ["--editable", f"{ROOT}[{','.join(extras)}]"]
    if has_tensorrt_llm or not install_with_cpu_torch(python, project):
        sys.exit(subprocess.call([python, "-m", "pip", "install", *project]))


if __name__ == "__main__":
    main()
