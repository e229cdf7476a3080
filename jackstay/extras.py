"""Optional packages. A missing one is reported with the extra that installs it."""

from collections.abc import Iterable
from importlib.util import find_spec

from jackstay.errors import SetupError

_SMALLEST_EXTRAS = {
    **dict.fromkeys(
        ["llguidance", "ml_dtypes", "openvino", "safetensors", "transformers"], "local"
    ),
    **dict.fromkeys(["accelerate", "peft", "torch"], "transformers"),
    **dict.fromkeys(["fastapi", "uvicorn", "xgrammar"], "server"),
    "matplotlib": "bench",
    "tensorrt_llm": "trtllm",
}


def require_packages(names: Iterable[str], extra: str, user: str) -> None:
    """`user` is what needs them, as the start of a sentence."""
    if missing := [name for name in names if not find_spec(name)]:
        raise SetupError(f"{user} needs {', '.join(missing)}. {_advise(extra)}")


def explain_missing_module(error: ModuleNotFoundError) -> str:
    extra = _SMALLEST_EXTRAS.get((error.name or "").partition(".")[0])
    return f"This needs {error.name}. {_advise(extra) if extra else 'Install jackstay again.'}"


def _advise(extra: str) -> str:
    return f"Install jackstay with its `{extra}` extra: `pip install '.[{extra}]'` in a checkout."
