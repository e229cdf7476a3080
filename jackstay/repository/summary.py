"""What `jackstay repo` says of a repository: what it refers to, its limits, how to launch it."""

import shlex
import sys
from pathlib import Path

from jackstay.backends import get_backend
from jackstay.config import TOKENIZER_INFO_FILE, Deployment

# A wheel does not include the launcher.
_LAUNCHER = Path(__file__).parents[2] / "scripts" / "launch_triton_server.py"


def summarize(deployment: Deployment, repository: Path, serve_arguments: list[str]) -> str:
    repository = repository.absolute()
    limits = f"{deployment.max_batch_size} sequences at once, {deployment.max_seq_len} tokens each"
    if max_prompt_len := get_backend(deployment.backend).find_prompt_limit(deployment):
        limits += f", prompts of up to {max_prompt_len}"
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
