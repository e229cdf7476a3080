"""What jackstay 0.1.0 stored still opens.

release_0_1_0/ holds what that release wrote for a tiny random model, byte for byte:
`jackstay repo tiny --backend=cpu --kv-cache-mib=1 --threads=1 -o repository`.
"""

import shutil
from pathlib import Path

import httpx
import pytest

from jackstay import Client, Guide
from jackstay.config import SETTINGS_FILE
from jackstay.launch.options import ServerOptions
from jackstay.launch.serve import plan_launch
from jackstay.launch.supervisor import running
from jackstay.launch.workspace import open_workspace
from jackstay.types import MODEL_NAMES


@pytest.fixture
def stored(tmp_path):
    """Its cache lands where the `cache` fixture points."""
    shutil.copytree(Path(__file__).with_name("release_0_1_0"), tmp_path, dirs_exist_ok=True)
    settings = tmp_path / "repository" / SETTINGS_FILE
    settings.write_text(settings.read_text().replace("/tmp/release-0.1.0", str(tmp_path)))
    return tmp_path


def test_its_build_is_found_and_not_made_again(jackstay, stored):
    (engine,) = stored.glob("cache/builds/*")
    result = jackstay("build", stored / "tiny", "--backend", "cpu")
    assert result.out.strip() == str(engine)
    assert "Building" not in result.err


def test_its_repository_serves_the_same_reply_from_its_engine(stored):
    ports = {f"{name}_port": 0 for name in ("http", "grpc", "metrics", "openai")}
    plan = plan_launch(stored / "repository", ServerOptions(**ports, hang_timeout_s=120))
    request = {"text_input": "The quick brown fox", "max_tokens": 3, "temperature": 0}
    with open_workspace() as workspace, running(plan, workspace):
        for name in MODEL_NAMES:
            url = f"http://127.0.0.1:{plan.options.http_port}/v2/models/{name}/generate"
            assert httpx.post(url, json=request, timeout=60).json()["text_output"] == " alazlaz"
        with Client(f"grpc://127.0.0.1:{plan.options.grpc_port}") as client:
            reply = client.reply("Hot?", Guide.choice(["yes", "no"]), logprobs=True)
        assert reply.text in ("yes", "no")
        assert 0 < reply.confidence <= 1
