"""Files as people save them are read right, or refused with the cause."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jackstay.client.batch import PromptTemplate
from jackstay.client.batch.rows import MAX_ROW_CHARS, read_rows
from jackstay.errors import RequestError

TEMPLATE = PromptTemplate("{{ id }}:{{ review_text }}")
PROMPTS = ["1:Süß, really", "2:a; b\nc"]
CLEAN = 'id,review_text\n1,"Süß, really"\n2,"a; b\nc"\n'
SEMICOLONS = 'id;review_text\n1;Süß, really\n2;"a; b\nc"\n'
JSONL = '{"id": 1, "review_text": "Süß, really"}\n{"id": 2, "review_text": "a; b\\nc"}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", template=TEMPLATE):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = read_rows(path, template.columns, [])
        return [row.problem or template.fill(row.content) for row in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace('"\n', '"\r\n').replace("text\n", "text\r\n"),
        CLEAN.replace('"\n', '"\r').replace("text\n", "text\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";S", "\tS").replace(';"', '\t"').replace(";r", "\tr"),
        CLEAN.replace("id,review_text", " ID , Review Text "),
        CLEAN.replace(',"', ', "').replace(",r", ", r"),
        "\n\n" + CLEAN.replace("\n2", "\n\n,\n 	\n2") + ",\n\n",
        "Reviews 2024\n\n" + CLEAN,
        "Reviews, 2024\n\n" + CLEAN,
        "Reviews,\nExported today,\n,\n" + CLEAN,
        "Review text\n" + SEMICOLONS,
        CLEAN.replace('"\n', '",,\n').replace("text\n", "text,,\n"),
        ',id,review_text\n0,1,"Süß, really"\n1,2,"a; b\nc"\n',
    ],
)
def test_csv(read, content):
    assert read(content) == PROMPTS


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.NDJSON", "rows.txt"])
@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff" + JSONL.replace("\n{", "\n\ufeff{"),
        "\n" + JSONL.replace("\n", "\r\n\r\n"),
        JSONL.replace("review_text", "Review-Text"),
    ],
)
def test_jsonl(read, content, name):
    assert read(content, name) == PROMPTS


def test_one_column_keeps_what_looks_like_delimiters(read):
    template = PromptTemplate("{{ text }}")
    texts = read('text\na;b\nc|d\n"e,f"\ntext\ng, "h"\n', template=template)
    assert texts == ["a;b", "c|d", "e,f", "text", 'g, "h"']


def test_a_data_row_is_never_taken_for_the_header(read):
    with pytest.raises(RequestError, match="'text' is undefined; the row has 'body', 'kind'"):
        read("body,kind\nhello,text\nbye,text\n", template=PromptTemplate("{{ text }}"))


def test_a_ragged_row_is_reported_and_the_rest_are_read(read):
    long, good, short = read("id,review_text\n1,one, two\n2,fine\n3\n")
    assert "header has 2 cells and this row has 3" in long
    assert good == "2:fine"
    assert "this row has 1" in short


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"id": 1', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"id": 1, "id": 2}', "'id' is there twice"),
        ('{"id": 1e999}', "out of range"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["cut", "array", "twice", "infinite", "deep"],
)
def test_a_bad_json_line_is_reported_and_the_rest_are_read(read, line, problem):
    first, bad, last = read(JSONL.replace("\n{", f"\n{line}\n{{"), "rows.jsonl")
    assert [first, last] == PROMPTS
    assert problem in bad


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (CLEAN.encode("cp1252"), "rows.csv", "not UTF-8"),
        (CLEAN.encode("utf-16"), "rows.csv", "not UTF-8"),
        ("id,review_text,id\n1,2,3\n", "rows.csv", "'id' twice"),
        ('id,review_text\n1,ok\n2,"open\n3,lost\n', "rows.csv", "line 3 .* unclosed quote"),
        ('[\n{"id": 1}\n]', "rows.json", "no array"),
        ('{\n "id": 1\n}', "rows.jsonl", "one object on each line"),
    ],
)
def test_a_file_that_cannot_be_read_right_is_refused(read, content, name, cause):
    with pytest.raises(RequestError, match=cause):
        read(content, name)


def test_a_huge_field_is_read_up_to_the_limit(read):
    assert read(f"id,review_text\n1,{'x' * 2_000_000}\n") == ["1:" + "x" * 2_000_000]
    with pytest.raises(RequestError, match="line 2 is longer than"):
        read(f"id,review_text\n1,{'x' * MAX_ROW_CHARS}\n")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    texts=st.lists(st.text(" a,;\t|\"'\n\r\u2028é"), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from([[], [["A title"], []]]),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, delimiter, title):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [*title, ["id", "review_text"], *enumerate(texts)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [row.content["review_text"] for row in read_rows(path, TEMPLATE.columns, [])] == texts


@pytest.mark.parametrize(
    ("source", "row", "prompt"),
    [
        ('{{ row["Price (€)"] }}', {"price (€)": 3}, "3"),
        ("{{ a }}|{{ b }}|{{ c }}", {"a": None, "b": ["é"], "c": True}, '|["é"]|true'),
        ("{{ order.items }} {{ range }}", {"order": {"items": 2}, "range": "far"}, "2 far"),
        ("{{ text }} {{ Text }}", {"Text": "big", "text": "small"}, "small big"),
        ("{{ note | default('none') }}\n", {"x": 1}, "none\n"),
        ("{{ text }}", {"text": "{{ 7 * 7 }} <b>"}, "{{ 7 * 7 }} <b>"),
        ("{{ row }}", {"a": 1}, json.dumps({"a": 1})),
    ],
)
def test_template(source, row, prompt):
    assert PromptTemplate(source).fill(row) == prompt


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("Label {text}", "uses no column"),
        ("{{ text", "line 1"),
        ("{{ text | nope }}", "nope"),
        ("{{ txt }}", "'txt' is undefined"),
        ("{{ a_b }}", "'a_b' is undefined"),
        ("{{ text.__class__ }}", "unsafe"),
        ("{{ text + 1 }}", "TypeError"),
    ],
)
def test_a_template_that_cannot_work_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause):
        PromptTemplate(source).fill({"text": "x", "A B": 1, "a-b": 2})
