"""The PromQL that panels share. Counters are summed over the taps before they are divided."""

from typing import NamedTuple

STEP = "$__rate_interval"
WINDOW = "$window"
TAP = "job, instance"


class Scope(NamedTuple):
    """The labels that the dashboard's variables filter a metric by."""

    labels: tuple[str, ...]

    def series(self, metric: str, *matchers: str) -> str:
        chosen = [f'{label}=~"${label}"' for label in self.labels]
        return f"{metric}{{{', '.join([*chosen, *matchers])}}}"

    def rate(self, counter: str, *matchers: str, by: str = "", over: str = STEP) -> str:
        return total(f"rate({self.series(counter, *matchers)}[{over}])", by)

    def quantile(self, share: float, histogram: str, by: str = "", over: str = STEP) -> str:
        buckets = self.rate(f"{histogram}_bucket", by=f"le, {by}" if by else "le", over=over)
        return f"histogram_quantile({share}, {buckets})"


TAPS = Scope(("job", "instance"))
UPSTREAMS = Scope((*TAPS.labels, "upstream"))
CLASSES = Scope((*TAPS.labels, "slo"))
UPSTREAM_CLASSES = Scope((*UPSTREAMS.labels, "slo"))
REQUESTS = Scope((*UPSTREAM_CLASSES.labels, "model"))

GOOD = 'verdict="good"'
JUDGED = 'verdict!="excluded"'
MISSED = 'verdict!~"good|excluded"'
COMPLETED = 'outcome="completed"'
TTFT = "tokentap_time_to_first_token_seconds"
TPOT = "tokentap_time_per_output_token_seconds"


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def ratio(part: str, whole: str) -> str:
    """Absent, rather than NaN or infinite, while the whole is zero."""
    return f"{part} / ({whole} > 0)"
