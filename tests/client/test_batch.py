"""`jackstay batch`: each row exactly once and in order, whatever happens on the way."""

import json
import os
import random
import shutil
import signal
import sqlite3
import stat
import threading
import time
from collections import Counter
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jackstay import errors
from tests.client.batches import failing, wait_until


def echoed(texts):
    return [{"index": i, "input": {"text": text}, "output": text} for i, text in enumerate(texts)]


def test_a_slow_row_holds_up_neither_the_server_nor_the_order(batch, triton):
    texts = [str(number) for number in range(300)]

    def first_is_last(prompt):
        if prompt == "0":
            wait_until(lambda: len(triton.requests) == len(texts))
        return prompt

    triton.answer = first_is_last
    batch.give(texts)
    status, out, err = batch.run("--concurrency", 4)
    assert (status, out) == (0, "")
    assert "300 of 300 rows, 0 failed" in err
    assert batch.results() == echoed(texts)


def test_failed_rows_are_reported_and_only_they_are_tried_again(batch, triton):
    triton.answer = failing("b")
    status, _, err = batch.run()
    assert status == 1
    assert "row 1: no luck" in err
    assert "1 failed" in err
    assert batch.results()[1] == {"index": 1, "input": {"text": "b"}, "error": "no luck"}

    triton.answer = str
    for _ in range(2):
        assert batch.run("--max-tokens", 99).status == 0
        assert batch.results() == echoed("abc")
        assert sorted(triton.prompts) == list("abbc")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_cut_text_is_marked_and_tried_again_only_with_more_tokens(batch, openai, suffix):
    def read():
        if suffix == ".csv":
            return {(output, reason or None) for _, _, output, reason, _ in batch.table()[1:]}
        return {(row["output"], row.get("finish_reason")) for row in batch.results()}

    batch.url, batch.output = openai.url, batch.output.with_suffix(suffix)
    openai.text, openai.finish_reason = "Once up", "length"
    for _ in range(2):
        status, _, err = batch.run("--max-tokens", 2)
        assert (status, "3 cut at the token limit" in err) == (0, True)
        assert (read(), len(openai.bodies)) == ({("Once up", "length")}, 3)

    openai.failure = (400, '{"error": {"message": "past the context"}}')
    assert batch.run("--max-tokens", 9999).status == 1
    assert read() == {("Once up", "length")}

    openai.text, openai.finish_reason, openai.failure = "Once upon a time.", "stop", None
    assert batch.run("--max-tokens", 9).status == 0
    assert read() == {("Once upon a time.", None)}


def test_with_a_seed_each_row_has_its_own_and_keeps_it(batch, triton):
    batch.give("a" * 12)
    for _ in range(2):
        batch.output.unlink(missing_ok=True)
        batch.run("--seed", 7, "--temperature", 1)
    assert set(Counter(each["seed"] for each in triton.requests).values()) == {2}
    assert len(triton.requests) == 24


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


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_batch_that_release_0_1_0_left_half_done_resumes(batch, triton, name):
    """That release made the files: rows 1 and 3 got no answer, before Ctrl-C and a kill."""
    folder = batch.input.parent
    shutil.copytree(Path(__file__).with_name("batch_0_1_0"), folder, dirs_exist_ok=True)
    batch.output = folder / name
    first_row = batch.output.read_bytes().partition(b"\n1,2," if name == "out.csv" else b"\n")[0]
    for _ in range(2):
        assert batch.run("--schema", folder / "schema.json").status == 0
    assert sorted(triton.prompts) == ['{"n": 2}', '{"n": 4}']
    assert batch.output.read_bytes().startswith(first_row)
    if name == "out.csv":
        assert [row[4:] for row in batch.table()[1:]] == [[n, ""] for n in ["1.5", *"23456"]]
    else:
        assert [row["output"]["n"] for row in batch.results()] == [1.5, 2, 3, 4, 5, 6]
    assert stat.S_IMODE((folder / f"{name}.jackstay").stat().st_mode) == 0o600


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_full_run_goes_on_from_a_trial(batch, triton, suffix):
    def read():
        if suffix == ".parquet":
            return pq.read_table(batch.output)["output"].to_pylist()
        return [row["output"] for row in batch.results()]

    batch.output = batch.output.with_suffix(suffix)
    status, _, err = batch.run("--limit", 2)
    assert (status, "2 of 2 rows" in err, read()) == (0, True, ["a", "b"])
    for flags in ([], ["--limit", 1]):
        assert batch.run(*flags).status == 0
        assert (read(), sorted(triton.prompts)) == (list("abc"), list("abc"))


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


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_sigkill_at_random_moments(batch, triton, suffix):
    texts = [f"é {number}" for number in range(1500)]
    batch.give(texts)
    batch.output = batch.output.with_suffix(suffix)
    chance = random.Random(suffix)
    for _ in range(4):
        triton.answer = failing(set(chance.sample(texts, 30)))
        moment = len(triton.requests) + chance.randrange(1, 350)
        with batch.spawn("--concurrency", 8) as process:
            wait_until(lambda: len(triton.requests) >= moment)  # noqa: B023
            process.kill()
    triton.answer = str
    assert batch.run().status == 0
    if suffix == ".csv":
        assert batch.table()[1:] == [[str(i), text, text, "", ""] for i, text in enumerate(texts)]
    else:
        assert batch.results() == echoed(texts)
    assert len(triton.requests) <= len(texts) + 4 * (8 + 30)


