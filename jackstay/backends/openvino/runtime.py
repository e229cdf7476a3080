"""The `cpu` backend's runtime: our engine around OpenVINO."""

from jackstay.backends.openvino.runner import OpenVinoRunner
from jackstay.config import Deployment
from jackstay.engine.runtime import EngineRuntime
from jackstay.errors import SetupError
from jackstay.models.tokenizer import Tokenizer


def load(deployment: Deployment, tokenizer: Tokenizer) -> EngineRuntime:
    if deployment.engine_dir is None:
        raise SetupError("The cpu backend needs an engine: run `jackstay build` first.")
    return EngineRuntime(OpenVinoRunner(deployment.engine_dir, deployment.cpu), deployment)
