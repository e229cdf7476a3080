"""Optional packages. A missing one is reported with the extra that installs it."""

from collections.abc import Iterable
from importlib.util import find_spec

from jackstay.errors import SetupError


def require_packages(names: Iterable[str], extra: str, user: str) -> None:
    """`user` is what needs them, as the start of a sentence."""
    if missing := [name for name in names if not find_spec(name)]:
        raise SetupError(
            f"{user} needs {', '.join(missing)}. Install jackstay with its `{extra}` extra: "
            f"`pip install '.[{extra}]'` in a checkout."
        )
