"""What a runtime sees of a guide."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from jackstay.guides.guide import Guide
from jackstay.guides.translation import GrammarEngine, Keyword, Seam

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Matcher(Protocol):
    """One reply's place in its grammar. A dead end or a passed limit raises `GuideError`."""

    def fill_bitmask(self, bitmask: "NDArray[np.int32]") -> None:
        """Set bit `i % 32` of word `i // 32` for each token `i` that may come next.

        The array has `ceil(num_logits / 32)` words. End tokens are set exactly where the text may
        end; other special tokens and padding never are.
        """

    def consume(self, token_ids: Sequence[int]) -> None:
        """Advance over tokens that the grammar allows. End tokens are never consumed."""

    def compute_forced_tokens(self) -> list[int]:
        """The tokens that must come next, less any whose split depends on what follows."""

    def count_allowed(self, token_ids: Sequence[int]) -> int:
        """How many of these tokens could be consumed in a row. Changes nothing."""

    def can_end(self) -> bool:
        """Whether the text so far is a whole reply."""

    def is_finished(self) -> bool:
        """Whether nothing but an end token can follow."""

    def fork(self) -> "Matcher":
        """An independent copy at the same place."""


class CompiledGuide(Protocol):
    @property
    def guide(self) -> Guide: ...

    @property
    def engine(self) -> GrammarEngine: ...

    @property
    def grammar(self) -> str:
        """The source that `engine` compiled: EBNF for xgrammar, Lark for llguidance."""

    @property
    def is_exact(self) -> bool:
        """False where the masks are looser than the guide, so that the final check decides.

        Even exact masks let a key that the schema does not list come twice, which fails the check.
        """

    @property
    def unmasked(self) -> tuple[Keyword, ...]:
        """What only the final check enforces."""

    @property
    def has_quotes(self) -> bool:
        """Whether the guide wants a `quote_source`."""

    @property
    def seam(self) -> Seam:
        """Unless "none", a space that the masks begin with is no part of the reply."""

    def new_matcher(self) -> Matcher: ...

    def allows(self, text: str) -> bool:
        """Whether the masks can produce this text as a whole reply."""

    def find_mismatch(self, text: str) -> int | None:
        """The first character that the masks refuse: the text's length if they want more."""
