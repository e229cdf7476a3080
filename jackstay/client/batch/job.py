"""What a batch is asked to do, and whether stored results belong to it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jackstay.client.batch.formats import JsonLines, Table, choose_format, is_table
from jackstay.client.batch.journal import Journal
from jackstay.client.batch.survey import Survey
from jackstay.client.batch.template import PromptTemplate
from jackstay.client.requests import Options
from jackstay.errors import SetupError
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
        survey = Survey(self.input, self.template, lists_columns=is_table(self.output))
        journal.start(survey.read(), lambda: self._describe() | survey.facts())

    def check_is_same(self, stored: dict[str, Any]) -> None:
        survey = Survey(self.input, self.template, lists_columns=False)
        for _ in survey.read():
            pass
        facts = self._describe() | survey.facts()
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
