"""Guides as values, and the final check. None of this needs a grammar engine, but for Lark."""

import json
import pickle
import socket
import subprocess
import sys

import pytest

from jackstay.errors import CheckFailedError, GuideError
from jackstay.guides import Guide
from jackstay.guides.limits import MAX_GUIDE_BYTES


@pytest.mark.parametrize(
    ("guide", "good", "bad"),
    [
        (Guide.json(), ["{}", '[1, {"a": null}]'], ["1", '"a"', "[NaN]", "{} {}", "", "[" * 9999]),
        (Guide.json_schema(list[int]), ["[1]", f"[{10**30}]"], ['["1"]', "[true]"]),
        (Guide.json_schema('\ufeff{"maximum": 5}'), ["-1e999"], ["1e999"]),
        (Guide.json_schema({"pattern": r"^\d\s$"}), ['"1 "'], ['"٣ "', '"1\u00a0"', '"1 \\n"']),
        (Guide.json_schema({"type": "integer"}), ["1e2"], ["1e-999", "1.0000000000000000001"]),
        (Guide.json_schema(dict[str, int]), ['{"a": 1, "b": 2}'], ['{"a": 1, "a": 1}']),
        (Guide.json_schema({"pattern": r"\B"}), ['"aa"'], ['"aéa"']),
        (Guide.regex(r"\w+\s\d$"), ["a 1", "a\v1"], ["é 1", "a ٣", "a 1\n", "a 12"]),
        (Guide.regex(r"(?i)[a-c]\p{Greek}\u00e9"), ["Bλé", "bΛÉ"], ["dλé", "aaé"]),
        (Guide.regex(r"(?<x>\w)\k<x>(?<!aa)"), ["bb"], ["ab", "aa"]),
        (Guide.regex(r"[[:punct:]][]a][^]"), ["$]\n"], ["aaa"]),
        (Guide.regex("a{1500}"), ["a" * 1500], ["a" * 1499]),
        (Guide.choice(["a|b", ""]), ["a|b", ""], ["a", "a|b "]),
        (Guide.ebnf('root ::= "(" root ")" root | ""'), ["", "(())" * 5000], ["(", "())"]),
        (Guide.ebnf('root ::= (\n"a" # one\r\n| [^a-y]\n)\n  | "\\x41b"'), ["z", "Ab"], ["b"]),
        (Guide.ebnf('root ::= 2d\n2d ::= "a" | "b" | [x-z] | "ab"'), ["b", "y", "ab"], ["c", "ba"]),
        (Guide.lark('start: "a" N\nN: /[0-9]+/'), ["a12"], ["a", "a1b"]),
    ],
    ids=lambda value: value.kind if isinstance(value, Guide) else "",
)
def test_the_final_check(guide, good, bad):
    assert [text for text in good if not guide.matches(text)] == []
    assert [text for text in [*bad, "\ud800"] if guide.matches(text)] == []


@pytest.mark.parametrize(
    ("make", "source", "message"),
    [
        (Guide.json_schema, "", "empty"),
        (Guide.json_schema, '{"a": ', "line 1 column 7"),
        (Guide.json_schema, '{"const": 1e999}', "1e999 is too large"),
        (Guide.json_schema, {"if": [], "then": False}, "bad schema at #/if"),
        (Guide.json_schema, "[1]", "must be a JSON object"),
        (Guide.json_schema, '{"const": "\\ud800"}', "not valid JSON"),
        (
            Guide.json_schema,
            {"items": {"type": "decimal"}},
            '#/items/type: "decimal" is not a type',
        ),
        (Guide.json_schema, {"items": {"pattern": "(a"}}, "#/items/pattern: bad regex"),
        (Guide.json_schema, {"items": {"$ref": "#/$defs/gone"}}, "#/items.*gone"),
        (Guide.json_schema, '{"not": ' * 200 + "{}" + "}" * 200, "more than 128 levels"),
        (Guide.json_schema, "[" * 100_000, "nested too deeply"),
        (Guide.json_schema, object(), "neither a schema"),
        (Guide.regex, "ab(c", "position 2"),
        (Guide.regex, "a**", "position 2: there is nothing to repeat"),
        (Guide.regex, "a^b", "no text matches"),
        (Guide.regex, "(?!a)a", "no text matches"),
        (Guide.regex, "(" * 200 + ")" * 200, "more than 128 deep"),
        (Guide.regex, "(a{1000}){1000}", "more than 100000 characters"),
        (Guide.regex, "(?<!b)(((a?){1000}){1000}){1000}", "repeats too much"),
        (Guide.regex, "a" * (MAX_GUIDE_BYTES + 1), "the limit is"),
        (Guide.ebnf, 'root ::= "a"\n  size', "line 2, column 3: the rule size is not defined"),
        (Guide.ebnf, 'start ::= "a"', "no rule named root"),
        (Guide.ebnf, 'root ::= "a" x\nx ::= x "!"', "x can never end"),
        (Guide.choice, [], "one option or more"),
        (Guide.choice, ["a", 2], "option 1"),
        (Guide.choice, "abc", "not one string"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_guide_is_refused_by_place(make, source, message):
    with pytest.raises(GuideError, match=message):
        make(source)


def test_a_reference_opens_no_file_and_no_url(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for target in (path.as_uri(), str(path), url):
            with pytest.raises(GuideError, match="never opened"):
                Guide.json_schema({"$ref": target})
        assert Guide.json_schema({"$schema": url, "type": "null"}).matches("null")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def doubling_schema(depth):
    definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{depth}": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("guide", "text"),
    [
        (Guide.regex(r"(a|aa)+(?<!b)\1c"), "a" * 200 + "bc"),
        (Guide.json_schema({"not": {"pattern": r"^(a|aa)+\1c"}}), json.dumps("a" * 200 + "bc")),
        (Guide.json_schema(doubling_schema(60)), "1"),
        (Guide.ebnf('root ::= root root "" | root root "b" | "a"'), "a" * 5000),
    ],
    ids=["regex", "pattern under not", "references", "ebnf"],
)
def test_a_check_that_would_never_end_fails(guide, text, monkeypatch):
    monkeypatch.setattr("jackstay.guides.guide.MAX_CHECK_S", 0.1)
    with pytest.raises(CheckFailedError, match="could not be checked"):
        guide.check(text)


def test_nested_quantifiers_take_linear_time():
    with pytest.raises(CheckFailedError, match="does not match"):
        Guide.regex("(a+)+b").check("a" * 100_000)


def test_guides_are_values():
    guide = Guide.json_schema({"type": "string"})
    assert {guide, pickle.loads(pickle.dumps(guide)), Guide.json_schema(str)} == {guide}
    assert guide != Guide.json_schema(str, extra_properties=True)
    assert guide.source in guide.describe()


def test_checking_imports_nothing_heavy():
    script = """
import sys
from jackstay.guides import Guide
assert Guide.json().matches("{}") and Guide.ebnf('root ::= "a"').matches("a")
assert not {"torch", "transformers", "xgrammar", "llguidance"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
