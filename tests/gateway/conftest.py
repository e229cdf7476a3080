"""Real Triton behind the gateway, with a scripted runtime and a model that a user has added."""

from contextlib import ExitStack

import pytest

from benchmarks.server_load import serve_repository, write_with_model
from jackstay.config import Deployment
from tests.server.conftest import qwen_tokenizer

__all__ = ["qwen_tokenizer"]

KEYS = ("first-key", "second-key")
PROXY_NAME = "llm.example.com"
LISTED_ORIGIN = "https://app.example.com"

USERS_CONFIG = """
backend: "python"
model_transaction_policy { decoupled: true }
input { name: "word" data_type: TYPE_STRING dims: 1 }
output { name: "word" data_type: TYPE_STRING dims: 1 }
instance_group { kind: KIND_CPU }
"""
USERS_MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(pb_utils.InferenceResponse(request.inputs()), final)
"""


def write_scripted(tokenizer, folder):
    deployment = Deployment(
        model="scripted", backend="cpu", checkpoint_dir=tokenizer.checkpoint_dir, max_seq_len=512
    )
    write_with_model(deployment, folder, "tests.server.scripted_model:ScriptedModel")
    return folder


def serve_with_keys(stack, repository, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JACKSTAY_API_KEY", "\n".join(KEYS))
        return stack.enter_context(serve_repository(repository, **options))


@pytest.fixture(scope="package")
def repository(qwen_tokenizer, tmp_path_factory):
    folder = write_scripted(qwen_tokenizer, tmp_path_factory.mktemp("repository"))
    (folder / "echo/1").mkdir(parents=True)
    (folder / "echo/config.pbtxt").write_text(USERS_CONFIG)
    (folder / "echo/1/model.py").write_text(USERS_MODEL)
    return folder


@pytest.fixture(scope="package")
def keyed(repository):
    with ExitStack() as stack:
        yield serve_with_keys(stack, repository, allow_admin=True, max_body_mib=1)


@pytest.fixture(scope="package")
def keyless(repository):
    with serve_repository(
        repository, allowed_hosts=PROXY_NAME, allowed_origins=LISTED_ORIGIN
    ) as server:
        yield server
