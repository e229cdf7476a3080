"""`jackstay batch`: the files that it takes and writes, with every value unchanged."""

import json
import os
import stat
import threading
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.client.batches import echoed


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_numbers_keep_every_digit(batch, triton, suffix):
    numbers = ["0.12345678901234567890", "1.50", "1e-400", "123456789012345678901234567890"]
    batch.input.write_text("".join(f'{{"text": {n}, "deep": [{{"n": {n}}}]}}\n' for n in numbers))
    batch.output = batch.output.with_suffix(suffix)
    for _ in range(2):
        assert batch.run("--concurrency", 1).status == 0
    assert triton.prompts == numbers
    if suffix == ".csv":
        assert [row[1:3] for row in batch.table()[1:]] == [[n, f'[{{"n": {n}}}]'] for n in numbers]
    else:
        assert all(line in batch.output.read_text() for line in batch.input.read_text().split("\n"))


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize(("given", "expected"), [(0o600, 0o600), (0o640, 0o600), (0o444, 0o644)])
def test_no_file_is_more_open_than_the_input(batch, triton, name, given, expected):
    def list_modes():
        return {p.name: stat.S_IMODE(p.stat().st_mode) for p in batch.input.parent.glob("out*")}

    seen = []
    triton.answer = lambda prompt: (seen.append(list_modes()), prompt)[1]
    batch.input.chmod(given)
    batch.output = batch.output.with_name(name)
    umask = os.umask(0o022)
    try:
        assert batch.run().status == 0
    finally:
        os.umask(umask)
    assert list_modes() == {name: expected, f"{name}.jackstay": 0o600}
    assert seen[0] == {**list_modes(), f"{name}.jackstay-wal": 0o600}


def test_a_column_of_chat_messages(batch, triton):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    cells = [chat, json.dumps(chat), "Hi"]
    batch.input.write_text("".join(json.dumps({"Chat": cell}) + "\n" for cell in cells))
    batch.cli("batch", batch.input, "--messages", "chat", "-o", batch.output, "--url", batch.url)
    assert [json.loads(each["messages"]) for each in triton.requests] == [chat, chat]
    assert "not a list of messages" in batch.results()[2]["error"]


def test_parquet_columns_keep_their_types(batch):
    table = pa.table(
        {
            "text": ["a", "b"],
            "when": [datetime(2024, 5, 1, 12), None],
            "price": [Decimal("1.10"), Decimal("2.00")],
            "tags": [["x"], []],
        }
    )
    batch.input, batch.output = batch.input.with_suffix(".parquet"), batch.output.with_suffix(".pq")
    pq.write_table(table, batch.input)
    assert batch.run("--limit", 1, prompt="{{ when }} {{ price }} {{ tags }}").status == 0
    assert batch.run(prompt="{{ when }} {{ price }} {{ tags }}").status == 0
    written = pq.read_table(batch.output)
    assert written.select(table.column_names) == pq.read_table(batch.input)
    assert written["output"].to_pylist() == ['2024-05-01T12:00:00 1.10 ["x"]', " 2.00 []"]


def test_parquet_gets_types_that_change_no_value(batch):
    batch.input.write_text(
        '{"text": "=a", "int": 1, "float": 1, "long": 0.12345678901234567890, "mixed": true}\n'
        '{"text": "b", "float": 1.50, "long": 1.5, "mixed": [1]}\n'
    )
    batch.output = batch.output.with_suffix(".parquet")
    batch.run()
    assert pq.read_table(batch.output).drop(["finish_reason", "error"]).to_pydict() == {
        "index": [0, 1],
        "text": ["=a", "b"],
        "int": [1, None],
        "float": [1.0, 1.5],
        "long": ["0.12345678901234567890", "1.5"],
        "mixed": ["true", "[1]"],
        "output": ["=a", "b"],
    }
    batch.output.write_text("mine")
    assert "will not be overwritten" in batch.run().err
    assert batch.output.read_text() == "mine"


def test_the_input_may_be_a_pipe(batch):
    batch.input = batch.input.with_name("pipe.tsv")
    os.mkfifo(batch.input)
    threading.Thread(target=batch.input.write_text, args=('text\n"a" b\nc\n',)).start()
    assert batch.run().status == 0
    assert batch.results() == echoed(['"a" b', "c"])


def test_bad_lines_keep_their_place(batch):
    batch.input.write_text('{"other": NaN}\n{"text": \n{"text": "\\ud83d"}\n{"text": "a\\u2028"}\n')
    assert batch.run().status == 1
    missing, cut, half, good = batch.results()
    assert (missing["input"], "undefined" in missing["error"]) == ({"other": None}, True)
    assert (cut["input"], cut["error"][:22]) == ('{"text":', "line 2: not valid JSON")
    assert (half["input"], "error" in half) == ({"text": "\ud83d"}, True)
    assert good["output"] == "a\u2028"


@pytest.mark.parametrize("name", ["-", "out.XLSX", "out.jsonl.gz"])
def test_a_name_that_asks_for_another_format_is_refused(batch, monkeypatch, name):
    monkeypatch.chdir(batch.input.parent)
    batch.output = name
    assert "name a .jsonl, .csv, .tsv or .parquet file" in batch.run().err
    assert list(batch.input.parent.iterdir()) == [batch.input]


def test_a_skipped_title_and_a_row_of_totals_are_pointed_out(batch):
    batch.input = batch.input.with_suffix(".csv")
    batch.input.write_text("Sales\nid,text\n1,a\nTotal,\n")
    status, _, err = batch.run()
    assert (status, len(batch.results())) == (0, 2)
    assert "note: line 2 is the header" in err
    assert "note: 'text' is empty in 1 of 2 rows, first on line 4" in err


def test_json_output_keeps_the_models_numbers_on_one_line(batch):
    batch.give(["[\n  0.99999999999999999999,\r\n  1e999\n]\n"])
    batch.run("--json")
    assert batch.output.read_text().endswith('"output": [ 0.99999999999999999999, 1e999 ]}\n')


def test_the_template_may_be_a_file(batch, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfSay\r\n{{ text }}\r\n")
    batch.run(prompt=tmp_path / "prompt.txt")
    assert batch.results()[0]["output"] == "Say\na"


def test_csv_output_stays_text_in_a_spreadsheet(batch):
    formulas = ["=1+1", "+49 30", "-1+A1", "@SUM(A1)", "\t=1", " =1"]
    batch.give([*formulas, "-2.5", 'a;=1,"b"\nc'])
    batch.output = batch.output.with_suffix(".csv")
    batch.run()
    expected = [*(f"'{text}" for text in formulas), "-2.5", 'a;=1,"b"\nc']
    assert [row[1:3] for row in batch.table()[1:]] == [[text, text] for text in expected]


def test_csv_output_has_a_column_for_each_key_and_property(batch, tmp_path):
    rows = [{"text": '{"n": -1}', "output": "old"}, {"text": '{"n": 2}', "=late": [1]}]
    batch.input.write_text("\n".join([*map(json.dumps, rows), "oops"]))
    (tmp_path / "schema.json").write_text('{"properties": {"n": {"type": "integer"}}}')
    batch.output = batch.output.with_suffix(".csv")
    batch.run("--schema", tmp_path / "schema.json")
    header, first, second, bad = batch.table()
    assert header[:4] == ["index", "text", "input.output", "'=late"]
    assert header[4:] == ["output", "output.n", "confidence", "confidence.n", "error"]
    assert first == ["0", '{"n": -1}', "old", "", '{"n": -1}', "-1", "", "", ""]
    assert second[2:4] == ["", "[1]"]
    assert bad[-1].endswith('it reads: "oops"')
