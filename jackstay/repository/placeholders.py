"""The `${name}` placeholders of users' own Triton templates."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jackstay.errors import SetupError
from jackstay.models.progress import report
from jackstay.repository.templates import escape, parse_config

_DEFAULTS = {"max_queue_size": "0", "max_queue_delay_microseconds": "0"}
_PLACEHOLDER = re.compile(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*)|\$)", re.ASCII)
_SPAN = re.compile(
    r"""(?P<comment>\#.*)|(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|[^#"']+|["']"""
)


class Placeholder(NamedTuple):
    name: str
    line: int
    is_quoted: bool
    """Inside a string it reads as a value that was left out; outside, the file does not parse."""


def find_placeholders(template: str) -> list[Placeholder]:
    """Those outside comments."""
    return [
        Placeholder(name, number, span.lastgroup == "string")
        for number, line in enumerate(template.split("\n"), 1)
        for span in _SPAN.finditer(line)
        if span.lastgroup != "comment"
        for match in _PLACEHOLDER.finditer(span[0])
        if (name := match[1] or match[2])
    ]


def parse_substitutions(text: str) -> dict[str, str]:
    """Read `key:value,key:value`, in which a backslash escapes the next character."""
    values: dict[str, str] = {}
    for pair in re.findall(r"(?:\\.|[^,\\]|\\$)+", text, re.DOTALL):
        key, colon, value = re.sub(r"\\(.)", r"\1", pair, flags=re.DOTALL).partition(":")
        if not (key.strip() and colon):
            raise SetupError(f"{pair!r} is not key:value. Write a comma in a value as \\, .")
        values[key.strip()] = value
    return values


def fill_placeholders(template: str, values: Mapping[str, str]) -> str:
    """Put in the values that are given. Between quotes they are escaped, and so stay text."""
    if unknown := [key for key in values if not re.search(rf"\b{re.escape(key)}\b", template)]:
        raise SetupError(f"The template has no placeholder named {', '.join(map(repr, unknown))}.")
    known = _DEFAULTS | dict(values)

    def fill_span(span: re.Match[str]) -> str:
        def fill(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if name not in known:
                return match[0] if name else "$"
            if span.lastgroup:
                return escape(known[name])
            if not known[name].strip():
                raise SetupError(f"The value of {name} is empty. Is a shell variable unset?")
            return known[name]

        return _PLACEHOLDER.sub(fill, span[0])

    return _SPAN.sub(fill_span, template)


def fill_file(path: Path, values: Mapping[str, str], in_place: bool) -> str:
    """Fill a template and report what is left, which a later call may fill."""
    try:
        template = path.read_text(encoding="utf-8-sig")
        text = fill_placeholders(template, values)
        if in_place:
            _replace(path.resolve(), text)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot fill {path}: {error}") from error
    present = {placeholder.name for placeholder in find_placeholders(template)}
    for key in sorted(values.keys() - present):
        report(f"{path}: {key} was not set, as it has no placeholder left")
    left = find_placeholders(text)
    for name, line, is_quoted in left:
        consequence = "" if is_quoted else "; Triton cannot load the file until it is filled"
        report(f"{path}:{line}: ${{{name}}} is left{consequence}")
    if ".pbtxt" in path.suffixes and all(placeholder.is_quoted for placeholder in left):
        try:
            parse_config(text, path)
        except SetupError as fault:  # The template may be a fragment, or meant for a newer Triton.
            report(f"warning: {fault}")
    return text


def _replace(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.jackstay")
    try:
        temporary.write_text(text, encoding="utf-8")
        shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
