import resource
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jinja2 import DictLoader

from jackstay import types
from jackstay.config import SETTINGS_FILE, Deployment, ModelSettings, to_flags
from jackstay.errors import SetupError
from jackstay.repository import templates
from jackstay.repository.templates import parse_config, render_template
from tests.models.conftest import edit_json, start_command

FLAGS = ["--backend=cpu", "--max-seq-len=100", "--no-prefix-cache", "--max-queue-size=5"]
FLAGS += ["--no-jump-forward"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def template(monkeypatch):
    def render(source, **values):
        loader = DictLoader({"config.pbtxt.jinja": source})
        monkeypatch.setattr(templates._ENVIRONMENT, "loader", loader)
        return parse_config(render_template("config.pbtxt", **values), "")

    return render


def test_flags_reach_the_stored_settings_and_the_configs_follow_the_wire(jackstay, llama, tmp_path):
    output = tmp_path / "new" / "repository"
    assert "Launch it with" in jackstay("repo", llama, "--output", output, *FLAGS).out
    stored = Deployment.read(output)
    assert (stored.model, stored.max_seq_len, stored.prefix_cache) == ("llama", 100, False)
    assert (stored.limits.max_queue_size, stored.cpu.jump_forward) == (5, False)
    for name in types.MODEL_NAMES:
        config = parse_config((output / name / "config.pbtxt").read_text(), name)
        assert [tensor.name for tensor in config.input] == list(types.INPUTS)
        assert [tensor.name for tensor in config.output] == list(types.OUTPUTS)
        assert any((output / name / "1").iterdir())


def test_settings_give_their_flags_back():
    asked = ModelSettings(
        backend="cpu",
        max_seq_len=100,
        prefix_cache=False,
        limits={"max_queue_size": 5},
        cpu={"jump_forward": False},
    )
    assert to_flags(asked) == FLAGS


@pytest.mark.parametrize("name", ["notes.txt", ".git/HEAD", "ensemble/config.pbtxt", ""])
def test_what_jackstay_did_not_make_is_left_alone(jackstay, llama, tmp_path, cache, name):
    theirs = tmp_path / "out" / name
    theirs.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text("mine")
    before = contents(tmp_path)
    assert "did not make it" in jackstay("repo", llama, "-o", tmp_path / "out").error
    assert contents(tmp_path) == before


def test_a_repository_is_renewed_and_keeps_the_users_files(jackstay, llama, tmp_path, monkeypatch):
    output = tmp_path / "out"
    output.mkdir()
    monkeypatch.chdir(output)
    assert jackstay("repo", llama, "-o", ".").error is None
    (output / "ensemble" / "notes.txt").write_text("mine")
    assert jackstay("repo", llama, "-o", ".", "--max-batch-size", 3).error is None
    assert "max_batch_size: 3\n" in (output / "ensemble" / "config.pbtxt").read_text()
    assert (output / "ensemble" / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in output.iterdir()) == sorted(types.MODEL_NAMES)


def test_a_full_disk_changes_nothing(jackstay, llama, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    output = tmp_path / "out"
    jackstay("repo", llama, "-o", output)
    before = contents(output)
    process = start_command("repo", llama, "-o", output, *FLAGS, preexec_fn=limit_files)
    assert "Cannot write the model repository" in process.communicate()[1]
    assert contents(output) == before


def test_a_cpu_engine_can_be_named(jackstay, llama, qwen, tmp_path):
    engine = jackstay("build", llama).out.strip()
    assert jackstay("repo", llama, "--engine-dir", engine, "-o", tmp_path / "out").error is None
    assert Deployment.read(tmp_path / "out").engine_dir == Path(engine)
    edit_json(qwen / "config.json", vocab_size=1000)
    error = jackstay("repo", qwen, "--engine-dir", engine, "-o", tmp_path / "out").error
    assert "model from which the engine was built" in error


@settings(derandomize=True, max_examples=50, suppress_health_check=list(HealthCheck), deadline=None)
@given(text=st.text() | st.text("\"'\\\n#{}$%7 é"))
def test_any_text_stays_text(template, text):
    config = template("name: {{ text }} backend: {{ text | string }}", text=text)
    assert config.name == config.backend == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("name: {{ absent }}", "lacks a value"),
        ("name: {{ absent | string }}", "lacks a value"),
        ("name: {{ none }}", "lacks a value"),
        ("name: {{ none | string }}", "lacks a value"),
        ("max_batch: {{ 1 }}", "no valid Triton model config"),
        ("max_batch_size: ${size}", "no valid Triton model config"),
    ],
)
def test_a_broken_template_is_an_error(template, source, message):
    with pytest.raises(SetupError, match=message):
        template(source)


def test_the_first_settings_format_opens_and_a_newer_one_is_named(tmp_path):
    stored = tmp_path / SETTINGS_FILE
    stored.parent.mkdir(parents=True)
    stored.write_bytes(Path(__file__).with_name("settings_format_1.json").read_bytes())
    deployment = Deployment.read(tmp_path)
    assert (deployment.backend, deployment.world_size, deployment.max_seq_len) == ("cpp", 2, 8192)
    assert deployment.normalizes_logprobs
    edit_json(stored, format_version=2)
    with pytest.raises(SetupError, match="newer jackstay"):
        Deployment.read(tmp_path)
