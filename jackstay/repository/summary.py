"""What `jackstay repo` says of a repository: what it refers to, its limits, how to launch it."""

import shlex
import sys
from pathlib import Path

from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.config import TOKENIZER_INFO_FILE, Deployment

# Only a checkout has it.
_LAUNCHER = Path(__file__).parents[2] / "scripts" / "launch_triton_server.py"


def summarize(deployment: Deployment, repository: Path, serve_arguments: list[str]) -> str:
    repository = repository.absolute()
    limits = f"{deployment.max_batch_size} sequences at once, {deployment.max_seq_len} tokens each"
    if deployment.engine_dir and deployment.backend != "cpu":
        engine = EngineConfig.read(deployment.engine_dir)
        limits += f", prompts of up to {min(engine.max_prompt_len, deployment.max_seq_len - 1)}"
    facts = {
        "Model repository:": repository,
        "Checkpoint:": deployment.checkpoint_dir,
        "Engine:": deployment.engine_dir,
        "Tokenizer info:": deployment.tokenizer_info and repository / TOKENIZER_INFO_FILE,
        "Limits:": limits,
    }
    if _LAUNCHER.exists():
        launch = [sys.executable, str(_LAUNCHER), "--world_size", str(deployment.world_size)]
        launch += ["--model_repo", str(repository)]
    else:
        launch = ["jackstay", "serve", *serve_arguments]
    lines = [f"{label:<18}{value}" for label, value in facts.items() if value]
    return "\n".join([*lines, "Launch it with:", f"  {shlex.join(launch)}"])
