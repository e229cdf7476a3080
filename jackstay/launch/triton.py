"""Which `tritonserver` to run, and the environment in which its Python backend is our Python."""

import ctypes.util
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from jackstay.backends.trtllm.machine import container_command
from jackstay.errors import SetupError

STUB = "triton_python_backend_stub"
_SYSTEM_HOME = Path("/opt/tritonserver")
_PYTHON_VERSION = sysconfig.get_python_version()


@dataclass(frozen=True)
class Triton:
    program: Path
    is_from_wheel: bool = False

    @classmethod
    def find(cls, program: str | None = None) -> "Triton":
        """The one that is named, else the system's, else the one in NVIDIA's wheel."""
        if named := program or os.environ.get("JACKSTAY_TRITONSERVER"):
            if not (found := shutil.which(named)):
                raise SetupError(f"{named} is not a program, so it cannot serve as tritonserver.")
        else:
            found = shutil.which("tritonserver") or shutil.which(_SYSTEM_HOME / "bin/tritonserver")
        if found:
            path = Path(found).resolve()
            return cls(path, is_from_wheel=(path.parent.parent / "python_backend_stubs").is_dir())
        if (wheel := find_spec("pytriton")) and wheel.origin:
            return cls(Path(wheel.origin).parent / "tritonserver/bin/tritonserver", True)
        raise SetupError(
            "There is no tritonserver here. For a CPU, install jackstay with its `cpu` extra "
            "(`make setup` in a checkout). For a GPU, run in NVIDIA's container:\n"
            f"  {container_command()}"
        )

    @property
    def home(self) -> Path:
        return self.program.parent.parent

    @property
    def backends(self) -> dict[str, Path]:
        """Empty for a wrapper script, whose backends cannot be found from its path."""
        own = self.home / "backends"
        extra = filter(None, os.environ.get("JACKSTAY_BACKEND_DIR", "").split(os.pathsep))
        folders = [own if own.is_dir() else _SYSTEM_HOME / "backends", *map(Path, extra)]
        return {path.name: path.absolute() for folder in folders for path in folder.glob("*/")}

    @property
    def stub(self) -> Path:
        """The program that embeds Python."""
        if self.is_from_wheel:
            return self.home / "python_backend_stubs" / _PYTHON_VERSION / STUB
        return self.backends["python"] / STUB

    def has_backend(self, name: str) -> bool:
        """A backend is a library, or a model.py that the Python backend runs."""
        folder = self.backends.get(name)
        files = (f"libtriton_{name}.so", "model.py")
        return folder is not None and any((folder / file).is_file() for file in files)

    def check_python(self) -> None:
        """Refuse a Triton whose Python backend cannot load this interpreter's packages."""
        if not self.backends:
            return
        if not self.has_backend("python") or not self.stub.is_file():
            raise SetupError(f"{self.program} has no Python backend for Python {_PYTHON_VERSION}.")
        linked = re.search(rb"libpython(3\.\d+)\.so", self.stub.read_bytes())
        if linked and (version := linked[1].decode()) != _PYTHON_VERSION:
            raise SetupError(
                f"{self.program} embeds Python {version}, and jackstay runs on {_PYTHON_VERSION}. "
                f"Install jackstay with python{version}."
            )
        library = f"python{_PYTHON_VERSION}"
        if not (_libpython_folders() or ctypes.util.find_library(library)):
            raise SetupError(
                f"Triton needs lib{library}.so, which this Python lacks. Install the package "
                f"lib{library}, or use a Python that was built with --enable-shared."
            )

    def link_backends(self, folder: Path) -> Path | None:
        """Triton reads backends from one folder. If they lie in several, gather them in this."""
        backends = self.backends
        parents = {source.parent for source in backends.values()}
        if len(parents) <= 1 and not self.is_from_wheel:
            return next(iter(parents), None)
        folder.mkdir()
        for name, source in backends.items():
            if name == "python" and self.is_from_wheel:
                # Links run even from a noexec folder, but Triton refuses a linked library for
                # a backend that is written in Python.
                place = os.symlink if len(backends) == 1 else shutil.copy
                (folder / name).mkdir()
                for file in (*source.glob("*.*"), self.stub):
                    place(file, folder / name / file.name)
            else:
                (folder / name).symlink_to(source)
        return folder

    def environment(self) -> dict[str, str]:
        env = python_environment()
        if self.is_from_wheel:
            libraries = self.home.parent.parent / "nvidia_pytriton.libs"
            env["LD_LIBRARY_PATH"] = _prepend([libraries, *_libpython_folders()], "LD_LIBRARY_PATH")
        return env


def list_triton_backends() -> list[str]:
    """Empty on a machine without Triton, which can still build and write repositories."""
    try:
        triton = Triton.find()
    except SetupError:
        return []
    return list(filter(triton.has_backend, triton.backends))


def python_environment() -> dict[str, str]:
    """An environment in which another Python process imports what this one does."""
    search_path = sys.path if sys.flags.safe_path else sys.path[1:]
    return {
        **os.environ,
        # An embedded Python takes its prefix from the first `python3` on PATH.
        "PATH": _prepend([Path(sys.executable).parent], "PATH"),
        "PYTHONPATH": os.pathsep.join([*search_path, str(Path(__file__).parents[2])]),
        "PYTHONUNBUFFERED": "1",
    }


def _libpython_folders() -> list[Path]:
    folders = [Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix, "lib")]
    return [path for path in folders if (path / f"libpython{_PYTHON_VERSION}.so.1.0").exists()]


def _prepend(folders: list[Path], variable: str) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
