"""The model that Triton loads as `tensorrt_llm_bls`. It owns the runtime."""

import gc
import sys
from pathlib import Path

import triton_python_backend_utils as pb_utils

from jackstay.backends import load_runtime
from jackstay.config import Deployment
from jackstay.core.pipeline import Pipeline
from jackstay.frontends.triton.dispatcher import Dispatcher
from jackstay.frontends.triton.loop import LoopThread
from jackstay.frontends.triton.model_config import add_missing_tensors
from jackstay.frontends.triton.publisher import Publisher
from jackstay.frontends.triton.shared_memory import make_shared_memory_private
from jackstay.frontends.triton.triton_call import TritonCall
from jackstay.models.tokenizer import Tokenizer

# A decode step releases the GIL dozens of times. While another thread compiles a guide, getting it
# back would each time take Python's default switch interval of 5 ms.
_GIL_SWITCH_INTERVAL_S = 0.0005


class TritonPythonModel:
    load_runtime = staticmethod(load_runtime)
    """A subclass may serve a runtime of its own."""

    auto_complete_config = staticmethod(add_missing_tensors)

    def initialize(self, args: dict[str, str]) -> None:
        make_shared_memory_private()
        deployment = Deployment.read(Path(args["model_repository"]).parent)
        tokenizer = Tokenizer(deployment.checkpoint_dir, deployment.trust_remote_code)
        # On a worker rank this call blocks until the server ends, so nothing starts before it.
        runtime = self.load_runtime(deployment, tokenizer)
        self._pipeline = Pipeline(tokenizer, runtime, deployment.limits)
        publisher = Publisher(pb_utils, deployment.model)
        publisher.describe(backend=deployment.backend, world_size=str(deployment.world_size))
        self._dispatcher = Dispatcher(self._pipeline, publisher)
        # Else each full garbage collection would pause all requests to walk the libraries' objects.
        gc.freeze()
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        self._thread = LoopThread()
        self._thread.run(self._dispatcher.open())

    def execute(self, requests: list["pb_utils.InferenceRequest"]) -> None:
        self._thread.hand_over(self._dispatcher.start_all, [TritonCall(r) for r in requests])

    def is_ready(self) -> bool:
        """Newer Tritons ask this for their readiness endpoints; 2.51 does not."""
        return not (self._dispatcher.is_draining or self._pipeline.find_failure())

    def finalize(self) -> None:
        self._thread.run(self._dispatcher.close())
        self._thread.close()
        self._pipeline.close()
