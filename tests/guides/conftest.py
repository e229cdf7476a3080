import pytest

from jackstay.guides import Compiler
from jackstay.models.tokenizer import Tokenizer
from tests.tiny_models import make_tiny_llama, make_tiny_qwen


@pytest.fixture(scope="package")
def padded_tokenizer(tmp_path_factory):
    """Byte-level, with more logits than tokens and several end tokens."""
    make_tiny_qwen(folder := tmp_path_factory.mktemp("qwen"))
    return Tokenizer(folder)


@pytest.fixture(scope="package")
def sentencepiece_tokenizer(tmp_path_factory):
    make_tiny_llama(folder := tmp_path_factory.mktemp("llama"))
    return Tokenizer(folder)


@pytest.fixture(scope="package")
def compiler(padded_tokenizer):
    with Compiler(padded_tokenizer) as compiler:
        yield compiler


@pytest.fixture(params=["llguidance", "xgrammar"])
def engine(request):
    return request.param
