"""Who may call which of Triton's endpoints."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from jackstay.client.access import KEY_HEADER, bearer, is_loopback
from jackstay.errors import SetupError
from jackstay.launch.options import ServerOptions

_USER_APIS = "inference,metadata,model-config,statistics"
_ADMIN_APIS = "model-repository,shared-memory,logging,trace"
# Triton can only put an endpoint behind a header. No request can carry one whose name has a
# colon, and Triton quotes the name when it refuses.
_CLOSED_HEADER = "none: closed without --allow-admin"


def check_exposure(options: ServerOptions, api_key: str | None) -> None:
    if not (api_key or options.allow_no_key or is_loopback(options.host)):
        raise SetupError(
            f"On {options.host}, anyone who can reach this machine could use the server. "
            "Set JACKSTAY_API_KEY or JACKSTAY_API_KEY_FILE, or pass --allow-no-key."
        )


def access_flags(options: ServerOptions, api_key: str | None) -> list[str]:
    rules = []
    if not options.allow_admin:
        rules.append(f"{_ADMIN_APIS}:{_CLOSED_HEADER}={secrets.token_hex(16)}")
    if api_key:
        apis = f"{_USER_APIS},{_ADMIN_APIS}" if options.allow_admin else _USER_APIS
        rules.append(f"{apis}:{KEY_HEADER}={bearer(api_key)}")
    flags = ("--http-restricted-api", "--grpc-restricted-protocol")
    return [f"{flag}={rule}" for flag in flags for rule in rules]


def hide_key(processes: Iterable[psutil.Process], api_key: str) -> None:
    """Blank the key in command lines that have been parsed: Triton takes it in no other way.

    Raises `OSError` where the kernel lets no process write to its children's memory.
    """
    secret = bearer(api_key).encode()
    for process in processes:
        folder = Path("/proc", str(process.pid))
        with suppress(FileNotFoundError, ProcessLookupError):
            command = (folder / "cmdline").read_bytes()
            if secret in command:
                # Field 48 of proc_pid_stat(5). The second, the name, may hold spaces.
                arg_start = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[45])
                with (folder / "mem").open("r+b", buffering=0) as memory:
                    memory.seek(arg_start)
                    memory.write(command.replace(secret, b"*" * len(secret)))
