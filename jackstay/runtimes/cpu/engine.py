"""The decode loop's one step."""

from collections.abc import Iterator
from dataclasses import dataclass

from jackstay.build.openvino_engine import Floats
from jackstay.errors import JackstayError
from jackstay.runtimes.cpu.blocks import BlockPool
from jackstay.runtimes.cpu.decoding import Decision, Decoding
from jackstay.runtimes.cpu.runner import Runner
from jackstay.runtimes.cpu.scheduler import Chunk, Scheduler, Sequence, StepLimits
from jackstay.runtimes.protocol import Update

Event = tuple[Decoding, Update | JackstayError]


@dataclass(slots=True)
class _Turn:
    """One job's part in a step."""

    decoding: Decoding
    chunk: Chunk
    decisions: list[Decision]


class Engine:
    """Not thread-safe: one thread adds, cancels and steps."""

    def __init__(self, runner: Runner, limits: StepLimits, prefix_cache: bool) -> None:
        self._runner = runner
        pool = BlockPool(runner.num_blocks, runner.block_size, prefix_cache)
        self.scheduler = Scheduler(pool, limits, runner.copy_block)
        self._decodings: dict[Sequence, Decoding] = {}

    @property
    def is_idle(self) -> bool:
        return not self._decodings

    def add(self, decoding: Decoding) -> None:
        self._decodings[decoding.sequence] = decoding
        self.scheduler.add(decoding.sequence)

    def remove(self, decoding: Decoding) -> None:
        if self._decodings.pop(decoding.sequence, None):
            self.scheduler.remove(decoding.sequence)

    def step(self) -> Iterator[Event]:
        turns = []
        for chunk in self.scheduler.schedule():
            decoding = self._decodings[chunk.sequence]
            try:
                decisions = [decoding.cursor.compute_decision()] if chunk.sample_offsets else []
                turns.append(_Turn(decoding, chunk, decisions))
            except JackstayError as error:
                self.remove(decoding)
                yield decoding, error
        if not turns:
            return
        hidden = self._runner.forward([turn.chunk for turn in turns])
        masks = [decision.mask for turn in turns for decision in turn.decisions]
        logits = iter(self._runner.compute_logits(hidden, masks))
        for turn in turns:
            decoding = turn.decoding
            try:
                self._settle(turn, [next(logits) for _ in turn.decisions])
            except JackstayError as error:
                self.remove(decoding)
                yield decoding, error
                continue
            if decoding.cursor.finish_reason:
                self.remove(decoding)
            if decoding.cursor.finish_reason or (decoding.job.stream and turn.decisions):
                yield decoding, decoding.take_update()

    def _settle(self, turn: _Turn, logits: list[Floats]) -> None:
        self.scheduler.record(turn.chunk.sequence, turn.chunk.end)
        for decision, row in zip(turn.decisions, logits, strict=True):
            turn.decoding.choose(row, decision.mask)
