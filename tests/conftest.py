import os
import signal

import pytest

from tests import servers
from tests.collection import pytest_collection_modifyitems  # noqa: F401  A hook.

MODEL = "smollm2-135m"

# A developer's own settings must not reach the servers and clients under test.
for name in ("JACKSTAY_API_KEY", "JACKSTAY_API_KEY_FILE", "JACKSTAY_URL"):
    os.environ.pop(name, None)

# A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def checkpoint_dir():
    from jackstay.models.sources import fetch_checkpoint

    return fetch_checkpoint(MODEL).folder


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """`with start_server(MODEL, *flags, env={...}) as server:` for a server of your own."""
    return lambda *args, **options: servers.serve(
        tmp_path_factory.mktemp("server"), *args, **options
    )


@pytest.fixture(scope="session")
def server(start_server):
    with start_server(MODEL, "--backend=cpu") as running:
        yield running
