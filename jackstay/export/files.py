"""The exported folder."""

import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from jackstay.errors import SetupError
from jackstay.export.container import Container
from jackstay.export.docker import make_compose, render_dockerfile
from jackstay.export.kubernetes import make_manifests
from jackstay.export.wheel import pack_wheel

_HEADER = "# Written by `jackstay export`.\n"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML leaves "y" and "1e3" bare, which the Go parsers of Docker and Kubernetes read as no text.
_Dumper.add_implicit_resolver("!quoted", re.compile(r"[yYnN]$|\d[\w.]*$"), list("yYnN0123456789"))


def write_files(container: Container, output: Path, overwrite: bool = False) -> list[Path]:
    wheel_name, wheel = pack_wheel()
    texts = {
        "Dockerfile": render_dockerfile(container, wheel_name),
        "kubernetes.yaml": _dump(make_manifests(container)),
    }
    if container.export.num_nodes == 1:
        texts["compose.yaml"] = _dump([make_compose(container)])
    files = {output / name: (_HEADER + text).encode() for name, text in texts.items()}
    try:
        for path, content in files.items():
            if path.exists() and path.read_bytes() != content and not overwrite:
                raise SetupError(f"{path} exists and differs. Pass --overwrite to replace it.")
        files[output / wheel_name] = wheel
        output.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        raise SetupError(f"Cannot write to {output}: {error}") from error
    return list(files)


def describe_next_steps(container: Container, output: Path) -> str:
    secret = f'kubectl create secret generic {container.name} --from-literal=api-key="$KEY"'
    lines = []
    if container.export.num_nodes == 1:
        compose = shlex.quote(str(output / "compose.yaml"))
        lines += ["With Docker:", f'  JACKSTAY_API_KEY="$KEY" docker compose -f {compose} up']
        secrets = [secret]
    else:
        secrets = [
            "ssh-keygen -t ed25519 -N '' -f ssh-key",
            f"{secret} --from-file=ssh-key --from-file=ssh-key.pub",
        ]
    steps = [
        shlex.join(["docker", "build", "--tag", container.image, str(output)]),
        f"docker push {container.image}"
        if container.export.image
        else "Load the image into the cluster, or export with --image to push it to a registry.",
        *secrets,
        shlex.join(["kubectl", "apply", "-f", str(output / "kubernetes.yaml")]),
        *(
            f"Copy {source} to {target} on the volume {container.name}."
            for target, source in container.local_folders.items()
        ),
    ]
    return "\n".join([*lines, "On Kubernetes:", *(f"  {step}" for step in steps)])


def _dump(documents: list[dict[str, Any]]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=200)
