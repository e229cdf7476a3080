"""In a network namespace with only loopback: build, serve, ask, and count what tried to leave.

The kernel counts every packet that found no route, whichever process or library sent it, and
every datagram to a port where nobody listens, such as a local name server's.
"""

import fcntl
import json
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from jackstay.client import Client
from jackstay.guides import Guide
from tests.servers import SMALL_CPU, serve

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def count_attempts():
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    with suppress(FileNotFoundError):
        counters |= dict(map(str.split, Path("/proc/net/snmp6").read_text().splitlines()))
    names = ("Ip:OutNoRoutes", "Udp:NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts")
    return sum(int(counters.get(name, 0)) for name in names)


def main(folder, model):
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    with serve(Path(folder), model, *SMALL_CPU) as server:
        guides = {
            server.http_url: Guide.regex("[0-9]"),
            server.grpc_url: Guide.ebnf("root ::= [0-9]"),
            server.openai_url: Guide.choice(["1", "2"]),
        }
        replies = [Client(url).generate("Pick a digit.", guide) for url, guide in guides.items()]
        server.process.terminate()
        status = server.process.wait()
    attempts = count_attempts()
    with suppress(OSError):
        socket.getaddrinfo("jackstay.invalid", 443)
    outcome = {"replies": replies, "status": status, "attempts": attempts}
    print(json.dumps(outcome | {"attempts_with_control": count_attempts()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
