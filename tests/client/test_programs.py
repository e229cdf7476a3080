import json
import threading
from collections import Counter

import pytest

from jackstay import errors
from jackstay.client import Client, assistant, function, gen, select, system, user


def test_plain_text_is_sent_raw_and_grows(triton, fake_client):
    @function
    def count(s, start):
        s += f"After {start}: " + gen("next", int, max_tokens=4)
        s += f", doubled {2 * s['next']}, " + select("size", ["big", "small"])
        return "done"

    triton.answer = lambda prompt: "big" if "doubled" in prompt else "8"
    state = count.using(fake_client, max_tokens=9, seed=1).run(start=7)
    assert (state["next"], state["size"], state.ret_value) == (8, "big", "done")
    assert state.text() == "After 7: 8, doubled 16, big"
    assert triton.prompts == ["After 7: ", "After 7: 8, doubled 16, "]
    assert [(each["max_tokens"], each["seed"]) for each in triton.requests] == [(4, 1), (9, 1)]


def test_a_chat_goes_on_inside_the_assistants_turn(triton, fake_client):
    @function
    def ask(s, question):
        s += user(question)

    @function
    def chat(s):
        s += system("Be brief.")
        ask(s, "one")
        with s.assistant():
            s += gen("a")
            s += " and " + gen("b")
        ask(s, "two")
        s += gen("c")

    state = chat.using(fake_client).run()
    assert [(turn["role"], turn["content"]) for turn in state.messages()] == [
        ("system", "Be brief."),
        ("user", "one"),
        ("assistant", "one and one"),
        ("user", "two"),
        ("assistant", "two"),
    ]
    assert [each.get("reply_prefix") for each in triton.requests] == [None, "one and ", None]
    assert json.loads(triton.requests[2]["messages"]) == state.messages()[:-1]


def test_branches_run_together_after_their_prefix_and_leave_the_parent_alone(triton, fake_client):
    @function
    def forked(s):
        s += "shared "
        branches = s.fork(3)
        for number, branch in enumerate(branches):
            branch += str(number) + gen("x")
        return branches

    together = threading.Barrier(3, timeout=60)
    triton.answer = lambda prompt: "" if prompt == "shared " else (together.wait(), prompt[-1])[1]
    state = forked.using(fake_client).run()
    assert (triton.prompts[0], len(triton.prompts)) == ("shared ", 4)
    assert [branch.text() for branch in state.ret_value] == ["shared 00", "shared 11", "shared 22"]
    assert (state.text(), "x" in state) == ("shared ", False)


def test_many_inputs_run_together_and_come_back_in_order(triton, fake_client):
    @function
    def number(s, text):
        s += text + gen("n", int)
        return -s["n"]

    program = number.using(fake_client)
    together = threading.Barrier(3, timeout=60)
    triton.answer = lambda prompt: (together.wait(), prompt)[1]
    states = program.run_batch([{"text": str(n)} for n in range(6)], concurrency=3)
    assert [state.ret_value for state in states] == [0, -1, -2, -3, -4, -5]

    triton.answer = str
    inputs = [{"text": "1"}, {"text": "x"}]
    good, bad = program.run_batch(inputs, return_exceptions=True)
    assert (good["n"], type(bad)) == (1, errors.CheckFailedError)
    with pytest.raises(errors.CheckFailedError):
        program.run_batch(inputs)


def test_with_a_seed_each_run_branch_and_prompt_has_its_own_and_keeps_it(triton, fake_client):
    @function
    def sample(s):
        for branch in [*s.fork(2), *s.fork(1)]:
            branch += "x" + gen()
            (inner,) = branch.fork(1)
            inner += gen(seed=7)

    for _ in range(2):
        sample.using(fake_client).run_batch([{}] * 4, seed=7)
        fake_client.generate_many(["x"] * 4, seed=7)
    assert list(Counter(each["seed"] for each in triton.requests).values()) == [2] * (4 * 6 + 4)


