import json

import pytest

from jackstay.cli import app
from jackstay.errors import RequestError

SCHEMA = {
    "type": "object",
    "properties": {
        "age": {"type": "integer", "maximum": 120, "format": "int32"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    },
    "$defs": {"unused": {"minLength": 1}},
}


@pytest.fixture
def check(padded_tokenizer, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            app(["guide", "check", str(padded_tokenizer.checkpoint_dir), *map(str, arguments)])
        return exited.value.code, capsys.readouterr().out.splitlines()

    return run


@pytest.fixture
def schema_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, indent=2), encoding="utf-8-sig", newline="\r\n")
    return path


def test_it_says_what_enforces_each_keyword(check, schema_file):
    status, lines = check("--schema", schema_file)
    assert status == 0
    assert lines[0].endswith("on cpu, with llguidance.")
    assert lines[1:4] == [
        "Enforced by the masks: items, maximum, properties, type",
        "Enforced only by the final check:",
        "  uniqueItems at #/properties/tags",
    ]
    assert lines[-1] == "  format int32 at #/properties/age"


def test_it_says_where_a_sample_stops(check, schema_file):
    status, lines = check("--schema", schema_file, "--text", '{"age": 121}')
    assert status == 1
    assert lines[-4:-1] == ["Masks: stop at character 10", '  {"age": 121}', " " * 12 + "^"]
    assert "`maximum` at #/age" in lines[-1]


def test_a_saved_sample_passes(check, schema_file, tmp_path):
    (sample := tmp_path / "sample.json").write_bytes(b'{\r\n  "age": 5\r\n}\r\n')
    status, lines = check("--schema", schema_file, "--text-file", sample)
    assert (status, lines[-2:]) == (0, ["Masks: allow the sample", "Final check: passes"])


def test_it_checks_for_the_engine_of_a_backend(check, tmp_path):
    (grammar := tmp_path / "digits.lark").write_text("start: /[0-9]+/\n")
    assert check("--grammar", grammar, "--backend=pytorch", "--grammar-engine=llguidance")[0] == 0
    with pytest.raises(RequestError, match="needs llguidance"):
        check("--grammar", grammar, "--backend=cpp")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a guide"),
        (["--json", "--choice", "a"], "not --json and --choice"),
        (["--schema", "missing.json"], "cannot read missing.json"),
    ],
)
def test_bad_flags(check, arguments, message):
    with pytest.raises(RequestError, match=message):
        check(*arguments)
