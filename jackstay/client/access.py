"""API keys: where they come from and how they travel. Servers and clients share this module."""

import ipaddress
import os
import re
from pathlib import Path

from jackstay.errors import SetupError

KEY_HEADER = "authorization"
GRPC_KEY_HEADER = f"triton-grpc-protocol-{KEY_HEADER}"
"""The name that Triton itself would ask for, were it started with `--grpc-restricted-protocol`."""
KEY_VARIABLES = ("JACKSTAY_API_KEY", "JACKSTAY_API_KEY_FILE")


def read_api_keys() -> list[str]:
    """The keys, one a line, in `JACKSTAY_API_KEY` or in the file `JACKSTAY_API_KEY_FILE`."""
    text, path = map(os.environ.get, KEY_VARIABLES)
    if text and path:
        raise SetupError("set JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE, not both")
    if path:
        try:
            text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise SetupError(f"cannot read JACKSTAY_API_KEY_FILE: {error}") from error
    elif not text:
        return []
    origin = f"each key in {path or 'JACKSTAY_API_KEY'}"
    # An empty file is a mistake, and must not leave a server open.
    lines = [line for line in text.split("\n") if line.strip()] or [""]
    return [checked_key(line, origin) for line in lines]


def read_api_key() -> str | None:
    """The key that a client sends: the first."""
    return next(iter(read_api_keys()), None)


def checked_key(key: str, origin: str) -> str:
    """`key` without the space around it, if it can travel in a header. Errors never quote it."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise SetupError(f"{origin} must be one or more printable ASCII characters, with no space")
    return key


def bearer(key: str) -> str:
    return f"Bearer {key}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
