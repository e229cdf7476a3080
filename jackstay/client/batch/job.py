"""What a batch is asked to do, and whether stored results belong to it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jackstay.client.batch.formats import JsonLines, Table, choose_format, is_table
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.rows import Row, read_rows
from jackstay.client.batch.template import PromptTemplate
from jackstay.client.requests import Options
from jackstay.errors import RequestError, SetupError
from jackstay.guides import Guide


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    template: PromptTemplate
    guide: Guide | None = None
    options: Options = field(default_factory=Options)

    @property
    def journal_path(self) -> Path:
        return self.output.with_name(f"{self.output.name}.jackstay")

    def start(self, journal: Journal) -> None:
        """Copy the input into the journal. An unusable one is refused before any request."""
        facts = self._describe()
        journal.start(self._survey(facts), facts)

    def check_is_same(self, stored: dict[str, Any]) -> None:
        facts = self._describe()
        for _ in self._survey(facts):
            pass
        if changed := [
            name for name in ("input", "prompt", "guide") if facts[name] != stored[name]
        ]:
            raise SetupError(
                f"{self.output} holds the results of another {' and '.join(changed)}: "
                "choose another output, or delete this one to start again"
            )

    def output_format(self, facts: dict[str, Any]) -> JsonLines | Table:
        is_schema = self.guide is not None and self.guide.kind == "json_schema"
        schema = json.loads(facts["guide"][1]) if is_schema else None
        properties = schema.get("properties", ()) if isinstance(schema, dict) else ()
        return choose_format(self.output, facts["columns"], list(properties))

    def _describe(self) -> dict[str, Any]:
        """Limits and sampling are left out, so that a retry may raise `max_tokens`."""
        options, guide = self.options, self.guide
        wording = ("system", "raw", "reply_prefix", "describe_guide")
        return {
            "prompt": [self.template.source, *(options.get(name) or None for name in wording)],
            "guide": guide and [guide.kind, guide.source, guide.extra_properties],
        }

    def _survey(self, facts: dict[str, Any]) -> Iterator[Row]:
        """Yield the rows, then add their digest and columns to `facts`. A pipe is read once."""
        digest = hashlib.sha256()
        columns: dict[str, None] = {}
        first_problem, is_usable = None, False
        for row in read_rows(self.input, self.template.columns):
            digest.update(json.dumps(row.content).encode())
            if not row.problem and is_table(self.output):
                columns.update(dict.fromkeys(row.content))
            if not is_usable:
                problem = row.problem or self._template_problem(row)
                is_usable = problem is None
                first_problem = first_problem or f"line {row.line}: {problem}"
            yield row
        if first_problem is None:
            raise RequestError(f"{self.input} has no rows")
        if not is_usable:
            raise RequestError(f"no row of {self.input} can be used; {first_problem}")
        facts.update(input=digest.hexdigest(), columns=list(columns))

    def _template_problem(self, row: Row) -> str | None:
        try:
            self.template.fill(row.content)
        except RequestError as error:
            return str(error)
        return None
