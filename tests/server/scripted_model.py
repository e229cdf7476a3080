"""For Triton: our model over a runtime that does what each prompt says."""

from jackstay.server.model import TritonPythonModel
from tests.server.scripted import NEVER, ScriptedRuntime, spell


class ObedientRuntime(ScriptedRuntime):
    def __init__(self, deployment, tokenizer):
        super().__init__(tokenizer, pause_s=0.02)

    def choose_script(self, job):
        order, _, rest = spell(self.tokenizer, job.prompt).partition(" ")
        match order:
            case "say":
                return rest
            case "raise":
                return KeyError(rest)
            case "die":
                self.failure = "The engine is gone."
                return NEVER
            case "wait":
                return NEVER
        return "#1"  # What the launcher's first request needs.


class ScriptedModel(TritonPythonModel):
    load_runtime = ObedientRuntime
