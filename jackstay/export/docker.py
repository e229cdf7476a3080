"""The Dockerfile and the Compose file."""

import json
from typing import Any

from jackstay.backends.trtllm.machine import CONTAINER
from jackstay.export.container import CACHE_DIR, CPU_USER_ID, Container
from jackstay.launch.network import resolve_host

SSH_DIR = "/etc/jackstay/ssh"

_CPU_IMAGE = """\
FROM python:3.11-slim-bookworm
COPY {wheel} /tmp/
# uv can take torch's CPU build, which is gigabytes smaller than the default one.
RUN pip install --no-cache-dir uv \\
 && uv pip install --system --no-cache --compile-bytecode --torch-backend cpu '/tmp/{wheel}[cpu]' \\
 && useradd --create-home --uid {user} jackstay \\
 && install -d -o {user} -g {user} {cache}
USER {user}
"""
_GPU_IMAGE = """\
FROM {container}
COPY {wheel} /tmp/
# TensorRT-LLM and Triton were built for the packages that the image holds, so none may change.
RUN pip list --format freeze --exclude tritonclient > /tmp/held.txt \\
 && pip install --no-cache-dir --constraint /tmp/held.txt '/tmp/{wheel}[server]'
"""
_SSH = """\
# mpirun reaches the other nodes over ssh.
RUN apt-get update \\
 && apt-get install --yes --no-install-recommends openssh-client openssh-server \\
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \\
 && mkdir -p /run/sshd /root/.ssh \\
 && printf 'IdentityFile {ssh}/ssh-key\\nStrictHostKeyChecking accept-new\\n' > /root/.ssh/config
"""


def render_dockerfile(container: Container, wheel: str) -> str:
    steps = _GPU_IMAGE if container.num_gpus else _CPU_IMAGE
    if container.export.num_nodes > 1:
        steps += _SSH
    values = {"container": CONTAINER, "user": CPU_USER_ID, "cache": CACHE_DIR, "ssh": SSH_DIR}
    return (
        f"{steps.format(wheel=wheel, **values)}"
        f"ENV JACKSTAY_CACHE_DIR={CACHE_DIR}/jackstay HF_HOME={CACHE_DIR}/huggingface\n"
        f"EXPOSE {' '.join(map(str, container.server.ports.values()))}\n"
        f"CMD {json.dumps(container.command)}\n"
    )


def make_compose(container: Container) -> dict[str, Any]:
    server = container.server
    _, host = resolve_host(server.host)
    port_name, path = container.readiness
    probe = f"from http.client import *; c = HTTPConnection('127.0.0.1', {server.ports[port_name]})"
    probe += f"; c.request('GET', '{path}'); exit(c.getresponse().status != 200)"
    key = "${JACKSTAY_API_KEY:-}" if server.allow_no_key else "${JACKSTAY_API_KEY:?set an API key}"
    binds = [
        {"type": "bind", "source": literal(source), "target": literal(target), "read_only": True}
        for target, source in container.local_folders.items()
    ]
    service: dict[str, Any] = {
        "build": ".",
        "image": container.image,
        "command": list(map(literal, container.command)),
        "environment": {"JACKSTAY_API_KEY": key, "HF_TOKEN": "${HF_TOKEN:-}"},
        "ports": [
            {"host_ip": host, "published": str(port), "target": port}
            for port in server.ports.values()
        ],
        "volumes": [f"cache:{CACHE_DIR}", *binds],
        "shm_size": f"{container.shared_memory_mib}m",
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": f"{container.stop_timeout_s}s",
        "healthcheck": {
            "test": ["CMD", "python3", "-c", probe],
            "interval": "10s",
            "timeout": "5s",
            "start_period": "1h",
        },
    }
    if container.num_gpus:
        gpus = {"driver": "nvidia", "count": container.num_gpus, "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
        service["ulimits"] = {"memlock": -1, "stack": 64 << 20}
    return {"name": container.name, "services": {"jackstay": service}, "volumes": {"cache": {}}}


def literal(text: object) -> str:
    """Compose and Kubernetes both expand `$`, and both read `$$` as one."""
    return str(text).replace("$", "$$")
