import gc
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import llguidance
import psutil
import pytest

from jackstay.errors import GuideError
from jackstay.guides import Compiler, Guide
from jackstay.guides.cache import SharedCache
from jackstay.guides.grammar.expr import Rule
from jackstay.guides.worker import Worker

LARK = Guide.lark('start: "n=" %json {"type": "integer", "maximum": 5}')


def test_a_guide_is_compiled_once(compiler):
    guide = Guide.regex("once[0-9]")
    assert compiler.cached(guide) is None
    with ThreadPoolExecutor(4) as threads:
        results = set(threads.map(compiler.compile, [guide] * 8))
    assert results == {compiler.cached(Guide.regex("once[0-9]"))}


def test_the_cache_drops_what_was_used_longest_ago():
    cache = SharedCache(max_entries=3, max_bytes=10)
    for key, size in [("a", 1), ("b", 1), ("c", 1), ("a", 1), ("d", 1)]:
        cache.get(key, lambda key=key, size=size: (key, size))
    assert [cache.peek(key) for key in "abcd"] == ["a", None, "c", "d"]
    cache.get("e", lambda: ("e", 9))
    assert [cache.peek(key) for key in "acde"] == [None, None, "d", "e"]


def test_a_recursive_guide_leaves_no_rules_behind():
    def count_rules():
        gc.collect()
        return sum(type(each) is Rule for each in gc.get_objects())

    before = count_rules()
    Guide.json_schema({"items": {"$ref": "#"}}).parsed.translate("llguidance")
    assert count_rules() <= before


def test_auto_chooses_the_engine(compiler):
    guide = Guide.ebnf('root ::= "(" root ")" | "x"')
    assert compiler.compile(guide).engine == "llguidance"
    assert compiler.compile(guide, "xgrammar").engine == "xgrammar"
    with pytest.raises(GuideError, match="'outlines' is unknown"):
        compiler.compile(Guide.json(), "outlines")


def test_lark(compiler):
    compiled = compiler.compile(LARK)
    assert compiled.allows("n=5")
    assert not compiled.allows("n=6")
    with pytest.raises(GuideError, match="needs llguidance"):
        compiler.compile(LARK, "xgrammar")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start: missing", "missing"),
        ('start: "go " stuck\nstuck: stuck "!"', "stuck can never end"),
        ('start: "a" | "b" stuck\nstuck: ("!" | "?") stuck', "stuck can never end"),
        ('start: "a" | "b" LONG{1000}\nLONG: /a{1000}/', "more than 100000 characters"),
        ('start: "a" <[3]>', "special token"),
        ("start: x\nx[max_tokens=2]: /.*/", "max_tokens"),
        ('start: x\nx [stop="!"]: /.*/', "stop"),
    ],
)
def test_bad_lark_is_refused(compiler, source, message):
    with pytest.raises(GuideError, match=message):
        compiler.compile(Guide.lark(source))


def test_as_text_gives_grammars_that_the_engines_take_as_they_are(padded_tokenizer):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    guide = Guide.json_schema({"type": "array", "items": {"enum": ["é", 1]}})
    with Compiler(padded_tokenizer, engines=["xgrammar"], as_text=True) as compiler:
        grammar = xgrammar.Grammar.from_ebnf(compiler.compile(guide).grammar)
        assert compiler.compile(guide).allows("[1]")
        with pytest.raises(GuideError, match="not available on this backend"):
            compiler.compile(guide, "llguidance")
    assert accepts(grammar, '["é", 1]')
    assert not accepts(grammar, '["é",  1]')
    with Compiler(padded_tokenizer, engines=["llguidance"], as_text=True) as compiler:
        assert llguidance.LLMatcher.validate_grammar(compiler.compile(guide).grammar) == ""


def test_large_guides_compile(compiler):
    options = [f"option {number} of many" for number in range(20_000)]
    assert compiler.compile(Guide.choice(options)).allows(options[-1])
    members = {f"key{n}": {"type": "integer", "description": "x" * 1100} for n in range(2000)}
    guide = Guide.from_wire("json_schema", json.dumps({"properties": members}))
    assert len(guide.source) > 2 * 2**20
    assert compiler.compile(guide).allows('{"key7": 1, "key1999": 2}')


def test_a_wide_tagged_union_is_exact(compiler):
    branches = [
        {"type": "object", "properties": {"tag": {"const": number}}, "required": ["tag"]}
        for number in range(3000)
    ]
    compiled = compiler.compile(Guide.json_schema({"oneOf": branches}))
    assert compiled.is_exact
    assert compiled.allows('{"tag": 2999}')


def test_a_long_chain_of_rules_does_not_overflow_the_stack(compiler):
    schema = {"properties": {f"k{number}": {"type": "null"} for number in range(5000)}}
    assert compiler.compile(Guide.json_schema(schema)).allows('{"k4999": null}')


def load_unruly_jobs():
    def handle(job):
        if job == "crash":
            os.abort()
        if job == "grow":
            return bytearray(2**31)
        while job == "spin":
            pass
        return job

    return handle


@pytest.mark.parametrize("job", ["crash", "grow", "spin"])
def test_an_unruly_job_fails_alone(job):
    worker = Worker(load_unruly_jobs, limit_s=0.7)
    try:
        with ThreadPoolExecutor() as threads:
            unruly = threads.submit(worker.run, job)
            assert worker.run("during") == "during"
            with pytest.raises(GuideError, match="too complex"):
                unruly.result()
        assert worker.run("after") == "after"
    finally:
        worker.close()


def test_a_worker_that_was_killed_starts_again_and_closes():
    before = set(psutil.Process().children())
    worker = Worker(load_unruly_jobs)
    worker.run("first")
    (process,) = set(psutil.Process().children()) - before
    process.kill()
    process.wait()
    assert worker.run("second") == "second"
    worker.close()
    assert set(psutil.Process().children()) <= before


def test_an_idle_worker_gives_its_memory_back():
    worker = Worker(load_unruly_jobs, max_idle_s=0.01)
    first = psutil.Process().children()
    assert worker.run("first") == "first"
    while set(psutil.Process().children()) - set(first):
        time.sleep(0.01)
    assert worker.run("second") == "second"
    worker.close()
