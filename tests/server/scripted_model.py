"""For Triton: our model over a runtime that does what each prompt says."""

import asyncio

from jackstay.core.runtime import Update
from jackstay.errors import ServerError
from jackstay.server.model import TritonPythonModel
from tests.server.scripted import NEVER, ScriptedRuntime, spell


class ObedientRuntime(ScriptedRuntime):
    def __init__(self, deployment, tokenizer):
        super().__init__(tokenizer, pause_s=0.02)
        self.tombstone = deployment.checkpoint_dir / "dead"
        self.enough = deployment.checkpoint_dir / "enough"

    def generate(self, job):
        is_drip = spell(self.tokenizer, job.prompt) == "drip"
        return self.drip() if is_drip else super().generate(job)

    async def drip(self):
        """Sevens until the test has had enough, and then a full stop."""
        self.num_running += 1
        try:
            while not self.enough.exists():
                yield Update(self.tokenizer.encode_continuation("7"))
                await asyncio.sleep(self.pause_s)
            yield Update(self.tokenizer.encode_continuation("."), "stop")
        finally:
            self.num_running -= 1

    def check_health(self):
        if self.tombstone.exists():
            raise ServerError("The engine is gone.")

    def choose_script(self, job):
        order, _, rest = spell(self.tokenizer, job.prompt).partition(" ")
        match order:
            case "say":
                return rest
            case "raise":
                return KeyError(rest)
            case "panic":
                return {"base": BaseException, "cancel": asyncio.CancelledError}[rest]()
            case "partition":
                return job.cache.partition.hex()
            case "wait":
                return NEVER
        return "#1"  # What the launcher's first request needs.


class ScriptedModel(TritonPythonModel):
    load_runtime = ObedientRuntime
