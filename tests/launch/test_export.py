"""`jackstay export`."""

import json
import os
import re
import subprocess
import zipfile

import kubernetes_validate
import pytest
import yaml

from jackstay.cli import app
from jackstay.client import Client
from jackstay.errors import AuthenticationError
from jackstay.guides import Guide
from tests.launch.traces import eventually, status_of
from tests.models.conftest import cache, edit_json
from tests.servers import JACKSTAY, SMALL_CPU, Server, free_ports, port_flags

__all__ = ["cache"]

SPANNING = ["llama-3.1-8b", "--tensor-parallel=32", "--num-nodes=4"]


class Exported:
    def __init__(self, folder):
        self.folder = folder
        self.dockerfile = (folder / "Dockerfile").read_text()
        self.command = json.loads(self.dockerfile.rpartition("\nCMD ")[2])
        manifests = yaml.safe_load_all((folder / "kubernetes.yaml").read_text())
        self.objects = {manifest["kind"]: manifest for manifest in manifests}

    @property
    def service(self):
        return yaml.safe_load((self.folder / "compose.yaml").read_text())["services"]["jackstay"]

    @property
    def pod(self):
        return self.objects["Deployment"]["spec"]["template"]

    @property
    def container(self):
        return self.pod["spec"]["containers"][0]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def export(jackstay, tmp_path):
    def run(*arguments):
        result = jackstay("export", *arguments, "--output", tmp_path / "deploy")
        assert not result.error
        return Exported(tmp_path / "deploy")

    return run


def read_settings(*arguments):
    return app.parse_args(["serve", *arguments])[1].arguments


@pytest.mark.parametrize(
    "arguments",
    [
        ["smollm2-135m"],
        [
            "Qwen/Qwen3-8B",
            "--backend=cpp",
            "--no-openai",
            "--max-replicas=1",
            "--storage-class=ssd",
        ],
        SPANNING,
    ],
)
def test_the_manifests_fit_kubernetes_schemas(export, arguments):
    objects = export(*arguments).objects
    if group := objects.pop("LeaderWorkerSet", None):
        templates = group["spec"]["leaderWorkerTemplate"]
        for role in ("leaderTemplate", "workerTemplate"):
            objects[role] = {"apiVersion": "v1", "kind": "Pod", **templates[role]}
    assert len(objects) >= 4
    for manifest in objects.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    manifest["spec"]["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_every_file_starts_the_server_with_the_same_settings(export):
    flags = ["--backend=pytorch", "--tensor-parallel=2", "--no-prefix-cache", "--http-port=8100"]
    flags += ["--max-queue-size=7", "--kv-cache-fraction=0.5", "--drain-timeout-s=100"]
    exported = export("tinyllama", *flags)
    assert exported.command == exported.service["command"] == exported.container["args"]
    assert read_settings(*exported.command[2:]) == read_settings(
        "tinyllama", *flags, "--host=0.0.0.0"
    )
    assert "FROM nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3" in exported.dockerfile
    assert exported.container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert exported.service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 2
    assert exported.pod["spec"]["terminationGracePeriodSeconds"] > 100
    assert {"host_ip": "127.0.0.1", "published": "8100", "target": 8100} in exported.service[
        "ports"
    ]


def test_the_objects_refer_to_each_other(export):
    exported = export("smollm2-135m", "--max-batch-size=16")
    objects, container = exported.objects, exported.container
    ports = {port["name"] for port in container["ports"]}
    assert {port["targetPort"] for port in objects["Service"]["spec"]["ports"]} == ports
    assert objects["Service"]["spec"]["selector"] == exported.pod["metadata"]["labels"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["port"] in ports
    volumes = {volume["name"]: volume for volume in exported.pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    claim = mounted["/cache"]["persistentVolumeClaim"]["claimName"]
    assert claim == objects["PersistentVolumeClaim"]["metadata"]["name"]
    scaler = objects["HorizontalPodAutoscaler"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    assert scaler["metrics"][0]["pods"] == {
        "metric": {"name": "jackstay_queue_depth"},
        "target": {"type": "AverageValue", "averageValue": "8"},
    }


def test_a_model_that_spans_nodes(export):
    exported = export(*SPANNING)
    group = exported.objects["LeaderWorkerSet"]
    name, templates = group["metadata"]["name"], group["spec"]["leaderWorkerTemplate"]
    leader, worker = templates["leaderTemplate"], templates["workerTemplate"]
    assert templates["size"] == 4
    for pod in (leader, worker):
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 8}
    arguments = [
        word.replace("$(POD_NAME)", "p") for word in leader["spec"]["containers"][0]["args"]
    ]
    settings = read_settings(*arguments[2:])
    assert settings["options"].node_names == ["p", f"p-1.{name}", f"p-2.{name}", f"p-3.{name}"]
    assert settings["settings"].backend == "pytorch"
    service = exported.objects["Service"]
    assert service["metadata"]["name"] != name
    assert (
        leader["metadata"]["labels"] == service["spec"]["selector"] != worker["metadata"]["labels"]
    )
    assert exported.objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == name


def test_secrets_are_referred_to_and_never_written(export, monkeypatch):
    monkeypatch.setenv("JACKSTAY_API_KEY", "very-secret")
    monkeypatch.setenv("HF_TOKEN", "very-secret")
    exported = export("smollm2-135m")
    assert not any(b"very-secret" in path.read_bytes() for path in exported.folder.iterdir())
    key = exported.container["env"][0]
    assert key["name"] == "JACKSTAY_API_KEY"
    assert key["valueFrom"]["secretKeyRef"]["optional"] is False


def test_a_folders_name_stays_text(export, llama):
    model = llama.rename(llama.with_name('My "model": $(HOME) ${X}\nRUN true'))
    exported = export(model)
    inside = f"/cache/models/{model.name}"
    assert exported.command[2] == inside
    assert (
        exported.container["args"][2] == exported.service["command"][2] == inside.replace("$", "$$")
    )
    assert exported.service["volumes"][1]["source"] == str(model).replace("$", "$$")
    assert "\nRUN true" not in exported.dockerfile
    assert re.fullmatch("[a-z0-9-]+", exported.objects["Service"]["metadata"]["name"])


def test_an_engine_gives_the_number_of_gpus(export, llama, make_engine):
    exported = export(llama, "--engine-dir", make_engine(tp_size=4))
    assert exported.container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert "--engine-dir=/cache/engines/engine" in exported.command


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-nodes=2", "cannot be split over 2 nodes"),
        ("--num-nodes=2 --tensor-parallel=2 --backend=cpp", "needs --backend pytorch"),
        ("--backend=cpu --tensor-parallel=2", "need a GPU backend"),
        ("--backend=cpp --threads=2", "--threads cannot be used: it is not for the cpp backend"),
        ("--backend=transformers --device=cuda", "torch for CPUs only"),
        ("--http-port=0", "--http-port needs a fixed port"),
        ("--min-replicas=5", "above --max-replicas"),
        ("--nodes=a,b", "--num-nodes"),
    ],
)
def test_settings_that_cannot_work_are_refused(jackstay, tmp_path, flags, message):
    result = jackstay("export", "tinyllama", *flags.split(), "-o", tmp_path / "deploy")
    assert message in result.error
    assert not (tmp_path / "deploy").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--backend=cpp --tensor-parallel=3",
        "--backend=pytorch --quantization=int4",
        "--backend=cpu --dtype=bfloat16",
        "--max-seq-len=100000",
    ],
)
def test_what_a_dry_run_refuses_is_refused_in_the_same_words(jackstay, llama, tmp_path, flags):
    error = jackstay("export", llama, *flags.split(), "-o", tmp_path / "deploy").error
    assert error
    assert error == jackstay("build", llama, *flags.split(), "--dry-run").error
    assert not (tmp_path / "deploy").exists()


