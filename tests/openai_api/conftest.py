import httpx
import openai
import pytest

from tests.openai_api.scripted import ScriptedModel, serve


@pytest.fixture(scope="package")
def scripted_api():
    model = ScriptedModel()
    with serve(model) as url:
        yield model, url


@pytest.fixture
def model(scripted_api):
    scripted_api[0].reset()
    return scripted_api[0]


@pytest.fixture(scope="package")
def http(scripted_api):
    with httpx.Client(base_url=scripted_api[1], timeout=60) as client:
        yield client


@pytest.fixture(scope="package")
def scripted_sdk(scripted_api):
    with openai.OpenAI(base_url=scripted_api[1], api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def sdk(server):
    """The official client, on real Triton with a real model."""
    with openai.OpenAI(base_url=server.openai_url, api_key="unused", max_retries=0) as client:
        yield client
