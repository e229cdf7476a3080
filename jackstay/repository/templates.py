"""Jinja2 for Triton's config.pbtxt: every value becomes a literal, and every result is parsed."""

from pathlib import Path
from typing import Any

from google.protobuf import text_encoding, text_format
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Undefined, UndefinedError
from markupsafe import Markup
from tritonclient.grpc.model_config_pb2 import ModelConfig

from jackstay.errors import SetupError
from jackstay.types import config_type

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the templates inside the package, a checkout beside it.
TEMPLATE_DIRS = (_PACKAGE / "model_repo_templates", _PACKAGE.parent / "model_repo_templates")


def render_template(name: str, **values: Any) -> str:
    try:
        text = _ENVIRONMENT.get_template(f"{name}.jinja").render(values)
    except UndefinedError as error:
        raise SetupError(f"The template of {name} lacks a value: {error}") from error
    if name.endswith(".pbtxt"):
        parse_config(text, name)
    return text


def parse_config(text: str, source: str | Path) -> ModelConfig:
    try:
        return text_format.Parse(text, ModelConfig())
    except text_format.ParseError as error:
        raise SetupError(f"{source} is no valid Triton model config: {error}") from error


def escape(text: str) -> str:
    """Text as it stands between the quotes of a protobuf string."""
    return text_encoding.CEscape(text, as_utf8=True)


def _to_literal(value: Any) -> str:
    match value:
        case Markup() | Undefined():
            return str(value)
        case bool():
            return str(value).lower()
        case int() | float():
            return str(value)
        case str() | Path():
            # In octal, a dollar sign cannot pass for the start of a placeholder.
            return '"{}"'.format(escape(str(value)).replace("$", r"\044"))
        case list() | tuple():
            return f"[{', '.join(map(_to_literal, value))}]"
    raise UndefinedError(f"{value!r} cannot be written")


def _data_type(datatype: str) -> Markup:
    return Markup(config_type(datatype))


def _string(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else _to_literal(value)


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(TEMPLATE_DIRS),
    undefined=StrictUndefined,
    finalize=_to_literal,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters.update(data_type=_data_type, string=_string)
