"""Are users served well now, and if not, why?"""

from grafana_foundation_sdk.models.common import BigValueTextMode
from grafana_foundation_sdk.models.dashboard import Dashboard

import engine
import tenants
from panels import (
    Panel,
    Queries,
    board,
    choice,
    durations,
    figure,
    grid,
    limited,
    lines,
    percentiles,
    spread,
    stack,
    with_exemplars,
)
from promql import (
    CLASSES,
    COMPLETED,
    GOOD,
    JUDGED,
    MISSED,
    REQUESTS,
    STEP,
    TAP,
    TAPS,
    TPOT,
    TTFT,
    UPSTREAM_CLASSES,
    UPSTREAMS,
    WINDOW,
    ratio,
    total,
)

VERDICTS = "tokentap_slo_verdicts_total"
CLASS_VERDICTS = "tokentap_slo_class_verdicts_total"
TARGET = CLASSES.series("tokentap_slo_target_ratio")
INCIDENT = "{{upstream}}: {{cause}} {{culprit_label}} {{culprit_value}}"
ALL_MODELS = "It holds all models, whatever the filter."
ALL_REQUESTS = "It holds all models and classes, whatever the filters."


def build() -> Dashboard:
    variables = [
        choice("upstream", "Upstream", TAPS.series("tokentap_requests_started_total")),
        choice("slo", "Class", TAPS.series("tokentap_slo_target_ratio")),
        choice("model", "Model", UPSTREAMS.series("tokentap_requests_total")),
        durations("window", "Average over", "5m", "15m", "1h"),
        durations("period", "Budget period", "30d", "7d", "1d"),
        tenants.variable(),
        *engine.variables(),
    ]
    rows = {
        "Are users served well?": headline(),
        "If not, why?": causes(),
        "Whose load is it?": tenants.row(),
        "Latency": latency(),
        "Inside the engine": engine.row(),
        "Who is affected?": breakdowns(),
    }
    description = "Are users served well now, and if not, why?"
    return board("overview", "Overview", description, variables, rows)


def headline() -> list[Panel]:
    waiting = UPSTREAMS.series("tokentap_requests_in_flight", 'phase="waiting"')
    return [
        figure(
            "Incident",
            "The cause of each upstream's present incident, with its culprit if there is one. The "
            f"runbook has a section for each cause. {ALL_REQUESTS}",
            "short",
            {INCIDENT: incidents()},
            [(None, "green"), (1, "red")],
        )
        .text_mode(BigValueTextMode.NAME)
        .no_value("No incident")
        .span(24)
        .height(3),
        figure(
            "Attainment",
            "The share of judged requests that met every objective of their class, over $window.",
            "percentunit",
            {"{{slo}}": attainment("slo", WINDOW)},
        ).decimals(2),
        figure(
            "Burn rate",
            "Misses over $window, as a multiple of what the target allows. Above 1, the class is "
            f"below its target. {ALL_MODELS}",
            "suffix:x",
            {"{{slo}}": burn_rate(WINDOW)},
            [(None, "green"), (1, "orange"), (6, "red")],
        ).decimals(1),
        figure(
            "Budget left",
            "The share of the misses allowed in the last $period that is unspent, as far as "
            f"Prometheus remembers. Below zero, the target was missed. {ALL_MODELS}",
            "percentunit",
            {"{{slo}}": f"1 - {burn_rate('$period')}"},
            [(None, "red"), (0, "orange"), (0.25, "green")],
        ).decimals(0),
        figure(
            "Goodput",
            "Requests a second that met every objective, over $window.",
            "reqps",
            {"goodput": REQUESTS.rate(VERDICTS, GOOD, over=WINDOW)},
        ),
        figure(
            "Requests waiting",
            f"Streams that have no token yet: the queue, and prompts being read. {ALL_REQUESTS}",
            "short",
            {"waiting": total(waiting)},
        ),
        figure(
            "Longest silence",
            "The longest that any open stream has now waited for its first or next token. "
            + ALL_REQUESTS,
            "s",
            {"silence": f"max({silence()})"},
            [(None, "green"), (10, "orange"), (60, "red")],
        ),
        lines(
            "Attainment against target",
            "A class spends its budget too fast while its line is below its target's.",
            "percentunit",
            {"{{slo}}": attainment("slo", STEP), "{{slo}} target": f"max by (slo) ({TARGET})"},
        )
        .span(12)
        .axis_soft_min(0.95)
        .max(1),
        lines(
            "Offered load, throughput and goodput",
            "The three lie together while all is well. Throughput below the offered load is a "
            "queue or failures; goodput below throughput is slowness. The offered load holds all "
            "models and classes, whatever the filters.",
            "reqps",
            {
                "offered": UPSTREAMS.rate("tokentap_requests_started_total"),
                "throughput": REQUESTS.rate("tokentap_requests_total", COMPLETED),
                "goodput": REQUESTS.rate(VERDICTS, GOOD),
            },
        ).span(12),
    ]


