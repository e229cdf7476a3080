"""The model that Triton's Python backend loads as `tensorrt_llm_bls`."""

from pathlib import Path

import triton_python_backend_utils as pb_utils

from jackstay.errors import ServerError
from jackstay.repository.settings import Deployment
from jackstay.runtimes import load_runtime
from jackstay.server.call import Call
from jackstay.server.dispatcher import Dispatcher
from jackstay.server.metrics import Publisher
from jackstay.server.service import Service
from jackstay.tokenizer import Tokenizer


class TritonPythonModel:
    load_runtime = staticmethod(load_runtime)
    """A subclass may serve a runtime of its own."""

    def initialize(self, args: dict[str, str]) -> None:
        deployment = Deployment.read(Path(args["model_repository"]).parent)
        tokenizer = Tokenizer(deployment.checkpoint_dir, deployment.trust_remote_code)
        # On a worker rank this call blocks until the server ends, so nothing starts before it.
        self._runtime = self.load_runtime(deployment, tokenizer)
        service = Service(tokenizer, self._runtime, deployment.limits)
        self._dispatcher = Dispatcher(service, Publisher(pb_utils, deployment.model))

    def execute(self, requests: list["pb_utils.InferenceRequest"]) -> None:
        self._dispatcher.submit([Call(request) for request in requests])

    def is_ready(self) -> bool:
        """Newer Tritons ask this for their readiness endpoints; 2.51 does not."""
        try:
            self._runtime.check_health()
        except ServerError:
            return False
        return True

    def finalize(self) -> None:
        self._dispatcher.close()
        del self._dispatcher
