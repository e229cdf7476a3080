"""The Kubernetes objects of one served model."""

from jackstay.config import DEFAULT_BATCH_SIZE
from jackstay.export.container import Container
from jackstay.export.pods import (
    START_TIMEOUT_S,
    Manifest,
    labels,
    leader_pod,
    port_name,
    server_pod,
    worker_pod,
)


def make_manifests(container: Container) -> list[Manifest]:
    spans_nodes = container.export.num_nodes > 1
    workload = _leader_worker_set(container) if spans_nodes else _deployment(container)
    return [_cache(container), workload, _service(container), _autoscaler(container, workload)]


def _cache(container: Container) -> Manifest:
    export = container.export
    is_shared = export.max_replicas * export.num_nodes > 1
    spec: Manifest = {
        "accessModes": ["ReadWriteMany" if is_shared else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{export.cache_gib}Gi"}},
    }
    if export.storage_class:
        spec["storageClassName"] = export.storage_class
    return _object("v1", "PersistentVolumeClaim", container.name, spec)


def _deployment(container: Container) -> Manifest:
    spec = {
        "selector": {"matchLabels": labels(container)},
        "progressDeadlineSeconds": START_TIMEOUT_S,
        # A second pod could not mount a ReadWriteOnce volume on another node.
        "strategy": {"type": "RollingUpdate" if container.export.max_replicas > 1 else "Recreate"},
        "template": server_pod(container),
    }
    return _object("apps/v1", "Deployment", container.name, spec)


def _leader_worker_set(container: Container) -> Manifest:
    # Its controller makes a headless Service of the same name.
    group = f"{container.name}-nodes"
    template = {
        "size": container.export.num_nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": leader_pod(container, group),
        "workerTemplate": worker_pod(container),
    }
    spec = {"leaderWorkerTemplate": template}
    return _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", group, spec)


def _service(container: Container) -> Manifest:
    ports = [
        {"name": port_name(field), "port": port, "targetPort": port_name(field)}
        for field, port in container.server.ports.items()
    ]
    return _object("v1", "Service", container.name, {"selector": labels(container), "ports": ports})


def _autoscaler(container: Container, workload: Manifest) -> Manifest:
    export = container.export
    batch_size = container.settings.max_batch_size or DEFAULT_BATCH_SIZE
    depth = export.target_queue_depth or max(1, batch_size // 2)
    metric = {
        "metric": {"name": "jackstay_queue_depth"},
        "target": {"type": "AverageValue", "averageValue": str(depth)},
    }
    spec = {
        "scaleTargetRef": {
            "apiVersion": workload["apiVersion"],
            "kind": workload["kind"],
            "name": workload["metadata"]["name"],
        },
        "minReplicas": export.min_replicas,
        "maxReplicas": export.max_replicas,
        "metrics": [{"type": "Pods", "pods": metric}],
    }
    return _object("autoscaling/v2", "HorizontalPodAutoscaler", container.name, spec)


def _object(api_version: str, kind: str, name: str, spec: Manifest) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
