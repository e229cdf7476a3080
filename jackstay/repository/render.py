"""From a `Deployment` to a Triton model repository."""

import shutil
from pathlib import Path

from jackstay import types
from jackstay.backends import get_backend
from jackstay.config import SETTINGS_FILE, TOKENIZER_INFO_FILE, Deployment
from jackstay.errors import SetupError
from jackstay.repository.templates import render_template

_STAGING = ".jackstay-staging"
# Stored repositories import these modules, so they must stay where they are.
_TEXT_MODELS = {"tensorrt_llm_bls": "jackstay.server.model", "ensemble": "jackstay.server.relay"}
_TOKEN_MODEL = Path("tensorrt_llm", "config.pbtxt")


def write_repository(deployment: Deployment, output: Path) -> None:
    """Write a new repository, or renew one of ours and keep what the user has added to it."""
    output = output.absolute()
    check_output(output)
    try:
        files = _render(deployment, output)
        had_token_model = (output / TOKENIZER_INFO_FILE).exists()
        if _TOKEN_MODEL in files and (output / _TOKEN_MODEL).exists() and not had_token_model:
            raise SetupError(f"{output / _TOKEN_MODEL} was not written by jackstay. Move it away.")
        _install(files, output)
        if had_token_model and _TOKEN_MODEL not in files:
            shutil.rmtree(output / _TOKEN_MODEL.parent)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot write the model repository {output}: {error}") from error


def check_output(output: Path) -> None:
    if not output.exists() or (output / SETTINGS_FILE).is_file():
        return
    if not output.is_dir() or any(entry.name != _STAGING for entry in output.iterdir()):
        raise SetupError(
            f"{output} exists, and jackstay did not make it. Choose a new or an empty folder."
        )


def _render(deployment: Deployment, output: Path) -> dict[Path, bytes]:
    """The files in the order of writing. The first marks the folder as ours."""
    values = {"deployment": deployment, "inputs": types.INPUTS, "outputs": types.OUTPUTS}
    files = {SETTINGS_FILE: f"{deployment.model_dump_json(indent=2)}\n".encode()}
    for model_name, module in _TEXT_MODELS.items():
        for name in ("config.pbtxt", "1/model.py"):
            text = render_template(
                f"text_model/{name}", model_name=model_name, module=module, **values
            )
            files[Path(model_name, name)] = text.encode()
    if token_model := get_backend(deployment.backend).describe_token_model(deployment):
        if not deployment.tokenizer_info:
            raise SetupError(f"The {deployment.backend} backend needs its tokenizer info.")
        files[TOKENIZER_INFO_FILE] = deployment.tokenizer_info.read_bytes()
        files[_TOKEN_MODEL] = render_template(
            _TOKEN_MODEL.as_posix(),
            deployment=deployment,
            tokenizer_info=output / TOKENIZER_INFO_FILE,
            **token_model,
        ).encode()
    return files


def _install(files: dict[Path, bytes], output: Path) -> None:
    """Write all, then move all: a full disk changes nothing. `output` may be a mount point."""
    staging = output / _STAGING
    try:
        for path, content in files.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(content)
        for path in files:
            if not (output / path.parts[0]).exists():
                (staging / path.parts[0]).rename(output / path.parts[0])
            elif (staging / path).exists():
                (output / path).parent.mkdir(exist_ok=True)
                (staging / path).replace(output / path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
