"""`jackstay batch`: going on after a stop, and leaving alone what is not its own."""

import random
import shutil
import signal
import sqlite3
import stat
import threading
import time
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.client.batches import echoed, failing, wait_until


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
