"""For Triton: our model over a runtime that does what each prompt says."""

from jackstay.errors import ServerError
from jackstay.server.model import TritonPythonModel
from tests.server.scripted import NEVER, ScriptedRuntime, spell


class ObedientRuntime(ScriptedRuntime):
    def __init__(self, deployment, tokenizer):
        super().__init__(tokenizer, pause_s=0.02)
        self.tombstone = deployment.checkpoint_dir / "dead"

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
            case "wait":
                return NEVER
        return "#1"  # What the launcher's first request needs.


class ScriptedModel(TritonPythonModel):
    load_runtime = ObedientRuntime
