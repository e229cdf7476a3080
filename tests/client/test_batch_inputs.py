"""Files as people save them are read right, or refused with the cause."""

import csv
import json
from datetime import date

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jackstay.client.batch import PromptTemplate
from jackstay.client.batch.inputs import read_rows
from jackstay.client.batch.inputs.row import MAX_ROW_CHARS
from jackstay.errors import RequestError

TEMPLATE = PromptTemplate("{{ id }}:{{ review_text }}")
PROMPTS = ["1:Süß, really", "2:a; b\nc"]
CLEAN = 'id,review_text\n1,"Süß, really"\n2,"a; b\nc"\n'
SEMICOLONS = 'id;review_text\n1;Süß, really\n2;"a; b\nc"\n'
JSONL = '{"id": 1, "review_text": "Süß, really"}\n{"id": 2, "review_text": "a; b\\nc"}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", template=TEMPLATE, quoting="auto"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = read_rows(path, template.columns, [], quoting)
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
        json.dumps([*map(json.loads, JSONL.splitlines())]),
        "\ufeff" + json.dumps([*map(json.loads, JSONL.splitlines())], indent=2),
    ],
)
def test_jsonl(read, content, name):
    assert read(content, name) == PROMPTS


TEXT = PromptTemplate("{{ text }}")
KETTLE = ['"Great kettle', "bad one", 'It is 12"', "ok"]


def plain_tsv(texts, header):
    return f"{header}\n" + "".join(header.replace("text", text) + "\n" for text in texts)


@pytest.mark.parametrize("header", ["text", "id\ttext", "text\tid"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Great" is the word', "ok"],
        ['"Quoted"', *["filler"] * 200, '"Never closed'],
        ['"Quoted"', 'a 12" pan'],
        [*KETTLE, '"Great" is the word'],
    ],
)
def test_a_tsv_that_breaks_strict_quoting_anywhere_is_plain(read, texts, header):
    assert read(plain_tsv(texts, header), "rows.tsv", TEXT) == texts


@pytest.mark.parametrize("header", ["text", "id\ttext", "text\tid"])
def test_a_tsv_that_can_be_read_both_ways_needs_the_flag(read, header):
    content = plain_tsv(KETTLE, header)
    with pytest.raises(RequestError, match=r"line 2 .*2 rows.*4 rows.* --quoting"):
        read(content, "rows.tsv", TEXT)
    assert read(content, "rows.tsv", TEXT, "plain") == KETTLE
    assert len(read(content, "rows.tsv", TEXT, "quoted")) == 2


def test_a_short_row_does_not_make_a_plain_tsv_quoted(read):
    texts = [*KETTLE, 'a 12" pan']
    *rows, short = read(plain_tsv(texts, "id\ttext") + "cut off\n", "rows.tsv", TEXT)
    assert (rows, "this row has 1" in short) == (texts, True)


def test_a_tsv_as_excel_writes_it_is_quoted(read):
    assert read('id\ttext\r\n1\t"say ""hi"""\r\n', "rows.tsv", TEXT) == ['say "hi"']
    assert read('id\ttext\n1\t"a\nb"\n2\t"c\td"\n', "rows.tsv", TEXT) == ["a\nb", "c\td"]


def test_a_json_array_keeps_its_digits_and_reports_an_item_that_is_no_row(read):
    content = '[{"text": 0.12345678901234567890}, 7, {"text": 123456789012345678901234567890}]'
    expected = ["0.12345678901234567890", "not a JSON object", "123456789012345678901234567890"]
    assert read(content, "rows.json", TEXT) == expected


def test_a_workbook_is_read_from_the_sheet_and_row_that_name_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    rows = [[], ["Reviews"], [], ["ID", "Review Text", "Day"], [1, "Süß", date(2024, 5, 1)], []]
    for row in [*rows, [2.5, "#N/A", None]]:
        sheet.append([None, *row])
    book.save(tmp_path / "rows.xlsx")
    notes = []
    first, second = read_rows(tmp_path / "rows.xlsx", TEMPLATE.columns, notes)
    assert (first.place, TEMPLATE.fill(first.content)) == ("sheet row 5", "1:Süß")
    assert first.content["Day"] == "2024-05-01"
    assert second.content == {"ID": 2.5, "Review Text": "#N/A", "Day": ""}
    assert ("'Data'" in notes[0], "sheet row 4 is the header" in notes[1]) == (True, True)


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
        ('{"id": ' + "[" * 600 + "]" * 600 + "}", "nested more than"),
    ],
    ids=["cut", "array", "twice", "infinite", "deep", "nested"],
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
        ('[{"id": 1, "review_text": ""}, {"id":', "rows.json", "array after 1 items"),
        ('[{"id": 1, "id": 2}]', "rows.json", "'id' is there twice"),
        (CLEAN, "rows.xlsx", "not a workbook"),
        (CLEAN, "rows.parquet", "not a Parquet file"),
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
        (
            "{{ n|trim }}{{ n ~ 'x' }}{{ [n, n]|join }}{{ '%s' % n }}{{ n|length }}",
            {"n": None},
            "x0",
        ),
        (
            "{{ n is none }} {{ n == none }} {{ n|tojson }} {{ n or 1 }}",
            {"n": None},
            "true true null 1",
        ),
        (
            "{{ b|upper }} {{ b is true }} {{ d|trim }}",
            {"b": True, "d": {"a": None}},
            'TRUE true {"a": null}',
        ),
        ("{{ self }} {{ self|upper }} {{ row.self }}", {"self": "me"}, "me ME me"),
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
