"""The API key: where it comes from and how it travels. Servers and clients share this module."""

import ipaddress
import os
import re
from pathlib import Path

from jackstay.errors import SetupError

KEY_HEADER = "authorization"
GRPC_KEY_HEADER = f"triton-grpc-protocol-{KEY_HEADER}"
"""Triton puts this prefix before the header name of `--grpc-restricted-protocol`."""


def read_api_key() -> str | None:
    """The key in `JACKSTAY_API_KEY` or in the file that `JACKSTAY_API_KEY_FILE` names."""
    key, path = os.environ.get("JACKSTAY_API_KEY"), os.environ.get("JACKSTAY_API_KEY_FILE")
    if key and path:
        raise SetupError("set JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE, not both")
    if path:
        try:
            key = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise SetupError(f"cannot read JACKSTAY_API_KEY_FILE: {error}") from error
        return checked_key(key, f"the key in {path}")
    return checked_key(key, "JACKSTAY_API_KEY") if key else None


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
