"""Chunks laid out as the index arrays of one ragged batch."""

from collections.abc import Sequence

from jackstay.engine.sequence import Chunk


def round_up_rows(num_rows: int) -> int:
    """OpenVINO generates code for each new row count, which takes a step's time and 2 MiB.

    These sixty or so sizes can all be warmed up, and waste about 3% of the rows.
    """
    spacing = min(1 << max(num_rows.bit_length() - 4, 0), 8 if num_rows <= 288 else 64)
    return -(-num_rows // spacing) * spacing


class Batch:
    def __init__(
        self,
        chunks: Sequence[Chunk],
        min_rows: int,
        min_product_rows: int,
        scratch_block: int,
        block_size: int,
    ) -> None:
        """A chunk of fewer than `min_rows` tokens feeds some earlier ones again, to no effect.

        The batch, and its rows that sample, are padded to `min_product_rows` or more.
        """
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.past_lens: list[int] = []
        self.subsequence_begins = [0]
        self.block_indices: list[int] = []
        self.block_indices_begins = [0]
        self.sample_rows: list[int] = []
        for chunk in chunks:
            start = max(min(chunk.start, chunk.end - min_rows), 0)
            repeated = chunk.sequence.tokens[start : chunk.start]
            first_row = len(self.token_ids) + len(repeated)
            self.sample_rows += [first_row + offset for offset in chunk.sample_offsets]
            self._append(repeated + chunk.token_ids, start, chunk.sequence.table.blocks)

        self.num_samples = len(self.sample_rows)
        self.sample_rows += [0] * (
            round_up_rows(max(self.num_samples, min_product_rows)) - self.num_samples
        )
        num_rows = round_up_rows(max(len(self.token_ids), min_product_rows))
        while num_missing := num_rows - len(self.token_ids):
            self._append([0] * min(num_missing, block_size), 0, [scratch_block])

    def _append(self, token_ids: list[int], start: int, blocks: list[int]) -> None:
        self.token_ids += token_ids
        self.positions += range(start, start + len(token_ids))
        self.past_lens.append(start)
        self.subsequence_begins.append(len(self.token_ids))
        self.block_indices += blocks
        self.block_indices_begins.append(len(self.block_indices))
