import subprocess
import sys

from tests.servers import run_jackstay


def test_a_value_out_of_range_is_refused_by_its_flag():
    result = run_jackstay("build", "smollm2-135m", "--max-batch-size", "0")
    assert result.returncode != 0
    assert (
        result.stderr.strip()
        == "error: --max-batch-size: Input should be greater than or equal to 1"
    )


def test_a_missing_extra_is_named(checkpoint_dir):
    code = "import sys; sys.modules['transformers'] = None; from jackstay.cli import main; main()"
    command = [sys.executable, "-c", code, "guide", "check", checkpoint_dir, "--regex", "x"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: This needs transformers")
