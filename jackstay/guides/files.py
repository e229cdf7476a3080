"""Guides from files."""

import re
from collections.abc import Callable
from pathlib import Path

from jackstay.errors import GuideError
from jackstay.guides.guide import Guide, Kind

_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)


def read_schema(path: Path, extra_properties: bool = False) -> Guide:
    return _read(path, lambda source: Guide.json_schema(source, extra_properties))


def read_grammar(path: Path) -> Guide:
    return _read(path, parse_grammar)


def grammar_kind(source: str) -> Kind:
    """Lark if it has a rule `start:`, else EBNF."""
    return "lark" if _LARK_START.search(source) else "ebnf_grammar"


def parse_grammar(source: str) -> Guide:
    return Guide.lark(source) if grammar_kind(source) == "lark" else Guide.ebnf(source)


def read_text(path: Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise GuideError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise GuideError(f"{path} is not UTF-8 text; save it with that encoding") from None


def _read(path: Path, parse: Callable[[str], Guide]) -> Guide:
    source = read_text(path)
    try:
        return parse(source)
    except GuideError as error:
        raise GuideError(f"{path}: {error}") from None