def test_a_family_that_cpu_lacks_gets_transformers_in_the_cpu_image(export, llama):
    edit_json(llama / "config.json", model_type="granite")
    exported = export(llama)
    assert "--backend=transformers" in exported.command
    assert "FROM python" in exported.dockerfile


def test_an_adapter_whose_base_is_another_folder_is_refused(jackstay, llama, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(llama)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert "would not have" in jackstay("export", tmp_path, "-o", tmp_path / "deploy").error


def test_a_model_that_only_the_container_can_reach_is_exported_with_a_warning(jackstay, tmp_path):
    result = jackstay("export", "acme/private", "-o", tmp_path / "deploy")
    assert not result.error
    assert "not checked against the model" in result.err


def test_an_edited_file_is_kept(export, jackstay):
    export("tinyllama")
    dockerfile = export("tinyllama").folder / "Dockerfile"
    dockerfile.write_text("mine")
    assert "--overwrite" in jackstay("export", "tinyllama", "-o", dockerfile.parent).error
    assert dockerfile.read_text() == "mine"
    assert export("tinyllama", "--overwrite").command[:2] == ["jackstay", "serve"]


def test_the_containers_start_command_serves_from_the_exported_wheel(export, tiny_model, tmp_path):
    server = Server(None, free_ports(4), None)
    exported = export(tiny_model, *SMALL_CPU, *port_flags(server.ports))
    wheel = re.search(r"^COPY (\S+)", exported.dockerfile, re.MULTILINE)[1]
    zipfile.ZipFile(exported.folder / wheel).extractall(tmp_path / "site")
    mount = exported.service["volumes"][1]
    # A test must not listen beyond loopback.
    here = {mount["target"]: mount["source"], "--host=0.0.0.0": "--host=127.0.0.1"}
    command = [*JACKSTAY, *(here.get(word, word) for word in exported.command[1:])]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "JACKSTAY_API_KEY": "key"}

    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"Ready")
            ports = {port["name"]: port["containerPort"] for port in exported.container["ports"]}
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                get = exported.container[probe]["httpGet"]
                assert status_of(f"http://127.0.0.1:{ports[get['port']]}{get['path']}") == 200
            subprocess.check_call(exported.service["healthcheck"]["test"][1:])
            with Client(server.openai_url, api_key="key") as client:
                assert client.generate("Pick", Guide.regex("[0-9]")).isdigit()
            with Client(server.http_url) as client, pytest.raises(AuthenticationError):
                client.generate("Pick")
        finally:
            process.kill()
    eventually(lambda: subprocess.call(exported.service["healthcheck"]["test"][1:]))
