"""A model without tensors, whose replies go wrong if the cache ever holds the wrong tokens."""

from itertools import count

import numpy as np

from jackstay.core.runtime import Job
from jackstay.engine.decoding import Decoding
from jackstay.engine.engine import Engine
from jackstay.engine.runner import sample_on_host

NUM_LOGITS = 6
END = 0
_request_ids = count(1)


def next_token(context):
    """Depends on every token, yet repeats itself often enough for drafts to be right."""
    digest = hash(tuple(context))
    if digest % 3:
        return context[-1] % (NUM_LOGITS - 1) + 1
    return END if digest % 50 == 0 else digest % (NUM_LOGITS - 1) + 1


def expected_reply(job):
    tokens = list(job.prompt)
    while len(tokens) < len(job.prompt) + job.max_tokens and next_token(tokens) != END:
        tokens.append(next_token(tokens))
    return tokens[len(job.prompt) :]


class ScriptedRunner:
    """Stores each token where its keys and values would go, and reads contexts back from there."""

    num_logits = NUM_LOGITS

    def __init__(self, num_blocks, max_step_tokens, block_size=4):
        self.max_step_tokens = max_step_tokens
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.memory = [[None] * block_size for _ in range(num_blocks)]
        self.steps = []

    @property
    def num_fed(self):
        return sum(map(sum, self.steps))

    def count_min_rows(self, num_chunks):
        return 2

    def copy_block(self, source, target):
        self.memory[target] = self.memory[source].copy()

    def run(self, chunks, points):
        self.steps.append([len(chunk.token_ids) for chunk in chunks])
        for chunk in chunks:
            for position, token in enumerate(chunk.token_ids, chunk.start):
                block, slot = divmod(position, self.block_size)
                self.memory[chunk.sequence.table.blocks[block]][slot] = token
        contexts = [
            self._read(chunk)[: chunk.start + offset + 1]
            for chunk in chunks
            for offset in chunk.sample_offsets
        ]
        rows = (np.eye(NUM_LOGITS, dtype=np.float32)[next_token(each)] for each in contexts)
        return sample_on_host(rows, points)

    def _read(self, chunk):
        return [token for block in chunk.sequence.table.blocks for token in self.memory[block]]


def make_engine(num_blocks=64, max_sequences=8, max_tokens=64, prefix_cache=True, drafter=None):
    runner = ScriptedRunner(num_blocks, max_tokens)
    return Engine(runner, max_sequences, prefix_cache, drafter), runner


def submit(engine, prompt, max_tokens=1, ends=(END,), **fields):
    """A request of its own, unless `request_id` is given."""
    job = Job(list(prompt), max_tokens, ends, **{"request_id": next(_request_ids)} | fields)
    decoding = Decoding(job, NUM_LOGITS, jump_forward=True)
    engine.add(decoding)
    return decoding


def count_cached(engine, prompt, **fields):
    decoding = submit(engine, prompt, **fields)
    return finish(engine)[decoding].num_cached_tokens


def finish(engine):
    """Step until idle. Returns each job's last update."""
    updates = {}
    while not engine.is_idle:
        updates.update(engine.step())
    return updates
