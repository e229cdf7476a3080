"""What a batch is asked to do."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from jackstay.client.batch.formats import check_name
from jackstay.client.batch.inputs import Source
from jackstay.client.batch.inputs.delimited import Quoting
from jackstay.client.batch.labelling.chart import check_chart_name
from jackstay.client.batch.labelling.gold import Gold
from jackstay.client.batch.labelling.labels import list_choices
from jackstay.client.batch.template import Messages, MessagesColumn, Template, fold
from jackstay.client.requests import Options, build_request
from jackstay.errors import RequestError
from jackstay.guides import Guide

DEFAULT_NUM_EXAMPLES = 8

_USUAL_MAX_TOKENS = 4096
"""A server's default limit."""
_WORDING_OPTIONS = ("system", "raw", "reply_prefix", "describe_guide")
_OPTIONS_THAT_ALLOW_SCORING = {
    *_WORDING_OPTIONS,
    *("max_tokens", "seed", "grammar_engine", "logprobs", "cache_salt", "timeout_s"),
}


@dataclass(frozen=True)
class Job:
    """`jackstay batch` has a flag for each field, and its help explains them."""

    input: Source
    output: Path | None
    """Without one nothing is stored, so the batch cannot be resumed."""
    template: Template
    guide: Guide | None = None
    options: Options = field(default_factory=Options)
    quoting: Quoting = "auto"
    limit: int | None = None
    gold: str | None = None
    examples: Source | None = None
    num_examples: int = DEFAULT_NUM_EXAMPLES
    embeddings: str | None = None
    calibrate: bool = False
    chart: Path | None = None

    def __post_init__(self) -> None:
        """Refuses a job that cannot work, before any file is touched or a model is loaded."""
        build_request("", self.guide, self.options)
        if self.output is not None:
            check_name(self.output)
        if self.chart is not None:
            check_chart_name(self.chart)
        if fault := self._find_fault():
            raise RequestError(fault)

    @cached_property
    def choices(self) -> list[str]:
        """Empty unless the guide is a choice."""
        return list_choices(self.guide)

    @property
    def max_tokens(self) -> int:
        return self.options.get("max_tokens") or _USUAL_MAX_TOKENS

    def fill(self, row: dict[str, Any]) -> str | Messages:
        return self.template.fill(self._hide_gold(row))

    def extract_text(self, row: dict[str, Any]) -> str:
        return self.template.extract_text(self._hide_gold(row))

    def read_gold(self, row: Any) -> Any:
        """The row's right answer, or None."""
        return self._gold.read(row) if self._gold else None

    def describe(self) -> dict[str, Any]:
        """What must stay the same over a batch's runs. Limits and sampling may change."""
        guide = self.guide
        wording = [self.options.get(name) or None for name in _WORDING_OPTIONS]
        hidden_columns = [self.gold] if self.gold and self.template.uses_whole_row else []
        return {
            "prompt": [self.template.source, *wording, *hidden_columns],
            "guide": guide and [guide.kind, guide.source, guide.extra_properties],
            "source of quotes": self.options.get("quote_source"),
            "calibration setting": self.calibrate or None,
        }

    @cached_property
    def _gold(self) -> Gold | None:
        return None if self.gold is None else Gold(self.gold, self.guide)

    def _hide_gold(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._gold.hide(row) if self._gold else row

    def _find_fault(self) -> str | None:
        has_examples = self.examples is not None
        if self.limit is not None and self.limit < 1:
            return "--limit must be at least 1"
        if self.num_examples < 0:
            return "--num-examples must be at least 0"
        if has_examples and self.gold is None:
            return "--examples needs --gold, the column that holds their answers"
        if self.chart is not None and self.gold is None:
            return "--chart needs --gold, the column that holds the right answers"
        if not has_examples and (self.embeddings or self.num_examples != DEFAULT_NUM_EXAMPLES):
            return "--embeddings and --num-examples go with --examples"
        if self.options.get("raw") and (has_examples or isinstance(self.template, MessagesColumn)):
            return "--raw sends no chat turns, so it cannot go with --examples or --messages"
        if self.gold is not None and fold(self.gold) in map(fold, self.template.columns):
            return f"the prompt uses the gold column {self.gold!r}, which gives the answer away"
        if self.calibrate and len(self.choices) < 2:
            return "--calibrate needs a choice of two options or more"
        given = {name for name, value in self.options.items() if value}
        if self.calibrate and (others := given - _OPTIONS_THAT_ALLOW_SCORING):
            flag = min(others).replace("_", "-")
            return f"--calibrate scores the options and generates nothing, so it takes no --{flag}"
        return None
