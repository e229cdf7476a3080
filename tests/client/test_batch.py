"""`jackstay batch`: each row exactly once and in order, or a clear refusal."""

from collections import Counter

import pytest

from jackstay import errors
from tests.client.batches import echoed, failing, wait_until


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


def test_with_a_seed_each_row_has_its_own_and_keeps_it(batch, triton):
    batch.give("a" * 12)
    for _ in range(2):
        batch.output.unlink(missing_ok=True)
        batch.run("--seed", 7, "--temperature", 1)
    assert set(Counter(each["seed"] for each in triton.requests).values()) == {2}
    assert len(triton.requests) == 24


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


def test_a_wrong_url_stops_the_run_rather_than_fail_each_row(batch, server):
    batch.url = f"{server.http_url}/elsewhere"
    status, _, err = batch.run()
    assert (status, "/elsewhere" in err, batch.output.exists()) == (1, True, False)
