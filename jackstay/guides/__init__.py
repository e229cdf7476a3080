"""Guides as values, their compilation for a grammar engine, and the final check."""

from typing import TYPE_CHECKING, Any

from jackstay.guides.guide import Guide

if TYPE_CHECKING:
    from jackstay.guides.compiler import Compiler

__all__ = ["Compiler", "Guide"]


def __getattr__(name: str) -> Any:
    """Clients need only `Guide`, so the rest is imported on first use."""
    if name != "Compiler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jackstay.guides.compiler import Compiler

    return Compiler
