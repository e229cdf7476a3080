"""`jackstay doctor`."""

import textwrap
from pathlib import Path

from jackstay.config import BackendName
from jackstay.errors import SetupError


def doctor(
    *,
    backend: BackendName | None = None,
    engine_dir: Path | None = None,
    model_repo: Path | None = None,
) -> None:
    """Check that this machine can serve, and name the fix for each fault.

    The same checks run before every launch.

    Example: `jackstay doctor --model-repo model_repository`

    Parameters
    ----------
    backend
        Default: the one that `jackstay serve` would choose here.
    engine_dir
        A TensorRT engine to compare with this machine.
    model_repo
        A model repository to check, with its engine. It decides the backend.
    """
    from jackstay.launch.checks import examine
    from jackstay.launch.needs import Needs
    from jackstay.launch.repository import Repository

    if not model_repo:
        needs = Needs.of_machine(backend, engine_dir)
    elif backend or engine_dir:
        raise SetupError("--model-repo decides the backend and the engine. Pass it alone.")
    else:
        needs = Needs.of(Repository.read(model_repo))
    print(f"Backend: {needs.backend.name if needs.backend else 'not one of jackstay'}")
    findings = list(examine(needs))
    for subject, text, is_fault in findings:
        detail = textwrap.indent(text, " " * 21).lstrip()
        print(f"{'FAIL' if is_fault else 'ok':<5} {subject:<14} {detail}")
    if num_faults := sum(finding.is_fault for finding in findings):
        raise SetupError(f"{num_faults} of {len(findings)} checks failed.")
