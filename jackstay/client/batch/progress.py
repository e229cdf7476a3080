"""How far a run has come."""

from dataclasses import dataclass, field

from jackstay.client.batch.labelling.report import Report


@dataclass
class Progress:
    num_rows: int = 0
    num_resumed: int = 0
    """Rows that an earlier run answered."""
    num_answered: int = 0
    num_failed: int = 0
    num_cut: int = 0
    """Rows whose free text ended at the token limit."""
    num_waiting: int = 0
    """Requests that wait for the server to come back, or to have room."""
    preparation: str = ""
    """What is being done before the first row can be asked."""
    messages: list[str] = field(default_factory=list)
    """Notes on the input, and the first few failures."""
    report: Report = field(default_factory=Report)
    """Filled in when the run ends."""

    @property
    def num_finished(self) -> int:
        return self.num_resumed + self.num_answered + self.num_failed

    def note(self, *notes: str) -> None:
        self.messages += (f"note: {note}" for note in notes)
