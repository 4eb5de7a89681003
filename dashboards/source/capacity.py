"""How much can a replica serve, and what does it cost?

There is no filter by model or class: accelerators and cost belong to a whole upstream.
"""

from grafana_foundation_sdk.models.dashboard import Dashboard

from panels import (
    Panel,
    board,
    choice,
    durations,
    figure,
    grid,
    limited,
    lines,
    percentiles,
    scatter,
    stack,
)
from promql import COMPLETED, GOOD, STEP, TAP, TAPS, TPOT, UPSTREAMS, WINDOW, ratio, total

STARTED = "tokentap_requests_started_total"
INPUT = "tokentap_input_tokens_total"
OUTPUT = "tokentap_output_tokens_total"
GOOD_OUTPUT = "tokentap_good_output_tokens_total"
CACHED = "tokentap_cached_input_tokens_total"
ACCELERATORS = UPSTREAMS.series("tokentap_upstream_accelerators")
COST = UPSTREAMS.series("tokentap_upstream_cost_per_hour")
REPLICAS = UPSTREAMS.series("tokentap_upstream_info")
FORECAST = "tokentap_capacity_forecast_requests_per_second"
RELEASE = "upstream, engine, version"
TOKEN_RATE = "suffix: tokens/s"
NEEDS_ACCELERATORS = "It holds the upstreams that have `accelerators` set."
NEEDS_ESTIMATE = "It holds the replicas whose forecast has an estimate."
NEEDS_COST = "It holds the upstreams that have `cost_per_hour` set, in that currency."


def build() -> Dashboard:
    variables = [
        choice("upstream", "Upstream", TAPS.series(STARTED)),
        durations("window", "Average over", "5m", "15m", "1h"),
    ]
    rows = {
        "Now": headline(),
        "Measured capacity": curves(),
        "Forecast capacity": forecast(),
        "Cost": costs(),
        "Workload": workload(),
    }
    description = "How much can a replica serve, and what does it cost?"
    return board("capacity", "Capacity and cost", description, variables, rows)


def headline() -> list[Panel]:
    return [
        figure(
            "Output per accelerator",
            f"Tokens generated a second by each accelerator, over $window. {NEEDS_ACCELERATORS}",
            TOKEN_RATE,
            {"{{upstream}}": per_accelerator(OUTPUT)},
        ).span(6),
        figure(
            "Cost of a million tokens",
            f"Of output tokens, over $window, with idle time paid for. {NEEDS_COST}",
            "none",
            {"{{upstream}}": cost_of_a_million(OUTPUT)},
        ).span(6),
        figure(
            "Cost of a million good tokens",
            f"The same cost, borne only by requests that met their objectives. {NEEDS_COST}",
            "none",
            {"{{upstream}}": cost_of_a_million(GOOD_OUTPUT)},
        ).span(6),
        figure(
            "Cache share",
            "The share of input tokens that the server reported as cached, over $window.",
            "percentunit",
            {"{{upstream}}": cache_share(WINDOW)},
        ).span(6),
    ]


def curves() -> list[Panel]:
    good = per_replica("tokentap_slo_class_verdicts_total", GOOD)
    return [
        scatter(
            "Goodput against offered load",
            "Each point is a moment, for the mean replica. Goodput follows the diagonal up to the "
            "capacity and falls beyond it, while throughput only levels off. Choose one upstream.",
            "reqps",
            {
                "offered load": per_replica(STARTED),
                "throughput": per_replica("tokentap_requests_total", COMPLETED),
                "goodput": good,
            },
        ),
        scatter(
            "Speed for each user against concurrency",
            "Each point is a moment, for the mean replica. The concurrency at which the slowest "
            "tenth falls below your objective is the most to admit. Choose one upstream.",
            "short",
            {
                "requests in flight": per_replica("tokentap_request_seconds_total"),
                "median tokens/s": f"1 / {UPSTREAMS.quantile(0.5, TPOT)}",
                "slowest tenth tokens/s": f"1 / {UPSTREAMS.quantile(0.9, TPOT)}",
            },
        ),
    ]


