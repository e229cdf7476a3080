import asyncio

import pytest

from jackstay.client.transports import Endpoint, RemoteTransport
from jackstay.types import Output
from jackstay.verify.checks import CHECKS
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
def test_every_backend_conforms(launch, name, door):
    server = launch(name)
    url = getattr(server, door)
    done = run_jackstay("verify", "--url", url, "--metrics-url", server.metrics_url)
    assert done.returncode == 0, done.stdout + done.stderr
    num_skipped = 0 if server.backend == "cpu" else 1  # Lark needs llguidance.
    assert done.stdout.count(" pass ") == len(CHECKS) - num_skipped
    assert not server.standins or server.standins.events("batch_failure") == []


class GuidesOff(RemoteTransport):
    """Like TensorRT-LLM without a guided decoding backend: it answers, whatever it is asked."""

    async def _exchange(self, request):
        yield [Output(" a dragon", finish_reason="stop", num_output_tokens=2)]

    async def is_ready(self):
        return True

    async def aclose(self):
        pass


def test_a_server_that_ignores_its_requests_fails_every_check():
    results = asyncio.run(run_suite(GuidesOff(Endpoint.resolve(None, "", None))))
    assert [result.status for result in results] == ["FAIL"] * len(CHECKS)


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
