"""`jackstay guide`, and the flags with which other commands take a guide."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from jackstay.errors import RequestError
from jackstay.guides import Guide
from jackstay.guides.files import read_grammar, read_schema

app = App(name="guide", help="Work with guides, without a server.")


@Parameter(name="*", group="Guide (at most one)", negative="")
@dataclass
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
