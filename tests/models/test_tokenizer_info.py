import json

import pytest

from jackstay.backends.trtllm.tokenizer_info import FILE_NAME, build_tokenizer_info
from jackstay.errors import SetupError
from jackstay.models.sources import fetch_checkpoint
from jackstay.models.tokenizer import Tokenizer
from tests.models.conftest import edit_json, run_script


def info_of(model):
    return json.loads(build_tokenizer_info(fetch_checkpoint(model)).read_text())


@pytest.mark.parametrize("name", ["llama", "qwen"])
def test_xgrammar_reads_every_token_as_the_server_does(request, name):
    """The file is read here as TensorRT-LLM reads it."""
    import xgrammar

    model = request.getfixturevalue(name)
    info, tokenizer = info_of(model), Tokenizer(model)
    metadata = xgrammar.TokenizerInfo._detect_metadata_from_hf(info["tokenizer_str"])
    read = xgrammar.TokenizerInfo(
        info["encoded_vocab"],
        vocab_size=tokenizer.num_logits,
        stop_token_ids=info["stop_token_ids"],
        **metadata,
    )
    for id_, spelling in enumerate(read.decoded_vocab):
        if id_ not in tokenizer.special_token_ids.values():
            # The Python binding of xgrammar 0.1 cuts a token at a NUL.
            assert spelling in (
                tokenizer.token_bytes[id_],
                tokenizer.token_bytes[id_].rstrip(b"\0"),
            )
    assert set(read.stop_token_ids) == set(tokenizer.end_token_ids)
    assert set(range(len(info["encoded_vocab"]), tokenizer.num_logits)) <= {*read.special_token_ids}


def test_gaps_and_added_tokens_keep_their_ids(qwen):
    spec = json.loads((qwen / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    spec["model"]["vocab"] |= {"far": 450, "beyond": 600}
    (qwen / "tokenizer.json").write_text(json.dumps(spec))
    vocab = info_of(qwen)["encoded_vocab"]
    assert len(vocab) == 512  # the logits
    assert vocab[449:452] == ["", "far", ""]
    assert all(vocab[token["id"]] == token["content"] for token in spec["added_tokens"])


def test_a_tokenizer_that_guides_would_misread_is_refused(llama):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    edit_json(llama / "tokenizer.json", decoder=metaspace)
    with pytest.raises(SetupError, match="byte for byte"):
        info_of(llama)


def test_a_model_without_an_end_token_is_refused(llama):
    edit_json(llama / "tokenizer_config.json", eos_token=None)
    for name in ("config.json", "generation_config.json"):
        edit_json(llama / name, eos_token_id=None)
    with pytest.raises(SetupError, match="no end token"):
        info_of(llama)


def test_a_models_code_does_not_run_unasked(llama, tmp_path):
    (llama / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(llama / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(llama / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert info_of(llama)["stop_token_ids"] == [2]
    assert not (tmp_path / "ran").exists()


def test_the_script_names_only_the_token_at_which_nvidias_ensemble_ends(qwen, tmp_path):
    ours = info_of(qwen)
    (qwen / "config.json").unlink()
    script = "build_engine/generate_xgrammar_tokenizer_info.py"
    result = run_script(script, "--model_dir", qwen, "--output_dir", tmp_path / "a" / "b")
    assert result.returncode == 0, result.stderr
    theirs = json.loads((tmp_path / "a" / "b" / FILE_NAME).read_text())
    assert set(theirs) == {"encoded_vocab", "tokenizer_str", "stop_token_ids"}
    vocab = theirs["encoded_vocab"]
    assert vocab == ours["encoded_vocab"]
    assert [vocab[id_] for id_ in theirs["stop_token_ids"]] == ["<|im_end|>"]
    assert [vocab[id_] for id_ in ours["stop_token_ids"]] == ["<|im_end|>", "<|endoftext|>"]
