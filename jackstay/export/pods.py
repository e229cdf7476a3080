"""The pod templates: a server, and for a model that spans nodes its leader and workers."""

from typing import Any

from jackstay.export.container import CACHE_DIR, CPU_USER_ID, Container
from jackstay.export.docker import SSH_DIR, literal

Manifest = dict[str, Any]

START_TIMEOUT_S = 7200
"""For the first start, which downloads and builds the model."""

_PROBE_PERIOD_S = 5
_ENDPOINT_REMOVAL_S = 5
# A command that ssh starts would otherwise lack the image's PATH and library settings.
_SSHD = (
    "env > /root/.ssh/environment && exec /usr/sbin/sshd -D -e"
    f" -h {SSH_DIR}/ssh-key -o AuthorizedKeysFile={SSH_DIR}/ssh-key.pub -o StrictModes=no"
    " -o PasswordAuthentication=no -o PermitUserEnvironment=yes -o UsePAM=no"
)
_AWAIT_WORKERS = 'for node; do until ssh "$node" true; do sleep 2; done; done'


def labels(container: Container, component: str = "server") -> dict[str, str]:
    return {"app.kubernetes.io/name": container.name, "app.kubernetes.io/component": component}


def port_name(field: str) -> str:
    return field.removesuffix("_port")


def server_pod(container: Container) -> Manifest:
    server = container.server
    ready_port, ready_path = container.readiness
    pod = _pod(
        container,
        "server",
        args=list(map(literal, container.command)),
        env=[
            _secret(container, "JACKSTAY_API_KEY", "api-key", optional=server.allow_no_key),
            _secret(container, "HF_TOKEN", "hf-token", optional=True),
        ],
        ports=[{"name": port_name(name), "containerPort": n} for name, n in server.ports.items()],
        startupProbe=_probe(ready_port, ready_path, START_TIMEOUT_S // _PROBE_PERIOD_S),
        readinessProbe=_probe(ready_port, ready_path, 2),
        livenessProbe=_probe("http_port", "/v2/health/live", 6),
        # The Service must stop sending requests before the server stops taking them.
        lifecycle={"preStop": {"exec": {"command": ["sleep", str(_ENDPOINT_REMOVAL_S)]}}},
    )
    pod["metadata"]["annotations"] = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(server.metrics_port),
    }
    return pod


def leader_pod(container: Container, group: str) -> Manifest:
    """LeaderWorkerSet calls the workers of pod P "P-1", "P-2"..., in the subdomain `group`."""
    workers = [f"$(POD_NAME)-{index}.{group}" for index in range(1, container.export.num_nodes)]
    pod_name = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    pod = server_pod(container)
    (server,) = pod["spec"]["containers"]
    server["env"].append(pod_name)
    server["args"].append(f"--nodes={','.join(['$(POD_NAME)', *workers])}")
    pod["spec"]["initContainers"] = [
        {
            "name": "await-workers",
            "image": container.image,
            "command": ["sh", "-c", literal(_AWAIT_WORKERS), "sh", *workers],
            "env": [pod_name],
            "volumeMounts": server["volumeMounts"],
        }
    ]
    return pod


def worker_pod(container: Container) -> Manifest:
    # Its ranks must outlive the leader's draining.
    linger = ["sleep", str(container.stop_timeout_s)]
    return _pod(
        container,
        "worker",
        args=["sh", "-c", _SSHD],
        readinessProbe={"tcpSocket": {"port": 22}},
        lifecycle={"preStop": {"exec": {"command": linger}}},
    )


def _pod(container: Container, component: str, **fields: Any) -> Manifest:
    shared_memory = {"medium": "Memory", "sizeLimit": f"{container.shared_memory_mib}Mi"}
    volumes: list[Manifest] = [
        {"name": "cache", "persistentVolumeClaim": {"claimName": container.name}},
        {"name": "shared-memory", "emptyDir": shared_memory},
    ]
    mounts = {"cache": str(CACHE_DIR), "shared-memory": "/dev/shm"}
    if container.export.num_nodes > 1:
        keys = [{"key": key, "path": key} for key in ("ssh-key", "ssh-key.pub")]
        secret = {"secretName": container.name, "items": keys, "defaultMode": 0o400}
        volumes.append({"name": "ssh", "secret": secret})
        mounts["ssh"] = SSH_DIR
    process = {
        "name": component,
        "image": container.image,
        **fields,
        "resources": _resources(container),
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    spec = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": container.stop_timeout_s + _ENDPOINT_REMOVAL_S,
        "containers": [process],
        "volumes": volumes,
    }
    if not container.num_gpus:
        spec["securityContext"] = {
            "runAsNonRoot": True,
            "fsGroup": CPU_USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        process["securityContext"] = {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
    return {"metadata": {"labels": labels(container, component)}, "spec": spec}


def _resources(container: Container) -> Manifest:
    if container.num_gpus:
        return {"limits": {"nvidia.com/gpu": container.num_gpus}}
    cpu = container.settings.cpu
    return {"requests": {"cpu": cpu.threads or 2, "memory": f"{cpu.kv_cache_mib + 2048}Mi"}}


def _secret(container: Container, variable: str, key: str, optional: bool) -> Manifest:
    reference = {"name": container.name, "key": key, "optional": optional}
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}


def _probe(port_field: str, path: str, num_failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": port_name(port_field)},
        "periodSeconds": _PROBE_PERIOD_S,
        "timeoutSeconds": _PROBE_PERIOD_S,
        "failureThreshold": num_failures,
    }
