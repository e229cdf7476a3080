"""A progress bar for a list of requests."""

import sys

from tqdm import tqdm

# A short list shows none.
_DELAY_S = 2
_LOG_INTERVAL_S = 10


def progress_bar(total: int | None, unit: str, is_shown: bool) -> tqdm:
    """On standard error, as plain text, which terminals, logs and notebooks all show."""
    interval_s = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else _LOG_INTERVAL_S
    return tqdm(
        total=total, unit=f" {unit}", disable=not is_shown, delay=_DELAY_S, mininterval=interval_s
    )
