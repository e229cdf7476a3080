import asyncio
import json

import pytest

from jackstay.client.transports import Transport
from jackstay.types import Output
from jackstay.verify.checks import CHECKS
from jackstay.verify.report import make_report
from jackstay.verify.subject import PROMPT, Subject
from jackstay.verify.suite import run_suite
from tests.servers import free_ports, run_jackstay


@pytest.mark.parametrize(
    ("name", "door"),
    [
        ("cpp-1", "grpc_url"),
        ("python-2", "http_url"),
        ("pytorch-2", "openai_url"),
        ("cpu-1", "grpc_url"),
    ],
)
def test_every_backend_conforms(launch, name, door, tmp_path):
    server = launch(name)
    url = getattr(server, door)
    flags = ["--url", url, "--metrics-url", server.metrics_url]
    flags += ["--report", tmp_path / "report.json"] * (name == "cpp-1")
    done = run_jackstay("verify", *flags, env=server.standins and server.standins.env)
    assert done.returncode == 0, done.stdout + done.stderr
    num_skipped = 0 if server.backend == "cpu" else 1  # Lark needs llguidance.
    assert done.stdout.count(" pass ") == len(CHECKS) - num_skipped
    assert not server.standins or server.standins.events("batch_failure") == []
    if name == "cpp-1":
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["server"]["backend"] == "cpp"
        assert report["machine"]["packages"]["tensorrt_llm"] == "1.2.1"
        assert report["machine"]["gpus"][0]["name"] == "NVIDIA H100 80GB HBM3"
        assert len(report["checks"]) == len(CHECKS)
        assert all(row["tokens_per_s"] and not row["num_errors"] for row in report["benchmark"])


class GuidesOff(Transport):
    """Like TensorRT-LLM without a guided decoding backend: it answers, whatever it is asked."""

    name = "grpc://gpu-7.corp:8001"

    async def _exchange(self, request):
        yield [
            Output(f"{request.text_input} on gpu-7.corp", finish_reason="stop", num_output_tokens=2)
        ]

    async def is_ready(self):
        return True

    async def aclose(self):
        pass


def test_a_server_that_ignores_its_requests_fails_every_check():
    subject = Subject(GuidesOff(), None)
    results = asyncio.run(run_suite(subject))
    assert [result.status for result in results] == ["FAIL"] * len(CHECKS)
    report = json.dumps(asyncio.run(make_report(subject, results)))
    assert "[prompt] on [host]" in report
    assert PROMPT not in report
    assert "gpu-7" not in report


def test_a_failed_check_exits_non_zero_and_is_named(launch):
    server = launch("cpu-1")
    no_metrics = f"{server.http_url}/v2/health/live"
    done = run_jackstay("verify", "--url", server.grpc_url, "--metrics-url", no_metrics)
    assert done.returncode == 1
    assert f"1 of {len(CHECKS)} checks failed: cancellation" in done.stderr


def test_no_server_is_one_error_and_no_table():
    done = run_jackstay("verify", "--url", f"grpc://127.0.0.1:{free_ports(1)[0]}")
    assert (done.returncode, done.stdout) == (1, "")
    assert "is the server running?" in done.stderr
