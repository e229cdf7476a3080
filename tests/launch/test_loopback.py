"""Once a model is downloaded, nothing but loopback is contacted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

SEALED = ["unshare", "--map-root-user", "--net"]


@pytest.mark.usefixtures("checkpoint_dir")
def test_building_and_serving_contact_only_loopback(tmp_path):
    if subprocess.run([*SEALED, "true"]).returncode:
        pytest.skip("this machine allows no network namespace")
    # Nothing is inherited, as CI=true or an opt-out in a real home would silence analytics.
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "HF_HUB_CACHE": HF_HUB_CACHE,
    }
    result = subprocess.run(
        [*SEALED, sys.executable, "-m", "tests.launch.sealed", tmp_path, "smollm2-135m"],
        env=env,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    outcome = json.loads(result.stdout)
    assert list((tmp_path / ".cache/jackstay/builds").iterdir())
    assert [reply.isdigit() for reply in outcome["replies"]] == [True] * 3
    assert outcome["status"] == 0
    assert outcome["attempts"] == 0
    assert outcome["attempts_with_control"] > 0
