"""Where a server is, and what it takes to be let in."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self
from urllib.parse import SplitResult, urlsplit

from jackstay.client.access import checked_key, is_loopback, read_api_key
from jackstay.errors import SetupError

DEFAULT_URL = "grpc://localhost:8001"

_FORMS = "grpc://HOST:8001, http://HOST:8000 or http://HOST:9000/v1 (grpcs and https for TLS)"


@dataclass(frozen=True)
class Endpoint:
    url: str
    protocol: Literal["grpc", "http", "openai"]
    address: str
    """`host:port`, with the port filled in."""
    uses_tls: bool
    is_loopback: bool
    ca_file: Path | None
    api_key: str | None = field(repr=False)

    @classmethod
    def resolve(cls, url: str | None, api_key: str | None, ca_file: str | Path | None) -> Self:
        """Check the arguments, and fill in what is missing from the environment."""
        url = (url or os.environ.get("JACKSTAY_URL") or DEFAULT_URL).strip().rstrip("/")
        parts, host, port = _split(url)
        uses_tls = parts.scheme in ("grpcs", "https")
        protocol: Literal["grpc", "http", "openai"] = "grpc"
        if parts.scheme.startswith("http"):
            protocol = "openai" if parts.path.endswith("/v1") else "http"
        ca_file = (ca_file or os.environ.get("SSL_CERT_FILE")) if uses_tls else None
        if ca_file and not Path(ca_file).is_file():
            raise SetupError(f"the certificate file {ca_file} does not exist")
        if api_key is None:
            api_key = read_api_key()
        return cls(
            url=url,
            protocol=protocol,
            address=f"{f'[{host}]' if ':' in host else host}:{port or (443 if uses_tls else 80)}",
            uses_tls=uses_tls,
            is_loopback=is_loopback(host),
            ca_file=Path(ca_file) if ca_file else None,
            api_key=checked_key(api_key, "the API key") if api_key else None,
        )


def _split(url: str) -> tuple[SplitResult, str, int | None]:
    if "@" in url or "?" in url:  # Messages quote the URL, so it must hold no secret.
        raise SetupError("a server's URL takes no user or query: put the key in JACKSTAY_API_KEY")
    malformed = SetupError(f"{url!r} is not a server's URL: write {_FORMS}")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise malformed from None
    schemes = ("http", "https") if parts.path else ("http", "https", "grpc", "grpcs")
    if parts.scheme not in schemes or not parts.hostname or parts.fragment:
        raise malformed
    return parts, parts.hostname, port
