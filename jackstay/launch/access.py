"""What a server may expose, and the Triton flags that close the rest."""

import secrets

from jackstay.client.access import is_loopback, read_api_keys
from jackstay.errors import SetupError
from jackstay.launch.options import ServerOptions

_ADMIN_APIS = "model-repository,shared-memory,logging,trace"
# Triton can only put an endpoint behind a header. No request can carry one whose name has a
# colon, and Triton quotes the name when it refuses. It has no space, which a wrapper could split.
_IMPOSSIBLE_HEADER = "none:closed_without_--allow-admin"


def check_exposure(options: ServerOptions) -> None:
    if not (read_api_keys() or options.allow_no_key or is_loopback(options.host)):
        raise SetupError(
            f"On {options.host}, anyone who can reach this machine could use the server. "
            "Set JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE, or pass --allow-no-key."
        )


def admin_flags(options: ServerOptions) -> list[str]:
    if options.allow_admin:
        return []
    rule = f"{_ADMIN_APIS}:{_IMPOSSIBLE_HEADER}={secrets.token_hex(16)}"
    return [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"]