def forecast() -> list[Panel]:
    low, estimate, high = (
        UPSTREAMS.series(FORECAST, f'bound="{bound}"') for bound in ("low", "estimate", "high")
    )
    utilization = UPSTREAMS.series("tokentap_utilization_ratio")
    headroom = UPSTREAMS.series("tokentap_headroom_ratio")
    return [
        limited(
            "Offered load against the forecast range",
            "For one replica. The dashed lines are a model's forecast of the load at which the "
            "target is lost, and no measurement. Plan by the low one. They are the replicas' "
            "lowest, median and highest, for the newest mix of requests. Choose one upstream.",
            {"offered load": per_replica(STARTED)},
            {
                "forecast low": f"min({low})",
                "forecast estimate": f"quantile(0.5, {estimate})",
                "forecast high": f"max({high})",
            },
            "reqps",
        ).span(12),
        lines(
            "Utilization by the forecast",
            "The last minute's work as a share of what the forecast's low end allows. Above 100%, "
            f"the target may be lost. {NEEDS_ESTIMATE}",
            "percentunit",
            {"{{instance}} {{upstream}}": utilization},
        )
        .span(12)
        .axis_soft_max(1),
        lines(
            "Replicas needed",
            "The sum of the replicas' utilization, beside the replicas that run. Leave room for "
            f"growth and for the loss of one. {NEEDS_ESTIMATE}",
            "short",
            {
                "{{upstream}} needed": total(utilization, "upstream"),
                "{{upstream}} running": f"count by (upstream) ({REPLICAS})",
            },
        ),
        figure(
            "Headroom",
            "The busiest replica can take at least this many times its present load.",
            "suffix:x",
            {"{{upstream}}": f"min by (upstream) ({headroom})"},
            [(None, "red"), (1, "orange"), (1.2, "green")],
        )
        .height(8)
        .decimals(1),
        grid(
            "Servers",
            "What the servers have told about themselves, or what is configured. A limit is the "
            "replicas' lowest. The forecast has an estimate only with both.",
            {
                "Replicas": f"count by ({RELEASE}) ({REPLICAS})",
                "Slots": server_limit("tokentap_upstream_slots"),
                "KV tokens": server_limit("tokentap_upstream_kv_tokens"),
            },
        ),
    ]


def server_limit(gauge: str) -> str:
    joined = f"{REPLICAS} * on ({TAP}, upstream) group_left () {UPSTREAMS.series(gauge)}"
    return f"min by ({RELEASE}) ({joined})"


def costs() -> list[Panel]:
    return [
        lines(
            "Tokens per accelerator",
            "Over $window. Output that rises while good output does not is load beyond the "
            f"capacity. {NEEDS_ACCELERATORS}",
            TOKEN_RATE,
            {
                "{{upstream}} input": per_accelerator(INPUT),
                "{{upstream}} output": per_accelerator(OUTPUT),
                "{{upstream}} good output": per_accelerator(GOOD_OUTPUT),
            },
        ),
        lines(
            "Cost of a million output tokens",
            "Over $window. Both lines are high when replicas idle, and they part when requests "
            f"miss. {NEEDS_COST}",
            "none",
            {
                "{{upstream}} all": cost_of_a_million(OUTPUT),
                "{{upstream}} good": cost_of_a_million(GOOD_OUTPUT),
            },
        ),
        grid(
            "Fleet",
            "What the figures are divided by. Each tap counts as one replica of each of its "
            "upstreams.",
            {
                "Replicas": f"count by (upstream) ({REPLICAS})",
                "Accelerators": total(ACCELERATORS, "upstream"),
                "Cost per hour": total(COST, "upstream"),
            },
        ).span(8),
    ]


def workload() -> list[Panel]:
    return [
        lines(
            "Input length",
            "Tokens in the prompts of completed requests. Longer prompts start later, and lower "
            "the capacity in requests.",
            "short",
            percentiles(UPSTREAMS, "tokentap_request_input_tokens"),
        ).span(12),
        lines(
            "Output length",
            "Tokens in completed answers, reasoning included. Longer answers hold their place in "
            "the batch longer.",
            "short",
            percentiles(UPSTREAMS, "tokentap_request_output_tokens"),
        ).span(12),
        lines(
            "Cached input and reasoning output",
            "Their shares of all input and output tokens, where the server reports them. A fall "
            "in the cache share makes the same load heavier.",
            "percentunit",
            {
                "{{upstream}} cached": cache_share(STEP),
                "{{upstream}} reasoning": share("tokentap_reasoning_tokens_total", OUTPUT, STEP),
            },
        ).span(12),
        stack(
            "Why answers ended",
            "Much of length means that answers are cut short by a token limit.",
            "reqps",
            {"{{reason}}": UPSTREAMS.rate("tokentap_finish_reasons_total", by="reason")},
        ).span(12),
    ]


def per_replica(counter: str, *matchers: str) -> str:
    return f"{UPSTREAMS.rate(counter, *matchers)} / count({REPLICAS})"


def per_accelerator(counter: str) -> str:
    return ratio(rate_where(ACCELERATORS, counter), total(ACCELERATORS, "upstream"))


def cost_of_a_million(counter: str) -> str:
    return ratio(f"1e6 / 3600 * {total(COST, 'upstream')}", rate_where(COST, counter))


def rate_where(gauge: str, counter: str) -> str:
    """Leaves out the replicas without the gauge, whose tokens would otherwise look free."""
    rate = f"rate({UPSTREAMS.series(counter)}[{WINDOW}])"
    return total(f"{rate} and on ({TAP}, upstream) {gauge}", "upstream")


def cache_share(over: str) -> str:
    """Absent if the time range has no cached token, since vLLM by default reports none."""
    reported = UPSTREAMS.rate(CACHED, by="upstream", over="$__range")
    return f"{share(CACHED, INPUT, over)} and {reported} > 0"


def share(part: str, whole: str, over: str) -> str:
    return ratio(*(UPSTREAMS.rate(counter, by="upstream", over=over) for counter in (part, whole)))
