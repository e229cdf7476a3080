"""The build cache. A build's folder is either whole and described by its manifest, or absent."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Literal

from filelock import AcquireReturnProxy, FileLock, Timeout
from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

from jackstay.errors import SetupError
from jackstay.models.progress import report

MANIFEST_FILE = "jackstay-manifest.json"


def cache_dir() -> Path:
    chosen = os.environ.get("JACKSTAY_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("jackstay")


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def remember(path: Path, compute: Callable[[], str]) -> str:
    """The text in `path`, else `compute()`, which is stored there if the disk allows."""
    with suppress(OSError):
        if fact := path.read_text(encoding="utf-8"):
            return fact
    fact = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(fact)
        Path(file.name).replace(path)
    return fact


class Recipe(BaseModel):
    """Everything that a build's files depend on."""

    kind: Literal["merged", "openvino", "tensorrt", "tokenizer-info"]
    model: str
    revision: str
    settings: dict[str, str | bool | int]
    tensorrt_llm: str | None = None
    tensorrt: str | None = None
    gpu: str | None = None

    @property
    def folder(self) -> Path:
        label = re.sub(r"[^\w.]+", "-", self.model, flags=re.ASCII)[-64:].strip(".-")
        key = hash_of(self.model_dump(exclude_none=True))[:16]
        return cache_dir() / "builds" / f"{label}-{self.kind}-{key}"


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    recipe: Recipe
    created: datetime
    file_sizes: dict[str, int]

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """None for a folder that jackstay did not build."""
        try:
            return cls.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        except (OSError, ValidationError):
            return None


def is_built(recipe: Recipe) -> bool:
    manifest = Manifest.read(recipe.folder)
    return manifest is not None and manifest.file_sizes.items() <= _sizes(recipe.folder).items()


def build_once(recipe: Recipe, make: Callable[[Path, Path], None]) -> Path:
    """The recipe's folder. If need be, `make(output, scratch)` fills it first."""
    if is_built(recipe):
        return recipe.folder
    workspace = cache_dir() / "scratch" / recipe.folder.name
    try:
        _sweep(workspace.parent)
        with _wait_for(_lock(workspace), recipe):
            if not is_built(recipe):
                _build_in(workspace, recipe, make)
    except OSError as error:
        raise SetupError(
            f"Cannot write the build of {recipe.model} to {cache_dir()}: {error}. If that disk is "
            "full or read-only, make room, or set JACKSTAY_CACHE_DIR to another folder."
        ) from error
    return recipe.folder


def _build_in(workspace: Path, recipe: Recipe, make: Callable[[Path, Path], None]) -> None:
    shutil.rmtree(workspace, ignore_errors=True)
    output = workspace / "output"
    try:
        output.mkdir(parents=True)
        make(output, workspace)
        manifest = Manifest(recipe=recipe, created=datetime.now(UTC), file_sizes=_sizes(output))
        (output / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        for name in _sizes(output):
            with (output / name).open("rb") as file:
                os.fsync(file.fileno())
        recipe.folder.parent.mkdir(exist_ok=True)
        if recipe.folder.exists():
            recipe.folder.rename(workspace / "damaged")
        output.rename(recipe.folder)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _sweep(scratch: Path) -> None:
    """Delete what killed builds left. A folder whose lock is free has no live build."""
    scratch.mkdir(parents=True, exist_ok=True)
    for workspace in filter(Path.is_dir, list(scratch.iterdir())):
        with suppress(Timeout), _lock(workspace).acquire(blocking=False):
            shutil.rmtree(workspace, ignore_errors=True)


def _lock(workspace: Path) -> FileLock:
    return FileLock(f"{workspace}.lock")


def _wait_for(lock: FileLock, recipe: Recipe) -> AcquireReturnProxy:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        report(f"Waiting for another build of {recipe.model}")
        return lock.acquire()


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
