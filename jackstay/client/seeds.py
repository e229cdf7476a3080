"""Seeds for the parts of one job, which would all draw the same sample from one seed."""

import hashlib

from jackstay.client.requests import Options


def derive_seed(options: Options, *part: int | str) -> Options:
    """`options` with a seed of this part's own, which is the same on every run."""
    if (seed := options.get("seed")) is None or not part:
        return options
    digest = hashlib.sha256(repr((seed, *part)).encode()).digest()
    # 63 bits, since OpenAI-compatible servers read a seed as a signed number.
    return options | Options(seed=int.from_bytes(digest[:8]) >> 1)
