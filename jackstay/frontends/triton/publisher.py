"""The core's metrics on their way to Triton's Prometheus endpoint.

Each change to one of Triton's metrics is a round trip between processes. So requests count in
plain attributes, and `Publisher` passes on what has changed a few times a second.
"""

from typing import Any

from jackstay.core.metrics import Metrics
from jackstay.errors import (
    CheckFailedError,
    DeadlineError,
    GuideError,
    RequestError,
    ServerError,
    TruncatedError,
    UnavailableError,
)

_COUNTERS = {
    "replies": "Requests answered with success",
    "cancellations": "Requests whose client left",
    "input_tokens": "Prompt tokens of finished sequences",
    "output_tokens": "Tokens generated, with those of failed attempts",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "forced_tokens": "Tokens that a guide forced, at no model step",
    "retries": "Attempts after a sequence's first",
    "failed_checks": "Finished texts that failed the final check",
}
_ERROR_COUNTERS = {
    "refusals": ("Requests turned away", (RequestError, GuideError, UnavailableError)),
    "failures": (
        "Requests that were taken and ended in an error",
        (TruncatedError, CheckFailedError, DeadlineError, ServerError),
    ),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token",
    "guide_compile_seconds": "Time to compile a guide that was not cached",
}
_BUCKETS_S = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class Publisher:
    def __init__(self, pb_utils: Any, model: str) -> None:
        self._family_type = pb_utils.MetricFamily
        self._labels = {"model": model}
        # Triton drops a family's metrics with the last reference to the family.
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, str], Any] = {}
        self._published: dict[tuple[str, str], int] = {}
        self._histograms = {
            name: self._family(name, "HISTOGRAM", about).Metric(self._labels, buckets=_BUCKETS_S)
            for name, about in _HISTOGRAMS.items()
        }

    def describe(self, **facts: str) -> None:
        """A gauge of 1, whose labels say what this server runs."""
        family = self._family("info", "GAUGE", "What this server runs")
        self._series["info", ""] = family.Metric(self._labels | facts)
        self._series["info", ""].increment(1)

    def publish(self, metrics: Metrics, runtime_stats: dict[str, int]) -> None:
        for name, about in _COUNTERS.items():
            self._set(f"{name}_total", "COUNTER", about, getattr(metrics, name))
        for name, (about, kinds) in _ERROR_COUNTERS.items():
            for kind in kinds:
                self._set(f"{name}_total", "COUNTER", about, metrics.errors[kind.code], kind.code)
        for name, histogram in self._histograms.items():
            observations = getattr(metrics, name)
            while observations:
                histogram.observe(observations.pop())
        for name, value in runtime_stats.items():
            self._set(f"runtime_{name}", "GAUGE", "As the runtime reports it", value)
        self._set("queue_depth", "GAUGE", "Sequences running or waiting", metrics.queue_depth)

    def _set(self, name: str, kind: str, about: str, value: int, reason: str = "") -> None:
        key = (name, reason)
        if key not in self._series:
            labels = {**self._labels, "reason": reason} if reason else self._labels
            self._series[key] = self._family(name, kind, about).Metric(labels)
        if change := value - self._published.get(key, 0):
            self._series[key].increment(change)
            self._published[key] = value

    def _family(self, name: str, kind: str, about: str) -> Any:
        if name not in self._families:
            self._families[name] = self._family_type(
                f"jackstay_{name}", about, getattr(self._family_type, kind)
            )
        return self._families[name]