def causes() -> list[Panel]:
    in_flight = UPSTREAMS.series("tokentap_requests_in_flight")
    return [
        stack(
            "Incidents over time",
            f"How many replicas gave each cause and culprit. {ALL_REQUESTS}",
            "short",
            {INCIDENT: incidents()},
        )
        .span(24)
        .height(5),
        stack(
            "Misses by reason",
            "slow_start points to the queue or long prompts, slow_tokens to a full batch, stalled "
            "to preemption or a hang, slow_total to either, and failed to errors.",
            "reqps",
            {"{{verdict}}": REQUESTS.rate(VERDICTS, MISSED, by="verdict")},
        ),
        stack(
            "Requests that did not complete",
            "How they ended. Clients that gave up before the first token are abandoned, and after "
            "it cancelled.",
            "reqps",
            {
                "{{outcome}}": REQUESTS.rate(
                    "tokentap_requests_total", 'outcome!="completed"', by="outcome"
                )
            },
        ),
        lines(
            "Misses by tap",
            "One line above the rest is a bad replica; all together is load or a common cause.",
            "reqps",
            {"{{instance}}": REQUESTS.rate(VERDICTS, MISSED, by=TAP)},
        ),
        stack(
            "Requests in flight",
            f"A waiting band that keeps growing means more load than capacity. {ALL_REQUESTS}",
            "short",
            {"{{phase}}": total(in_flight, by="phase")},
        ),
        lines(
            "Longest silence by tap",
            "The longest wait for a first or next token. A line that climbs steadily is a hung "
            f"request or server. {ALL_REQUESTS}",
            "s",
            {"{{instance}} {{upstream}}": f"max by ({TAP}, upstream) ({silence()})"},
        ),
        lines(
            "Completed share by tap",
            "Of the requests that ended. Near zero it is an outage, even if no budget burns, as "
            "when a renamed model answers 404 or every client gives up.",
            "percentunit",
            {"{{instance}} {{upstream}}": completed_share()},
        ).max(1),
        lines(
            "Unrouted requests",
            "Requests that matched no upstream and got a 502. No other panel has them, and only "
            "the filters by job and tap apply.",
            "reqps",
            {"{{instance}}": TAPS.rate("tokentap_requests_unrouted_total", by=TAP)},
        ),
        lines(
            "Output tokens",
            "All generated tokens, and those of good requests. Good ones count when their request "
            "ends, so both are averaged over $window.",
            "suffix: tokens/s",
            {
                "throughput": REQUESTS.rate("tokentap_output_tokens_total", over=WINDOW),
                "goodput": REQUESTS.rate("tokentap_good_output_tokens_total", over=WINDOW),
            },
        ),
        lines(
            "Input tokens",
            "Prompt tokens, and the part that the server had cached. The gap between them is the "
            "work of prefill. They count when their request ends, and are averaged over $window.",
            "suffix: tokens/s",
            {
                "all": REQUESTS.rate("tokentap_input_tokens_total", over=WINDOW),
                "cached": REQUESTS.rate("tokentap_cached_input_tokens_total", over=WINDOW),
            },
        ),
    ]


def latency() -> list[Panel]:
    return [
        with_exemplars(
            limited(
                "Time to first token",
                "Of streamed responses. A percentile above a dashed threshold means slow starts; "
                "choose one class to compare like with like.",
                percentiles(REQUESTS, TTFT),
                threshold("ttft"),
            )
        ).span(12),
        with_exemplars(
            limited(
                "Time per output token",
                "Each completed stream's mean time between tokens. A percentile above a dashed "
                "threshold means slow tokens.",
                percentiles(REQUESTS, TPOT),
                threshold("tpot"),
            )
        ).span(12),
        stack(
            "Parts of the time to first token",
            "Means over $window, of the models whose server reports its prefill time. A queue "
            "means too much load, and prefill means long or uncached prompts. The rest is "
            "tokenizing, the network and any wait that the server does not report. The server's "
            "times come when an answer ends, and include those of unstreamed answers.",
            "s",
            ttft_parts(),
        ).span(24),
        with_exemplars(
            spread(
                "Spread of time to first token",
                "Colour is requests a second. Two bands are two kinds of request, such as cached "
                "and uncached prompts.",
                REQUESTS,
                TTFT,
            )
        ).span(12),
        with_exemplars(
            spread(
                "Spread of time per output token",
                "Colour is requests a second. The band rises as the server's batch fills.",
                REQUESTS,
                TPOT,
            )
        ).span(12),
        lines(
            "Time to first answer",
            "Until the first token that is not reasoning. Far above the time to first token, it "
            "is users waiting while the model thinks.",
            "s",
            percentiles(REQUESTS, "tokentap_time_to_first_answer_seconds"),
        ),
        lines(
            "Gap between chunks",
            "Pauses within streams, which a mean hides. A high p99 under a good time per token is "
            "stutter.",
            "s",
            percentiles(REQUESTS, "tokentap_chunk_gap_seconds"),
        ),
        with_exemplars(
            lines(
                "Duration",
                "From arrival to the last token of completed requests, streamed or not. It also "
                "grows with the length of answers.",
                "s",
                percentiles(REQUESTS, "tokentap_request_duration_seconds"),
            )
        ),
    ]


