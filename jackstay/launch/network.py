"""The address and ports of a server."""

import errno
import ipaddress
import socket
from contextlib import ExitStack

from jackstay.errors import SetupError
from jackstay.launch.options import ServerOptions, split_list


def resolve_ports(options: ServerOptions) -> ServerOptions:
    """The options with a numeric host, which Triton needs, and ports that are free now."""
    family, host = resolve_host(options.host)
    ports: dict[str, int] = {}
    with ExitStack() as held:
        # Named ports first, so that none of them is picked for a 0.
        for name, port in sorted(options.ports.items(), key=lambda item: item[1] == 0):
            if twin := next((other for other in ports if ports[other] == port), None):
                raise SetupError(f"{flag_name(twin)} and {flag_name(name)} are both {port}.")
            try:
                listener = held.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                raise SetupError(_explain(error, host, port, flag_name(name))) from error
            ports[name] = listener.getsockname()[1]
    # Clients may go on calling the server by the name that it was given.
    names = dict.fromkeys([*split_list(options.allowed_hosts), options.host.lower()])
    return options.model_copy(update={"host": host, "allowed_hosts": ",".join(names), **ports})


def resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--host {host!r} is no address or known name: {error}") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def local_url(scheme: str, host: str, port: int) -> str:
    """How this machine reaches a server that listens on the numeric `host`."""
    address = ipaddress.ip_address(host)
    if address.version == 4:
        return f"{scheme}://{'127.0.0.1' if address.is_unspecified else host}:{port}"
    return f"{scheme}://[{'::1' if address.is_unspecified else host}]:{port}"


def _explain(error: OSError, host: str, port: int, flag: str) -> str:
    match error.errno:
        case errno.EADDRINUSE:
            return (
                f"Port {port} is in use. Choose another with {flag}, "
                "or end the jackstay server that holds it with `jackstay stop`."
            )
        case errno.EADDRNOTAVAIL:
            return f"--host {host} is not an address of this machine."
    return f"Cannot listen on {host} with {flag} {port}: {error.strerror}"


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"