def test_run_takes_options_that_the_function_does_not(triton, fake_client):
    @function
    def say(s, stop):
        s += stop + gen() + gen(temperature=0.25)

    say.using(fake_client, temperature=1, top_k=3).run(stop="a", temperature=0.5)
    sent = [(each["temperature"], each["top_k"], "stop_words" in each) for each in triton.requests]
    assert sent == [(0.5, 3, False), (0.25, 3, False)]


@pytest.mark.parametrize("schema", [{"type": "array"}, '{"type": "array"}'])
def test_gen_takes_a_json_schema(triton, fake_client, schema):
    @function
    def listing(s):
        s += "[1]" + gen("items", json_schema=schema)

    assert listing.using(fake_client).run()["items"] == [1]
    assert json.loads(triton.requests[0]["guided_decoding_guide"]) == {"type": "array"}


def test_a_join_gathers_what_the_branches_generated(triton, fake_client):
    @function
    def forked(s, texts):
        s += "0" + gen("before", int)
        branches = s.fork(len(texts))
        for branch, text in zip(branches, texts, strict=True):
            branch += text + gen("n", int)
        branches.join()

    triton.answer = lambda prompt: prompt[-1]
    state = forked.using(fake_client).run("123")
    assert (state["before"], state["n"], state.text()) == (0, [1, 2, 3], "00")
    assert [reply.text for reply in state.reply("n")] == list("123")
    with pytest.raises(errors.CheckFailedError):
        forked.using(fake_client).run("1x")


def test_a_batch_of_runs_shows_its_progress(fake_client, monkeypatch, capsys):
    monkeypatch.setattr("jackstay.client.progress._DELAY_S", 0)
    program = function(lambda s: None).using(fake_client)
    program.run_batch([{}] * 3)
    assert capsys.readouterr().err == ""
    program.run_batch([{}] * 3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_an_error_in_the_function_cancels_its_requests(triton, fake_client):
    arrived = threading.Event()
    triton.answer = lambda _: (arrived.set(), triton.cancelled.wait(60), "")[2]

    @function
    def broken(s):
        s += "x" + gen()
        arrived.wait(60)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        broken.using(fake_client).run()
    assert triton.cancelled.wait(60)


def test_a_branchs_error_is_raised_where_it_is_read(fake_client):
    @function
    def forked(s):
        good, bad = s.fork(2)
        good += "1" + gen("n", int)
        bad += "x" + gen("n", int)
        return good, bad

    good, bad = forked.using(fake_client).run().ret_value
    assert good["n"] == 1
    with pytest.raises(errors.CheckFailedError):
        bad["n"]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (lambda: "text" + user("turn"), "cannot follow plain text"),
        (lambda: user("say " + gen()), "belongs in an assistant turn"),
        (lambda: gen("x", int, regex="1"), "one of"),
        (lambda: gen("x", raw=True), "raw"),
        (lambda: f"say {gen()}", "f-string"),
        (lambda: 3, "not int"),
    ],
)
def test_a_mistake_in_a_program_is_named(fake_client, part, cause):
    @function
    def mistaken(s):
        s += part()

    with pytest.raises((errors.RequestError, TypeError), match=cause):
        mistaken.using(fake_client).run()


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_fork_of_eight_computes_its_long_prefix_once(server, is_chat):
    prefix = " ".join(f"Crate {n + 100 * is_chat} holds {n * 7 % 13} pears." for n in range(40))

    @function
    def forked(s):
        s += system(prefix) if is_chat else prefix
        branches = s.fork(8)
        for number, branch in enumerate(branches):
            question, answer = f" Is crate {number} empty? ", select("empty", ["yes", "no"])
            branch += user(question) + assistant(answer) if is_chat else question + answer
        return [branch.reply("empty") for branch in branches]

    with Client(server.grpc_url) as client:
        replies = forked.using(client).run().ret_value
    assert min(reply.num_input_tokens for reply in replies) > 400
    # What is left is the branch's own question, and at most one cache block before it.
    assert max(reply.num_input_tokens - reply.num_cached_tokens for reply in replies) < 20 + 32