def breakdowns() -> list[Panel]:
    how = "Over the whole time range. The rows with the lowest attainment are served worst."
    tables = [
        grid("By model", how, counts("model") | tails("model")),
        grid("By class", how, counts("slo") | tails("slo")),
        grid("By upstream", how, counts("upstream") | tails("upstream")),
        grid(
            "By tenant",
            f"{how} {tenants.NEEDS}",
            counts(tenants.LABEL),
        ),
        grid(
            "Budget by tenant",
            "Over the last $period, as far as Prometheus remembers. Above 100% of its budget, a "
            f"tenant did not get the target. {tenants.NEEDS}",
            budgets(f"{tenants.LABEL}, slo"),
        ),
    ]
    return [table.span(24).height(6) for table in tables]


def counts(by: str) -> dict[str, str]:
    def rate(counter: str, *matchers: str) -> str:
        return REQUESTS.rate(counter, *matchers, by=by, over="$__range")

    return {
        "Attainment %": f"100 * {attainment(by, '$__range')}",
        "Good/s": rate(VERDICTS, GOOD),
        "Missed/s": rate(VERDICTS, MISSED),
        "Input tokens/s": rate("tokentap_input_tokens_total"),
        "Output tokens/s": rate("tokentap_output_tokens_total"),
        "Concurrency": rate(tenants.OCCUPANCY),
    }


def budgets(by: str) -> dict[str, str]:
    def count(matcher: str, by: str) -> str:
        return total(f"increase({REQUESTS.series(VERDICTS, matcher)}[$period])", by)

    judged = count(JUDGED, f"{TAP}, {by}")
    allowed = total(f"{judged} * on ({TAP}, slo) group_left () {allowed_share('$period')}", by)
    return {
        "Judged": count(JUDGED, by),
        "Attainment %": f"100 * {attainment(by, '$period')}",
        "Misses": count(MISSED, by),
        "Misses allowed": allowed,
        "Budget used %": f"100 * {ratio(count(MISSED, by), allowed)}",
    }


def incidents() -> str:
    series = UPSTREAMS.series("tokentap_incident_info")
    return total(series, "upstream, cause, culprit_label, culprit_value")


def tails(by: str) -> dict[str, str]:
    return {
        "TTFT p99 (s)": REQUESTS.quantile(0.99, TTFT, by, "$__range"),
        "TPOT p99 (ms)": f"1000 * {REQUESTS.quantile(0.99, TPOT, by, '$__range')}",
    }


def attainment(by: str, over: str) -> str:
    good, judged = (REQUESTS.rate(VERDICTS, kind, by=by, over=over) for kind in (GOOD, JUDGED))
    return ratio(good, judged)


def ttft_parts() -> Queries:
    """Models without a TTFT, such as embeddings, and servers that tell no times are left out."""
    queue, prefill = (f"tokentap_server_{part}_seconds" for part in ("queue", "prefill"))

    def rate(counter: str) -> str:
        return f"rate({REQUESTS.series(counter)}[{WINDOW}])"

    def mean(histogram: str, beside: str) -> str:
        observed = f"{rate(f'{beside}_count')} > 0"
        parts = (total(f"{rate(f'{histogram}_{end}')} and {observed}") for end in ("sum", "count"))
        return ratio(*parts)

    queued, prefilled = mean(queue, beside=TTFT), mean(prefill, beside=TTFT)
    rest = f"{mean(TTFT, beside=prefill)} - {prefilled} - ({queued} or vector(0))"
    return {"queue": queued, "prefill": prefilled, "rest": f"clamp_min({rest}, 0)"}


def completed_share() -> str:
    counter, by = "tokentap_requests_total", f"{TAP}, upstream"
    return ratio(REQUESTS.rate(counter, COMPLETED, by=by), REQUESTS.rate(counter, by=by))


def burn_rate(over: str) -> str:
    """As in the alerts, each tap's requests are held to that tap's target."""
    missed = UPSTREAM_CLASSES.rate(CLASS_VERDICTS, MISSED, by="slo", over=over)
    judged = UPSTREAM_CLASSES.rate(CLASS_VERDICTS, JUDGED, by=f"{TAP}, slo", over=over)
    return ratio(missed, total(f"{judged} * {allowed_share(over)}", by="slo"))


def allowed_share(over: str) -> str:
    return f"(1 - min by ({TAP}, slo) (avg_over_time({TARGET}[{over}])))"


def silence() -> str:
    return UPSTREAMS.series("tokentap_longest_silence_seconds", 'phase!="unstreamed"')


def threshold(objective: str) -> Queries:
    series = CLASSES.series("tokentap_slo_objective_seconds", f'objective="{objective}"')
    return {"{{slo}} threshold": f"max by (slo) ({series})"}
