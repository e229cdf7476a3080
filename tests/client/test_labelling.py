"""Labels that can be trusted: confidence, examples and their vote, calibration, and the report."""

import json
import random
import stat
import threading
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, field_validator

import jackstay
from jackstay import errors
from jackstay.client.batch.labelling.classifiers import Ridge
from jackstay.client.batch.labelling.search import split_terms
from jackstay.client.batch.labelling.weights import fit_weights, log_softmax
from tests.client.batches import wait_until

TOPICS = {
    "fruit": "apple pear plum cherry melon grape",
    "tool": "hammer wrench chisel pliers drill spanner",
    "bird": "robin heron finch swallow magpie falcon",
}
CHOICES = [flag for topic in TOPICS for flag in ("--choice", topic)]


def make_rows(count, seed):
    """Three words of a row's topic, and a number that makes the row unique."""
    chance, topics = random.Random(seed), [list(TOPICS)[n % 3] for n in range(count)]
    return [
        {"text": f"{' '.join(chance.sample(TOPICS[topic].split(), 3))} {seed}-{n}", "label": topic}
        for n, topic in enumerate(topics)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def favouring(topic, probability=0.8):
    return {each: probability if each == topic else (1 - probability) / 2 for each in TOPICS}


def topic_of(text):
    return next(topic for topic, words in TOPICS.items() if text.split()[0] in words)


def turns_sent(triton):
    return [json.loads(each["messages"]) for each in triton.requests]


@pytest.fixture
def examples(tmp_path):
    return ["--examples", write(tmp_path / "examples.jsonl", make_rows(30, 1)), "--gold", "label"]


def test_a_guided_row_and_each_of_its_fields_get_a_confidence(batch, triton):
    triton.answer = lambda _: {'{"a": 1, "b": 2}': 0.25}
    batch.run("--json")
    row = batch.results()[0]
    assert (row["confidence"], row["field_confidence"]) == (0.25, {"/a": 1, "/b": 0.25})


def test_a_server_without_probabilities_still_labels_but_cannot_calibrate(batch, triton, examples):
    triton.gives_probabilities, triton.answer = False, lambda _: "tool"
    status, _, err = batch.run(*CHOICES)
    assert (status, err.count("gives no confidence")) == (0, 1)
    assert batch.results()[0] == {"index": 0, "input": {"text": "a"}, "output": "tool"}

    batch.output.unlink()
    write(batch.input, make_rows(6, 2))
    assert "accuracy: 100.0%" in batch.run(*CHOICES, *examples).out

    batch.output.unlink()
    assert "--calibrate needs a server" in batch.run(*CHOICES, "--calibrate").err
    assert not batch.output.exists()


def test_the_nearest_examples_are_earlier_turns_with_the_nearest_last(batch, triton, tmp_path):
    pairs = {"red apples": "A", "red wine": "B", "blue sky": "C", "unlabelled red apple": ""}
    path = write(tmp_path / "ex.jsonl", [{"Text": k, "Gold": v} for k, v in pairs.items()])
    batch.give(["a red apple"])
    flags = ["--num-examples", 2, "--system", "Label.", "--reply-prefix", "It is"]
    err = batch.run("--examples", path, "--gold", "gold", *flags, prompt="sky: {{ text }}").err
    assert [turn["content"] for turn in turns_sent(triton)[0]] == [
        *("Label.", "sky: red wine", "It is B", "sky: red apples", "It is A", "sky: a red apple")
    ]
    assert "skipped: 1" in err


def test_a_row_never_sees_its_own_answer(batch, triton):
    """The labels are random, so only a leak can do much better than chance."""
    chance = random.Random(0)
    texts = ["".join(chance.choices("abcdefghij", k=12)) for _ in range(45)]
    rows = [{"text": text, "label": chance.choice(list(TOPICS))} for text in texts]
    write(batch.input, rows + [row | {"text": f" {row['text'].upper()}"} for row in rows])
    triton.answer = lambda _: favouring("tool")
    assert (
        batch.run(*CHOICES, "--examples", batch.input, "--gold", "label", prompt="{{ row }}").status
        == 0
    )
    for *shown, asked in turns_sent(triton):
        assert list(question := json.loads(asked["content"])) == ["text"]
        assert len(shown) == 16
        assert question["text"].strip().lower() not in str(shown).lower()
    assert sum(row["output"] == row["input"]["label"] for row in batch.results()) < 0.55 * 90


@pytest.mark.parametrize("flags", [[], ["--calibrate"]])
def test_the_vote_overrules_a_model_that_gets_the_examples_wrong(batch, triton, examples, flags):
    triton.answer = lambda _: favouring("tool", 0.99)
    write(batch.input, make_rows(12, 2))
    assert "accuracy: 100.0% (12 of 12" in batch.run(*CHOICES, *examples, *flags).out


def test_a_model_that_gets_the_examples_right_overrules_the_vote(batch, triton, tmp_path):
    """The words mislead the vote: the label is in the number, which only the model can read."""

    def read_number(text):
        return list(TOPICS)[int(text.rpartition("-")[2]) // 3 % 3]

    def relabel(rows):
        return [row | {"label": read_number(row["text"])} for row in rows]

    triton.answer = lambda text: favouring(read_number(text), 0.6)
    path = write(tmp_path / "examples.jsonl", relabel(make_rows(45, 1)))
    write(batch.input, relabel(make_rows(18, 2)))
    assert "accuracy: 100.0%" in batch.run(*CHOICES, "--examples", path, "--gold", "label").out


@pytest.mark.parametrize("num_examples", [1, 2, 5])
def test_a_choice_with_few_examples_or_none_can_still_win(batch, triton, tmp_path, num_examples):
    triton.answer = lambda text: favouring(topic_of(text), 0.9)
    rows = [row for row in make_rows(9, 1) if row["label"] != "bird"][:num_examples]
    write(batch.input, make_rows(6, 2))
    flags = ["--examples", write(tmp_path / "examples.jsonl", rows), "--gold", "label"]
    _, out, err = batch.run(*CHOICES, *flags)
    assert ("accuracy: 100.0%" in out, "have no example" in err) == (True, True)


def test_examples_that_show_nothing_about_each_other_still_vote(batch, triton, tmp_path):
    triton.answer = lambda _: favouring("tool", 0.4)
    rows = [{"text": word, "label": t} for t, words in TOPICS.items() for word in words.split()]
    write(batch.input, make_rows(6, 2))
    flags = ["--examples", write(tmp_path / "examples.jsonl", rows), "--gold", "label"]
    assert "accuracy: 100.0%" in batch.run(*CHOICES, *flags).out


def test_the_weights_are_fitted_once_and_other_examples_are_another_job(batch, triton, examples):
    triton.answer = lambda text: favouring(topic_of(text))
    write(batch.input, make_rows(6, 2))
    for flags in (["--limit", 2], []):
        assert batch.run(*CHOICES, *examples, *flags).status == 0
    assert len(triton.requests) == 30 + 6
    write(examples[1], make_rows(30, 3))
    assert "another set of examples" in batch.run(*CHOICES, *examples).err


@pytest.mark.parametrize("own", [[0], [0, 9]])
def test_the_ridge_classifier_leaves_examples_out_exactly(own):
    """If it did not, the label of an example that is left out would change the scores."""
    texts = [row["text"] for row in make_rows(9, 1)]
    texts.append(texts[0])
    scores = [
        Ridge(texts, [first if n in own else n % 3 for n in range(10)], 3).score(
            split_terms(texts[0]), own
        )
        for first in (0, 1)
    ]
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0].argmax() == 0


def test_examples_of_quotes_are_shown_and_a_row_says_where_its_quotes_are(server):
    class City(BaseModel):
        city: jackstay.Quote

    examples = [{"text": "I live in Oslo now.", "city": "Oslo"}]
    with jackstay.Client(server.grpc_url) as client:
        settings = {"client": client, "examples": examples, "gold": "city"}
        (row,) = jackstay.label(
            [{"text": "I live in Lyon now."}], "{{ text }}", City, **settings
        ).rows
    assert (row["output"], row["quotes"]) == (City(city="Lyon"), {"/city": [10, 14]})


def test_fitted_weights_are_those_that_made_the_answers():
    chance = np.random.default_rng(0)
    evidence = chance.normal(size=(3000, 5, 3))
    probabilities = np.exp(log_softmax(evidence @ [2.0, 0.5, -1.0]))
    answers = np.array([chance.choice(5, p=row) for row in probabilities])
    weights = fit_weights(evidence, answers, np.ones(3), 3.0)
    assert weights[2] == 0.1
    assert weights[0] / weights[1] == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize("model", ["Xenova/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"])
def test_embeddings_find_examples_that_share_no_word(fake_client, triton, model):
    pairs = {"The puppy barks": "pets", "Stocks fell today": "money", "Heavy rain is due": "sky"}
    examples = [{"text": text, "topic": topic} for text, topic in pairs.items()]
    rows = [{"text": "my dog"}, {"text": "a thunderstorm"}, {"text": "share prices"}]
    settings = {"examples": examples, "gold": "topic", "num_examples": 1, "concurrency": 1}
    jackstay.label(rows, "{{ text }}", client=fake_client, embeddings=model, **settings)
    assert [turns[1]["content"] for turns in turns_sent(triton)] == ["pets", "sky", "money"]


def biased(text):
    """Says "tool" for every row, though a little less where that is wrong."""
    weights = {topic: (2 if topic == topic_of(text) else 1) for topic in TOPICS}
    weights["tool"] *= 20
    return {topic: weight / sum(weights.values()) for topic, weight in weights.items()}


def test_one_label_for_nearly_all_rows_is_pointed_out(batch, triton):
    triton.answer = biased
    write(batch.input, make_rows(12, 2))
    _, out, err = batch.run(*CHOICES)
    assert (out, "labels: tool 12, fruit 0, bird 0" in err) == ("", True)
    assert "nearly all rows (12 of 12) got the one label 'tool'" in err


def test_calibration_removes_a_bias_and_survives_a_kill(batch, triton):
    rows, release = make_rows(30, 2), threading.Event()
    write(batch.input, rows)
    flags = [*CHOICES, "--calibrate", "--gold", "label", "--concurrency", 1]
    triton.answer = biased
    batch.run(*flags, "--limit", 4)
    assert len(batch.results()) == 4

    triton.answer = lambda text: (text == rows[20]["text"] and release.wait(60), biased(text))[1]
    with batch.spawn(*flags) as process:
        wait_until(lambda: len(triton.requests) == 21)
        process.kill()
    release.set()
    _, out, err = batch.run(*flags)
    assert ("accuracy: 100.0% (30 of 30" in out, len(triton.requests)) == (True, 31)
    assert ("assumes that the choices are about equally common" in err, "warning" in err) == (
        True,
        False,
    )
    assert [row["confidence"] for row in batch.results()] == pytest.approx([0.5] * 30, abs=1e-3)
    assert "another calibration setting" in batch.run(*CHOICES).err


def test_the_report_has_precision_recall_confusions_and_thresholds(batch, triton, tmp_path):
    answers = {"a": ("fruit", 0.9), "b": ("fruit", 0.8), "c": ("fruit", 0.5), "d": ("tool", 0.7)}
    golds = {"a": "fruit", "b": " Fruit", "c": "tool.", "d": "ｔｏｏｌ", "e": "tool", "f": None}

    def answer(text):
        if text == "e":
            raise errors.TruncatedError("no luck")
        return favouring(*answers.get(text, ["bird"]))

    triton.answer = answer
    write(batch.input, [{"text": text, "label": gold} for text, gold in golds.items()]).chmod(0o600)
    out = batch.run(*CHOICES, "--gold", "label", "--chart", tmp_path / "chart.svg").out
    assert [" ".join(line.split()) for line in out.splitlines() if line] == [
        "accuracy: 60.0% (3 of 5 rows)",
        "precision recall rows label",
        "66.7% 100.0% 2 fruit",
        "100.0% 33.3% 3 tool",
        "rows commonest confusions (gold -> output)",
        "1 tool -> fruit",
        "1 tool -> (failed)",
        "rows kept accuracy confidence at least",
        "20.0% 100.0% 0.9000",
        "40.0% 100.0% 0.8000",
        "60.0% 100.0% 0.7000",
        "80.0% 75.0% 0.5000",
    ]
    assert "60.0% of 5 rows right" in (tmp_path / "chart.svg").read_text()
    assert stat.S_IMODE((tmp_path / "chart.svg").stat().st_mode) == 0o600


class Ticket(BaseModel):
    why: str
    team: Literal["sales", "support"]
    size: float


def test_a_schema_is_reported_field_by_field(fake_client):
    replies = [("sales", 1.0), ("sales", 2.0), ("support", 3.5)]
    golds = [{"team": "sales", "size": 1}, '{"size": 2, "team": "support"}', {"team": "support"}]
    rows = [
        {"text": Ticket(why="so", team=team, size=size).model_dump_json(), "gold": gold}
        for (team, size), gold in zip(replies, golds, strict=True)
    ]
    labelled = jackstay.label(rows, "{{ text }}", Ticket, client=fake_client, gold="gold")
    assert labelled.outputs[2] == Ticket(why="so", team="support", size=3.5)
    right = {
        at: field.num_right for at, field in labelled.report.fields.items() if field.num_judged
    }
    assert right == {"": 1, "/team": 2, "/size": 2}
    assert "team: sales 2, support 1" in str(labelled.report)

    rows = [row | {"Team": "sales"} for row in rows]
    labelled = jackstay.label(rows, "{{ text }}", Ticket, client=fake_client, gold="team")
    assert labelled.report.accuracy == 2 / 3


def test_a_row_that_a_validator_rejects_has_failed_everywhere(fake_client):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def check(cls, number):
            if number % 2:
                raise ValueError("it is odd")
            return number

    rows = [{"text": json.dumps({"number": number}), "number": number} for number in (2, 3)]
    labelled = jackstay.label(rows, "{{ text }}", Even, client=fake_client, gold="number")
    assert labelled.outputs == [Even(number=2), None]
    assert labelled.report.accuracy == 0.5
    assert labelled.report.fields["/number"].counts == {"2": 1}
    assert "it is odd" in labelled.to_pandas()["error"][1]


def test_an_object_is_wrong_where_the_gold_has_null(fake_client):
    replies = ['{"address": {"city": "Oslo"}}', '{"address": null}']
    rows = [{"text": text, "gold": {"address": None}} for text in replies]
    guide = jackstay.Guide.json()
    labelled = jackstay.label(rows, "{{ text }}", guide, client=fake_client, gold="gold")
    assert labelled.report.accuracy == 0.5


def test_a_bare_gold_value_stays_text_where_the_field_may_also_be_null(fake_client, triton):
    class Product(BaseModel):
        version: str | None

    rows = [{"text": "a", "version": "1.10"}, {"text": "b", "version": "null"}]
    replies = {"a": '{"version": "1.10"}', "b": '{"version": null}'}
    triton.answer = replies.get
    settings = {"client": fake_client, "gold": "version", "examples": rows, "concurrency": 1}
    assert jackstay.label(rows, "{{ text }}", Product, **settings).report.accuracy == 1
    assert [turns[1]["content"] for turns in turns_sent(triton)] == [replies["b"], replies["a"]]


def test_a_dataframe_comes_back_aligned_and_a_saved_batch_resumes(fake_client, triton, tmp_path):
    columns = {"stars": [1, None, 2], "day": pd.to_datetime(["2024-05-01", None, None])}
    frame = pd.DataFrame({"text": ["1", "2", "2"], **columns}, index=[30, 10, 20])
    settings = {"client": fake_client, "gold": "stars", "save_to": tmp_path / "out.csv"}
    triton.answer = lambda text: {text[0]: 0.5}
    for _ in range(2):
        labelled = jackstay.label(frame, "{{ text }} {{ day }}", ["1", "2"], **settings)
    assert sorted(triton.prompts) == ["1 2024-05-01T00:00:00", "2 ", "2 "]
    assert labelled.report.accuracy == 1
    table = labelled.to_pandas()
    assert table["output"].to_dict() == {30: "1", 10: "2", 20: "2"}
    assert table["confidence"].tolist() == [0.5] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gold", "text"], "gives the answer away"),
        (["--gold", "lable"], "has an answer in the column 'lable'"),
        (["--examples", "in.jsonl"], "needs --gold"),
        (["--examples", "in.jsonl", "--gold", "x"], "has an answer in the column 'x'"),
        (["--examples", "in.jsonl", "--gold", "label", *CHOICES[:4]], "line 3: the answer 'bird'"),
        (["--examples", "in.jsonl", "--gold", "label", "--regex", "f.*"], "in.jsonl, line 2"),
        (["--examples", "in.jsonl", "--gold", "label", "--embeddings", "."], "tokenizer.json"),
        (["--examples", "in.jsonl", "--gold", "label", "--raw"], "--raw"),
        (["--embeddings", "model"], "go with --examples"),
        (["--calibrate"], "needs a choice"),
        (["--calibrate", *CHOICES, "--temperature", 1], "takes no --temperature"),
        (["--chart", "chart.png"], "needs --gold"),
        (["--chart", "in.jsonl", "--gold", "label"], "name a .png"),
        (["--messages", "text"], "either --prompt or --messages"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_any_request(
    batch, triton, monkeypatch, flags, cause
):
    monkeypatch.chdir(batch.input.parent)
    write(batch.input, make_rows(3, 1))
    assert cause in batch.run(*flags).err
    assert (triton.requests, list(batch.input.parent.iterdir())) == ([], [batch.input])


def test_a_real_model_gives_confidence_and_scores(server):
    rows = [{"country": "France", "city": "Paris"}, {"country": "Japan", "city": "Tokyo"}]
    prompt = "What is the capital of {{ country }}? Answer with one word."
    with jackstay.Client(server.grpc_url) as client:
        for calibrate in (False, True):
            settings = {"client": client, "gold": "city", "calibrate": calibrate}
            labelled = jackstay.label(rows, prompt, ["Paris", "Tokyo"], **settings)
            assert labelled.report.accuracy == 1
            assert all(0.5 < row["confidence"] <= 1 for row in labelled.rows)