def test_an_output_cut_anywhere_is_made_whole_without_asking_again(batch, triton):
    batch.output = batch.output.with_suffix(".csv")
    batch.run()
    whole = batch.output.read_bytes()
    for length in range(0, len(whole), 5):
        batch.output.write_bytes(whole[:length])
        assert batch.run().status == 0
        assert batch.output.read_bytes() == whole
    assert len(triton.requests) == 3


def test_a_server_that_restarts_is_waited_for(batch, triton):
    texts = [str(number) for number in range(600)]
    batch.give(texts)

    def restart():
        wait_until(lambda: len(triton.requests) >= 100)
        triton.stop()
        time.sleep(3)  # Longer than the client's own retries.
        triton.start()

    restarting = threading.Thread(target=restart)
    restarting.start()
    assert batch.run().status == 0
    restarting.join()
    assert batch.results() == echoed(texts)


def test_ctrl_c_keeps_what_is_done_and_a_second_batch_keeps_out(batch, triton):
    release = threading.Event()
    triton.answer = lambda prompt: prompt if prompt == "a" or release.wait(60) else ""
    with batch.spawn() as process:
        wait_until(lambda: batch.output.exists() and batch.output.read_text())
        assert "another batch" in batch.run().err
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1].decode()
    release.set()
    assert (process.returncode, "Traceback" in err, "same command" in err) == (130, False, True)
    assert batch.results() == echoed("a")
    assert batch.run().status == 0
    assert batch.results() == echoed("abc")


@pytest.mark.parametrize("kind", [errors.GuideError, errors.AuthenticationError, None])
def test_a_fault_that_meets_every_row_stops_the_run_and_leaves_nothing(batch, triton, kind):
    triton.answer = failing("abc", kind)
    if kind is None:
        triton.stop()
    status, _, err = batch.run()
    assert status == 1
    assert ("error: no luck" if kind else "is the server running?") in err
    assert list(batch.input.parent.iterdir()) == [batch.input]


@pytest.mark.parametrize(
    ("texts", "prompt", "flags", "what"),
    [
        ("abd", "{{ text }}", [], "input"),
        ("abc", "{{ text }}!", [], "prompt"),
        ("abc", "{{ text }}", ["--raw"], "prompt"),
        ("abc", "{{ text }}", ["--regex", "."], "guide"),
    ],
)
def test_results_of_another_job_are_not_mixed_in(batch, triton, texts, prompt, flags, what):
    batch.run()
    batch.give(texts)
    status, _, err = batch.run(*flags, prompt=prompt)
    assert (status, f"another {what}:" in err) == (1, True)
    assert batch.results() == echoed("abc")

    batch.output.unlink()
    assert batch.run(*flags, prompt=prompt).status == 0
    assert len(triton.requests) == 6


@pytest.mark.parametrize(
    "edit",
    [lambda text: text.replace('"a"}', '"A"}'), lambda text: text + "note", lambda _: "mine"],
)
def test_an_output_that_someone_changed_is_left_alone(batch, triton, edit):
    triton.answer = failing("c")
    batch.run()
    batch.output.write_text(edited := edit(batch.output.read_text()))
    assert "will not be overwritten" in batch.run().err
    assert batch.output.read_text() == edited


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.jackstay"])
def test_a_file_that_it_did_not_write_is_left_alone(batch, name):
    theirs = batch.input.with_name(name)
    theirs.write_text("precious")
    assert "choose another output" in batch.run().err
    assert theirs.read_text() == "precious"
    assert set(theirs.parent.iterdir()) == {batch.input, theirs}


@pytest.mark.parametrize("name", ["-", "out.XLSX", "out.jsonl.gz"])
def test_a_name_that_asks_for_another_format_is_refused(batch, monkeypatch, name):
    monkeypatch.chdir(batch.input.parent)
    batch.output = name
    assert "name a .jsonl, .csv, .tsv or .parquet file" in batch.run().err
    assert list(batch.input.parent.iterdir()) == [batch.input]


def test_the_input_is_not_its_own_output(batch):
    before = batch.input.read_text()
    batch.output = batch.input
    assert batch.run().status == 1
    assert batch.input.read_text() == before


def test_a_journal_from_a_later_release_is_refused(batch):
    batch.run()
    with closing(sqlite3.connect(f"{batch.output}.jackstay")) as journal:
        assert journal.execute("PRAGMA user_version").fetchone() == (2,)
        journal.execute("PRAGMA user_version = 3")
    assert "newer jackstay" in batch.run().err
    assert batch.results() == echoed("abc")


@pytest.mark.parametrize(
    ("texts", "prompt", "flags", "cause"),
    [
        ("", "{{ text }}", [], "has no rows"),
        ("ab", "{{ txt }}", [], "'txt' is undefined; the row has 'text'"),
        ("ab", "{{ text }}", ["--top-p", "7"], "top_p"),
    ],
)
def test_an_unusable_job_is_refused_before_any_request(batch, triton, texts, prompt, flags, cause):
    batch.give(texts)
    assert cause in batch.run(*flags, prompt=prompt).err
    assert (triton.requests, list(batch.input.parent.iterdir())) == ([], [batch.input])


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


def test_a_wrong_url_stops_the_run_rather_than_fail_each_row(batch, server):
    batch.url = f"{server.http_url}/elsewhere"
    status, _, err = batch.run()
    assert (status, "/elsewhere" in err, batch.output.exists()) == (1, True, False)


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
