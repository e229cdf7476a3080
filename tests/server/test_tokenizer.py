import json
import random
import shutil

import pytest

from jackstay.models.tokenizer import Tokenizer
from tests.server.scripted import spell


@pytest.fixture(scope="module")
def real_tokenizer(checkpoint_dir):
    return Tokenizer(checkpoint_dir)


@pytest.fixture(params=["llama_tokenizer", "qwen_tokenizer", "real_tokenizer"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def test_tokens_spell_the_text_they_were_made_from(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(' \n\tab"{}<é天🙂', k=rng.randrange(12)))
        assert spell(tokenizer, tokenizer.encode_continuation(text)) == text


def test_special_tokens_and_padding_spell_nothing(qwen_tokenizer):
    table = qwen_tokenizer.token_bytes
    num_ordinary = len(qwen_tokenizer.hf) - 3
    assert len(table) == 512
    assert all(table[:num_ordinary])
    assert not any(table[num_ordinary:])


def test_end_tokens_come_from_all_configs(qwen_tokenizer):
    names = qwen_tokenizer.hf.convert_ids_to_tokens(list(qwen_tokenizer.end_token_ids))
    assert names == ["<|im_end|>", "<|endoftext|>"]


def test_a_prompt_has_one_start_token(llama_tokenizer):
    for ids in (
        llama_tokenizer.encode("Hello"),
        llama_tokenizer.encode("<s>Hello"),
    ):
        assert ids[0] == 1
        assert ids.count(1) == 1


def test_special_tokens_in_a_raw_prompt_are_tokens(tokenizer):
    assert tokenizer.hf.eos_token_id in tokenizer.encode("a" + tokenizer.hf.eos_token)


def test_truncation_that_a_checkpoint_saved_is_not_applied(qwen_tokenizer, tmp_path):
    folder = shutil.copytree(qwen_tokenizer.checkpoint_dir, tmp_path / "truncating")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert Tokenizer(folder).encode("one, two, three") == qwen_tokenizer.encode("one, two, three")
