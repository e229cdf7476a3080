import json
import shutil
from itertools import count

import pytest

from jackstay.models.tokenizer import Tokenizer
from tests.server.scripted import Scripted
from tests.tiny_models import make_tiny_llama, make_tiny_qwen


@pytest.fixture(scope="session")
def llama_tokenizer(tmp_path_factory):
    return Tokenizer(make_tiny_llama(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def qwen_tokenizer(tmp_path_factory):
    return Tokenizer(make_tiny_qwen(tmp_path_factory.mktemp("qwen")))


@pytest.fixture(params=["llama_tokenizer", "qwen_tokenizer"])
def any_tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def with_template(qwen_tokenizer, tmp_path):
    """The tiny Qwen tokenizer with another chat template, and with tokens added."""

    names = map(str, count())

    def load(template, *added_tokens, special=()):
        folder = shutil.copytree(qwen_tokenizer.checkpoint_dir, tmp_path / next(names))
        backend = qwen_tokenizer.hf.backend_tokenizer
        backend = backend.from_str(backend.to_str())
        backend.add_tokens(list(added_tokens))
        backend.add_special_tokens(list(special))
        backend.save(str(folder / "tokenizer.json"))
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
        return Tokenizer(folder)

    return load


@pytest.fixture
def scripted(qwen_tokenizer):
    """Makes a `Scripted`, and closes it after the test."""
    made = []

    def make(*scripts, tokenizer=qwen_tokenizer, **options):
        made.append(Scripted(tokenizer, *scripts, **options))
        return made[-1]

    yield make
    for one in made:
        one.pipeline.close()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
