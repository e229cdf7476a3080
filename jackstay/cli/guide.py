"""`jackstay guide`, and the flags with which other commands take a guide."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from jackstay.config import BackendName
from jackstay.errors import RequestError
from jackstay.guides import Guide
from jackstay.guides.files import read_grammar, read_schema, read_text

app = App(name="guide", help="Work with guides, without a server.")


@Parameter(name="*", group="Guide (at most one)", negative="")
@dataclass(frozen=True)
class GuideFlags:
    json: bool = False
    """Any JSON object or array."""
    schema: Path | None = None
    """A file with a JSON Schema."""
    regex: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """A regular expression that the whole reply matches."""
    grammar: Path | None = None
    """A file with an EBNF or Lark grammar."""
    choice: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, json_list=False)] = (
        None
    )
    """One allowed reply; repeat the flag for each."""
    extra_properties: bool = False
    """With --schema, allow the keys that the schema does not list but permits."""

    def to_guide(self) -> Guide | None:
        names = ("json", "schema", "regex", "grammar", "choice")
        given = [f"--{name}" for name in names if getattr(self, name) not in (None, False)]
        if len(given) > 1:
            raise RequestError(f"give one guide, not {' and '.join(given)}")
        if self.extra_properties and self.schema is None:
            raise RequestError("--extra-properties goes with --schema")
        if self.schema is not None:
            return read_schema(self.schema, self.extra_properties)
        if self.regex is not None:
            return Guide.regex(self.regex)
        if self.grammar is not None:
            return read_grammar(self.grammar)
        if self.choice is not None:
            return Guide.choice(self.choice)
        return Guide.json() if self.json else None


_NO_GUIDE = GuideFlags()


@app.command
def check(
    model: str = "smollm2-135m",
    *,
    flags: GuideFlags = _NO_GUIDE,
    backend: BackendName = "cpu",
    grammar_engine: Literal["auto", "llguidance", "xgrammar"] = "auto",
    text: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    text_file: Path | None = None,
    quote_source: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    show_grammar: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Say whether a guide compiles, what enforces each keyword, and whether a text would pass.

    The exit status is 1 if the guide is refused or the text would not pass.

    Example: `jackstay guide check tinyllama --backend cpp --schema order.json --text-file a.json`

    Parameters
    ----------
    model
        An alias, a hub id or a folder. Only its tokenizer is fetched.
    backend
        The backend to check for. None of them needs a GPU here.
    grammar_engine
        The engine that requests will name or, on pytorch, that the server is started with.
    text
        A sample reply.
    text_file
        A file with a sample reply. One line break at its end is dropped.
    quote_source
        The text that quotes come from.
    show_grammar
        Also print the grammar that the engine is given.
    """
    from jackstay.backends import get_backend
    from jackstay.guides import Compiler
    from jackstay.guides.report import describe_enforcement, judge_sample

    if (guide := flags.to_guide()) is None:
        raise RequestError("give a guide: --json, --schema, --regex, --grammar or --choice")
    if text is not None and text_file:
        raise RequestError("give --text or --text-file, not both")
    if quote_source is not None:
        guide = guide.quoting(quote_source)
    sample = read_text(text_file).removesuffix("\n") if text_file else text
    target = get_backend(backend)
    engines = target.list_grammar_engines(grammar_engine)
    with Compiler.for_model(model, engines=engines, as_text=target.takes_grammar_text) as compiler:
        compiled = compiler.compile(guide, grammar_engine)
        print(f"The guide compiles for {model} on {backend}, with {compiled.engine}.")
        print(*describe_enforcement(compiled), sep="\n")
        if show_grammar:
            print(compiled.grammar)
        if sample is not None:
            verdict = judge_sample(compiled, sample)
            print(*verdict.lines, sep="\n")
            if not verdict.is_passed:
                sys.exit(1)
