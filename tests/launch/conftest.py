import shutil

import pytest

from tests.models.conftest import gpu_machine, jackstay
from tests.repository.conftest import make_engine
from tests.servers import SMALL_CPU
from tests.tiny_models import make_tiny_llama

__all__ = ["gpu_machine", "jackstay", "make_engine"]


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    """With a long context, so that a request can stay in flight."""
    return make_tiny_llama(
        tmp_path_factory.mktemp("launch") / "tiny", max_position_embeddings=65536
    )


@pytest.fixture(scope="package")
def tiny_env(tmp_path_factory):
    return {"JACKSTAY_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="package")
def start_tiny(start_server, tiny_model, tiny_env):
    def start(*flags, env=None, **options):
        return start_server(tiny_model, *SMALL_CPU, *flags, env=tiny_env | (env or {}), **options)

    return start


@pytest.fixture
def own_tmpdir(tmp_path_factory):
    """An environment in which `jackstay stop` sees only the servers that share it."""
    folder = tmp_path_factory.mktemp("run")
    return {"TMPDIR": str(folder), "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "llama")
