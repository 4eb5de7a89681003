"""Scripted days for `promtool test rules`. Each names every alert that fires at its end."""

import json
import re
from itertools import accumulate

import pytest

from project import ALERTS, CONFIG, ROOT, RULES, run

FAST, SLOWLY = "BudgetBurningFast", "BudgetBurningSlowly"
HUNG, QUEUE, ESTIMATED = "UpstreamHung", "QueueGrowing", "CountsEstimated"
INCOMPLETE, UNROUTED = "NothingCompletes", "RequestsUnrouted"
FAILING, WORSE = "ReplicaFailing", "ReplicaWorse"


def gauge(*spans):
    """Spans are (samples, value). None is no sample."""
    return [spans[0][1], *(value for samples, value in spans for _ in range(samples))]


def counter(*spans):
    """Spans are (samples, increase for each)."""
    return list(accumulate(gauge(*spans)[1:], initial=0))


def tap(name, *parts, job="tokentap", namespace="prod", up=None, restarts=()):
    """One target. Each part maps `metric{labels` to its samples."""
    series = {key: values for part in parts for key, values in part.items()}
    up = up or [1] * max(map(len, series.values()))
    for key, values in series.items():
        if "_total{" in key:
            for moment in restarts:
                values[moment:] = [value - values[moment - 1] for value in values[moment:]]
    series = {
        f"tokentap_{key}": [v if alive else None for v, alive in zip(values, up, strict=False)]
        for key, values in (series | {"build_info{": [1] * len(up)}).items()
    }
    place = f'{{namespace="{namespace}",job="{job}",instance="{name}",'
    return {key.replace("{", place) + "}": v for key, v in (series | {"up{": up}).items()}


def verdicts(target, *spans, slo="chat", upstream="llama", miss="slow_start"):
    """Spans are (samples, good for each, missed for each)."""
    length = sum(samples for samples, _, _ in spans)
    counts = dict.fromkeys(["slow_start", "stalled", "slow_tokens", "slow_total", "failed"])
    counts = {verdict: counter((length, 0)) for verdict in counts} | {
        "good": counter(*((samples, good) for samples, good, _ in spans)),
        miss: counter(*((samples, missed) for samples, _, missed in spans)),
        "excluded": counter((length, 1000)),
    }
    labels = f'slo_class_verdicts_total{{upstream="{upstream}",slo="{slo}"'
    targets = target if isinstance(target, list) else gauge((length, target))
    return {f'{labels},verdict="{verdict}"': values for verdict, values in counts.items()} | {
        f'slo_target_ratio{{slo="{slo}"': targets
    }


def open_requests(phase, in_flight, silence, tokens=None):
    labels = f'{{upstream="llama",phase="{phase}"'
    return {
        f"requests_in_flight{labels}": in_flight,
        f"longest_silence_seconds{labels}": silence,
    } | ({'output_tokens_total{upstream="llama",model="m"': tokens} if tokens else {})


def queue(in_flight):
    length = len(in_flight) - 1
    return open_requests("waiting", in_flight, gauge((length, 20)), counter((length, 9000)))


def pauses(*spans):
    """The loop lag stays low, so that only the pauses can cause an alert."""
    lag = gauge((sum(length for length, _ in spans), 0.01))
    return {"paused_seconds_total{": counter(*spans), "event_loop_lag_seconds{": lag}


def counts(usage, estimate):
    labels = 'token_counts_total{upstream="llama",model="m",direction="output"'
    return {f'{labels},source="usage"': usage, f'{labels},source="estimate"': estimate}


def outcomes(*spans, outcome="client_error", upstream="llama"):
    """Spans are (samples, completed for each, others for each). The others earn no model label."""
    completed = counter(*((samples, done) for samples, done, _ in spans))
    others = counter(*((samples, rest) for samples, _, rest in spans))
    labels = f'requests_total{{upstream="{upstream}"'
    series = {f'{labels},model="other",outcome="{outcome}"': others}
    if any(completed):
        series[f'{labels},model="m",outcome="completed"'] = completed
    return series


def model(name, *spans, **options):
    """As `outcomes`, for a model that has its label."""
    series = outcomes(*spans, **options)
    return {re.sub(r'model="\w+"', f'model="{name}"', k): v for k, v in series.items()}


def incident(cause, *spans, tenant=""):
    """Spans are (samples, 1 or None)."""
    culprit = f'culprit_label="{tenant and "tenant"}",culprit_value="{tenant}"'
    return {f'incident_info{{upstream="llama",cause="{cause}",{culprit}': gauge(*spans)}


def routes(*spans):
    """Spans are (samples, routed for each, unrouted for each)."""
    return {
        'requests_started_total{upstream="llama"': counter(*((n, yes) for n, yes, _ in spans)),
        "requests_unrouted_total{": counter(*((n, no) for n, _, no in spans)),
    }


def forecast(*spans):
    """Spans are (samples, utilization)."""
    return {'utilization_ratio{upstream="llama"': gauge(*spans)}


def healthy(samples):
    return verdicts(0.99, (samples, 600, 1))


def fleet(size, part, **options):
    return {k: v for n in range(size) for k, v in tap(f"n{n}", part(), **options).items()}


OUTAGE = (120, 600, 0), (15, 0, 600)
STOPPED = counter((10, 9000), (6, 0))
CLIMBING = counter((10, 0), (6, 60))

# A sample for each minute.
DAYS = {
    "healthy": (tap("a", healthy(150)), []),
    "an outage": (tap("a", verdicts(0.99, *OUTAGE)), [FAST]),
    **{
        f"an outage of {miss} requests": (
            tap("a", verdicts(0.99, (20, 600, 0), (10, 0, 600), miss=miss)),
            [FAST],
        )
        for miss in ["stalled", "slow_tokens", "slow_total", "failed"]
    },
    "an outage that is over": (tap("a", verdicts(0.99, *OUTAGE, (35, 600, 0))), [SLOWLY]),
    "an outage and then no traffic": (tap("a", verdicts(0.99, *OUTAGE, (35, 0, 0))), [SLOWLY]),
    "a blip": (tap("a", verdicts(0.99, (120, 600, 0), (3, 0, 600), (2, 600, 0))), []),
    "a burn of 8, for half an hour": (tap("a", verdicts(0.99, (300, 100, 0), (30, 92, 8))), []),
    "a burn of 8, for hours": (
        tap("a", verdicts(0.99, (60, 100, 0), (240, 92, 8))),
        [FAST, SLOWLY],
    ),
    "a burn of 4": (tap("a", verdicts(0.99, (150, 96, 4))), [SLOWLY]),
    "a burn of 0.9": (tap("a", verdicts(0.99, (150, 991, 9))), []),
    **{
        f"{minutes} minutes of outage at a target of {target}": (
            tap("a", verdicts(target, (60, 600, 0), (minutes, 0, 600))),
            firing,
        )
        for target, paged in [(0.999, 3), (0.95, 18), (0.9, 19), (0.5, 25)]
        for minutes, firing in [(paged - 1, []), (paged, [FAST])]
    },
    "a thin outage at a target of 0.8": (
        tap("a", verdicts(0.8, *[(9, 0, 0), (1, 0, 1)] * 13)),
        [FAST, SLOWLY],
    ),
    "a burn of 4 at a target of 0.9": (tap("a", verdicts(0.9, (90, 60, 40))), [SLOWLY]),
    "45% missed at a target of 0.5": (tap("a", verdicts(0.5, (90, 55, 45))), []),
    "2% missed at a target of 0.999": (tap("a", verdicts(0.999, (90, 98, 2))), [FAST, SLOWLY]),
    "a call and its retries fail on a quiet night": (
        tap("a", verdicts(0.99, (60, 0, 0), (1, 0, 3), (20, 0, 0))),
        [],
    ),
    "an outage at a request a minute": (tap("a", verdicts(0.99, (90, 1, 0), (14, 0, 1))), [FAST]),
    "an outage at a request in ten minutes": (
        tap("a", verdicts(0.99, *[(9, 0, 0), (1, 0, 1)] * 13)),
        [FAST, SLOWLY],
    ),
    "a thin outage on many taps": (
        fleet(12, lambda: verdicts(0.99, (10, 0, 0), (1, 0, 1), (4, 0, 0))),
        [FAST],
    ),
    **{
        f"one replica of 40 misses {share}% for {minutes} minutes at a target of {target}": (
            tap("the other 39", verdicts(target, (40 + minutes, 39 * 100, 4)))
            | tap("bad", verdicts(target, (40, 100, 0), (minutes, 100 - share, share))),
            firing,
        )
        for share, minutes, target, firing in [
            (100, 10, 0.99, [FAILING]),
            (100, 10, 0.9, [FAILING]),
            (20, 10, 0.99, []),
            (20, 25, 0.99, [WORSE]),
            (2, 60, 0.99, []),
        ]
    },
    **{
        f"{minutes} minutes after a replica's restart": (
            tap("others", verdicts(0.99, (44 + minutes, 3900, 0)))
            | tap("bad", verdicts(0.99, (40, 100, 0), (4, 0, 100), (minutes, 100, 0))),
            [],
        )
        for minutes in (2, 4, 20)
    },
    "a failing replica was taken away": (
        tap("others", verdicts(0.99, (40, 9000, 0)))
        | tap("bad", verdicts(0.99, (10, 100, 0), (20, 0, 100))),
        [],
    ),
    **{
        f"a small {what} fails beside a large one": (
            tap("a", verdicts(0.99, (40, 6000, 0)))
            | tap("b", verdicts(0.99, (30, 10, 0), (10, 0, 10), **part), **place),
            [FAST],
        )
        for what, part, place in [
            ("class", {"slo": "gold"}, {}),
            ("upstream", {"upstream": "qwen"}, {}),
            ("job", {}, {"job": "edge"}),
            ("namespace", {}, {"namespace": "staging"}),
        ]
    },
    "each class is held to its own target": (
        tap("a", healthy(90), verdicts(0.8, (90, 85, 15), slo="batch")),
        [],
    ),
    "restarts are no misses": (tap("a", healthy(90), restarts=[30, 60, 85]), []),
    "restarts hide no outage": (
        tap("a", verdicts(0.99, *OUTAGE), restarts=[123, 128, 133]),
        [FAST],
    ),
    "each tap within its own target during a roll-out": (
        tap("old", verdicts(0.9, (90, 92, 8))) | tap("new", verdicts(0.999, (90, 100, 0))),
        [],
    ),
    "an outage during a roll-out": (
        tap("old", verdicts(0.98, *OUTAGE)) | tap("new", verdicts(0.99, *OUTAGE)),
        [FAST],
    ),
    "a tighter target does not judge the past": (
        tap("a", verdicts(gauge((90, 0.9), (20, 0.999)), (90, 92, 8), (20, 100, 0))),
        [],
    ),
    "an outage goes on across new pods": (
        tap("old", verdicts(0.99, (60, 600, 0), (7, 0, 600)))
        | tap("new", verdicts(0.99, (67, 0, 0), (7, 0, 600)), up=gauge((66, None), (8, 1))),
        [FAST],
    ),
    "a hang before the first token": (
        tap("a", open_requests("waiting", gauge((16, 8)), CLIMBING, STOPPED)),
        [HUNG],
    ),
    "a hang in mid-stream, beside a healthy tap": (
        tap("a", open_requests("streaming", gauge((16, 8)), CLIMBING, STOPPED))
        | tap("b", queue(gauge((16, 2)))),
        [HUNG],
    ),
    "a hang before any token was counted": (
        tap("a", open_requests("waiting", gauge((16, 8)), CLIMBING)),
        [HUNG],
    ),
    "a hang whose clients give up after 30 s": (
        tap("a", open_requests("waiting", gauge((16, 8)), gauge((16, 28)), STOPPED)),
        [HUNG],
    ),
    "a hang that is over": (
        tap("a", open_requests("waiting", gauge((15, 8), (1, 0)), CLIMBING, STOPPED)),
        [],
    ),
    "one request thinks on a quiet night": (
        tap("a", open_requests("waiting", gauge((16, 1)), CLIMBING, STOPPED)),
        [],
    ),
    "one request is stuck while others flow": (
        tap("a", open_requests("streaming", gauge((16, 8)), CLIMBING, counter((16, 9000)))),
        [],
    ),
    "one speech is stuck while others complete without tokens": (
        tap(
            "a",
            open_requests("streaming", gauge((16, 8)), CLIMBING, STOPPED),
            {
                'requests_total{upstream="llama",operation="speech",outcome="completed"': counter(
                    (16, 9)
                )
            },
        ),
        [],
    ),
    "unstreamed answers take six minutes": (
        tap("a", open_requests("unstreamed", gauge((16, 8)), CLIMBING, STOPPED)),
        [],
    ),
    "the first unstreamed answers of a new tap": (
        tap("a", open_requests("unstreamed", gauge((6, 8)), counter((6, 60)))),
        [],
    ),
    "unstreamed answers never come": (
        tap("a", open_requests("unstreamed", gauge((16, 8)), counter((16, 60)))),
        [HUNG],
    ),
    "embeddings complete without output tokens": (
        tap(
            "a",
            open_requests("unstreamed", gauge((16, 8)), gauge((16, 1))),
            {'requests_total{upstream="llama",outcome="completed"': counter((16, 500))},
        ),
        [],
    ),
    "a renamed model": (tap("a", outcomes((20, 600, 0), (7, 0, 600))), [INCOMPLETE]),
    "a renamed model, hours later": (tap("a", outcomes((20, 600, 0), (200, 0, 600))), [INCOMPLETE]),
    "a renamed model from a tap's start": (tap("a", outcomes((10, 0, 600))), [INCOMPLETE]),
    "a renamed model that a few clients know": (tap("a", outcomes((10, 9, 600))), [INCOMPLETE]),
    "a renamed model on every tap": (fleet(3, lambda: outcomes((10, 0, 600))), [INCOMPLETE]),
    "a renamed model, thinly on many taps": (fleet(9, lambda: outcomes((10, 0, 1))), [INCOMPLETE]),
    "a renamed model whose clients stay away": (
        tap("a", outcomes((10, 0, 600), (30, 0, 1))),
        [INCOMPLETE],
    ),
    "a renamed model beside a large upstream": (
        tap("a", outcomes((10, 6000, 0), upstream="qwen"), outcomes((10, 0, 10))),
        [INCOMPLETE],
    ),
    "a renamed model, mended": (tap("a", outcomes((10, 0, 600), (1, 600, 0))), []),
    "a frozen server whose one client gives up after 10 s": (
        tap("a", outcomes((20, 6, 0), (10, 0, 6), outcome="abandoned")),
        [INCOMPLETE, HUNG],
    ),
    **{
        f"a hang at {rate} requests a minute, which end as {outcome}": (
            tap("a", outcomes((20, rate, 0), (9, 0, rate), outcome=outcome)),
            [HUNG],
        )
        for rate, outcome in [(3, "abandoned"), (3, "timeout"), (1, "cancelled")]
    },
    **{
        f"{minutes} minutes after some clients left at once on a quiet night": (
            tap("a", outcomes((20, 0, 0), (1, 0, 9), (minutes, 0, 0), outcome="abandoned")),
            [],
        )
        for minutes in (3, 5)
    },
    "clients leave streams that flow": (
        tap("a", outcomes((20, 0, 300), outcome="cancelled"), queue(gauge((20, 1)))),
        [],
    ),
    "an editor takes the first line of each completion": (
        tap(
            "a",
            model("chat", (20, 300, 0)),
            model("code", (20, 1, 200), outcome="cancelled"),
            model("code", (20, 0, 400), outcome="abandoned"),
        ),
        [],
    ),
    "one of two models fails from a tap's start": (
        tap("a", outcomes((10, 3000, 30), outcome="upstream_error")),
        [INCOMPLETE],
    ),
    "clients send what the server cannot parse": (
        tap(
            "a", model("m", (10, 3000, 0)), model("unknown", (10, 0, 30), outcome="upstream_error")
        ),
        [],
    ),
    "one of two models fails": (
        fleet(2, lambda: model("small", (20, 300, 0)) | model("large", (10, 60, 0), (10, 0, 60))),
        [INCOMPLETE],
    ),
    "one of two models fails on one replica": (
        fleet(2, lambda: model("small", (20, 300, 0)) | model("large", (20, 60, 0)))
        | tap("bad", model("small", (20, 300, 0)), model("large", (10, 60, 0), (10, 0, 60))),
        [INCOMPLETE],
    ),
    "the only model fails": (tap("a", model("m", (10, 60, 0), (10, 0, 60))), [INCOMPLETE]),
    "a few mistakes with a quiet model": (
        tap("a", model("small", (20, 300, 0)), model("large", (20, 0, 3))),
        [],
    ),
    "one frozen replica of four": (
        fleet(3, lambda: outcomes((10, 30, 0)))
        | tap("bad", outcomes((10, 0, 30), outcome="abandoned")),
        [INCOMPLETE, HUNG],
    ),
    "many mistakes among good traffic": (tap("a", outcomes((30, 100, 900))), []),
    "a few mistakes on a quiet night": (tap("a", outcomes((20, 600, 0), (60, 0, 3))), []),
    "one burst of mistakes on a quiet night": (
        tap("a", outcomes((10, 0, 0), (1, 0, 500), (10, 0, 1))),
        [],
    ),
    "no traffic": (tap("a", outcomes((20, 600, 5), (20, 0, 0))), []),
    "a growing queue": (tap("a", queue(counter((10, 0), (20, 5)))), [QUEUE]),
    "a queue that has grown for hours": (tap("a", queue(counter((120, 5)))), [QUEUE]),
    "a long, steady queue": (tap("a", queue(gauge((30, 200)))), []),
    "a queue that stepped up": (tap("a", queue(gauge((20, 0), (11, 500)))), []),
    "a draining queue": (tap("a", queue(counter((20, 20), (10, -10)))), []),
    "mostly estimates": (tap("a", counts(counter((45, 4)), counter((45, 6)))), [ESTIMATED]),
    "some estimates": (tap("a", counts(counter((45, 6)), counter((45, 4)))), []),
    "a handful of estimates": (tap("a", counts(counter((45, 0)), counter((5, 1), (40, 0)))), []),
    "a peak near the forecast": (tap("a", forecast((30, 0.5), (15, 0.9))), ["NearCapacity"]),
    "a peak well below the forecast": (tap("a", forecast((30, 0.5), (60, 0.8))), []),
    "a spike above the forecast": (tap("a", forecast((30, None), (5, 1.5), (5, 0.5))), []),
    "one busy replica in a fleet with room": (
        fleet(3, lambda: forecast((30, 0.5))) | tap("busy", forecast((30, 1))),
        [],
    ),
    "a busy fleet with a new replica": (
        fleet(3, lambda: forecast((30, 0.9))) | tap("new", forecast((30, None))),
        ["NearCapacity"],
    ),
    "the only tap is down": (tap("a", up=gauge((10, 1), (10, 0))), ["AllDown"]),
    "the only tap never came up": (tap("a", job="prod/tokentap", up=gauge((5, 0))), ["AllDown"]),
    "the only tap restarts": (tap("a", up=gauge((10, 1), (2, 0))), []),
    "one tap of two is down": (
        tap("a", up=gauge((10, 1), (10, 0))) | tap("b", healthy(20)),
        ["Down"],
    ),
    "one tap of two keeps crashing": (
        tap("a", up=gauge(*[(1, 1), (3, 0)] * 5)) | tap("b", healthy(20)),
        ["Down"],
    ),
    "one tap of two restarts": (
        tap("a", up=gauge((10, 1), (2, 0), (6, 1))) | tap("b", healthy(18)),
        [],
    ),
    "a tap is down in a job of other programs": (
        tap("a", job="pods", up=gauge((10, 1), (90, 0)))
        | {'up{namespace="prod",job="pods",instance="database"}': gauge((100, 1))},
        ["AllDown"],
    ),
    "another program is down in the taps' job": (
        tap("a", healthy(20), job="pods")
        | {'up{namespace="prod",job="pods",instance="database"}': gauge((20, 0))},
        [],
    ),
    "an engine is down in a namespace called tokentap": (
        tap("a", healthy(20), namespace="tokentap", job="tokentap/tokentap")
        | {'up{namespace="tokentap",job="tokentap/vllm",instance="a:8000"}': gauge((20, 0))},
        [],
    ),
    "the only tap is down beside another program, in a job called tokentap": (
        tap("a", up=gauge((10, 1), (10, 0)))
        | {'up{namespace="prod",job="tokentap",instance="engine"}': gauge((20, 1))},
        ["AllDown"],
    ),
    "a tap in a job of any name never came up": (
        {'up{job="prod/tokentap-eu",container="tokentap",instance="a"}': gauge((5, 0))},
        ["AllDown"],
    ),
    "a tap is scaled away": (tap("a", up=gauge((10, 1), (30, None))) | tap("b", healthy(40)), []),
    "every tap is gone": (tap("a", up=gauge((10, 1), (30, None))), ["Absent"]),
    "connections are refused": (
        tap("a", {"connections_refused_total{": counter((5, 0), (8, 30))}),
        ["RefusingConnections"],
    ),
    "a burst of connections is refused": (
        tap("a", {"connections_refused_total{": counter((5, 0), (1, 900), (2, 0))}),
        [],
    ),
    "no request is routed": (tap("a", routes((10, 600, 0), (7, 0, 600))), ["NothingRouted"]),
    "one client has the wrong host": (tap("a", routes((20, 600, 30))), [UNROUTED]),
    "a scan on a quiet night": (tap("a", routes((10, 0, 0), (1, 0, 900), (2, 0, 0))), []),
    "a stray request now and then": (tap("a", routes(*[(2, 0, 0), (1, 0, 1)] * 10)), []),
    "lag": (tap("a", {"event_loop_lag_seconds{": gauge((10, 0.001), (10, 0.2))}), ["Lagging"]),
    "a spike of lag": (
        tap("a", {"event_loop_lag_seconds{": gauge((10, 0.001), (1, 9), (5, 0.001))}),
        [],
    ),
    "pauses that go on": (tap("a", pauses((5, 0), (10, 3))), ["Lagging"]),
    "one long pause": (tap("a", pauses((5, 0), (1, 30), (9, 0))), []),
    "a failed reload": (
        tap("a", {"config_last_reload_successful{": gauge((5, 1), (7, 0))}),
        ["ReloadFailed"],
    ),
    "a failed reload, mended": (
        tap("a", {"config_last_reload_successful{": gauge((5, 1), (7, 0), (1, 1))}),
        [],
    ),
    "the log cannot be written": (
        tap("a", {'meter_faults_total{reason="log_write_failed"': counter((5, 0), (3, 40))}),
        ["LosingRecords"],
    ),
    "the collector refuses spans": (
        tap("a", {'meter_faults_total{reason="span_export_failed"': counter((5, 0), (3, 40))}),
        ["LosingRecords"],
    ),
    "clients send bad JSON": (
        tap("a", {'meter_faults_total{reason="malformed_request"': counter((8, 40))}),
        [],
    ),
}

# A sample for each ten minutes.
WEEKS = {
    "a burn of 1.5 for days": (tap("a", verdicts(0.99, (432, 985, 15))), [SLOWLY]),
    "a burn of 1.5 for a day": (tap("a", verdicts(0.99, (288, 1000, 0), (144, 985, 15))), []),
    "a burn of 4 for a day": (tap("a", verdicts(0.99, (288, 5000, 0), (144, 960, 40))), [SLOWLY]),
    "the night after a peak near the forecast": (
        tap("a", forecast((6, 0.9), (60, 0.3), (60, None))),
        ["NearCapacity"],
    ),
    "a day with more replicas": (tap("a", forecast((6, 0.9), (146, 0.6))), []),
    "the day after": (tap("a", verdicts(0.99, (390, 960, 40), (42, 1000, 0))), []),
}


def run_day(folder, series, minutes, section, check):
    """Runs a check of promtool's at the last sample. Samples are `minutes` apart."""
    check |= {"eval_time": f"{(max(map(len, series.values())) - 1) * minutes}m"}
    inputs = [
        {"series": key, "values": " ".join("_" if v is None else str(v) for v in values)}
        for key, values in series.items()
    ]
    suite = {
        "rule_files": [str(RULES)],
        "evaluation_interval": f"{minutes}m",
        "group_eval_order": re.findall(r"- name: (.+)", RULES.read_text()),
        "tests": [{"interval": f"{minutes}m", "input_series": inputs, section: [check]}],
    }
    (folder / "day.yml").write_text(json.dumps(suite))
    run("promtool", "test", "rules", folder / "day.yml")


@pytest.mark.parametrize("name", [*DAYS, *WEEKS])
def test_what_fires(tmp_path, name):
    series, firing = (DAYS | WEEKS)[name]
    check = {
        # A count, so that one trouble that raises its alert twice fails too.
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "exp_samples": [{"labels": f'{{alertname="Tokentap{a}"}}', "value": 1} for a in firing],
    }
    run_day(tmp_path, series, 1 if name in DAYS else 10, "promql_expr_test", check)


def missing(name, misses, *incidents):
    return tap(name, verdicts(0.99, (20, 0, misses)), *incidents)


ALWAYS = (20, 1)
# What the burn's page ends with. It fires in each, so a change of cause does not start it anew.
CAUSES = {
    "none": (missing("a", 60), ""),
    "a culprit": (
        missing("a", 60, incident("more_requests", ALWAYS, tenant="acme")),
        ' Cause: more_requests, from tenant="acme".',
    ),
    "one that has just changed": (
        missing(
            "a",
            60,
            incident("longer_prompts", (19, 1), (1, "stale")),
            incident("hang", (19, None), (1, 1)),
        ),
        " Cause: hang.",
    ),
    "one that has just ended": (
        missing("a", 60, incident("down", (18, 1), (2, "stale"))),
        " Cause: down.",
    ),
    "one that is long over": (missing("a", 60, incident("down", (9, 1), (11, "stale"))), ""),
    "that of most misses": (
        missing("a", 40, incident("slower_server", ALWAYS))
        | missing("b", 40, incident("slower_server", ALWAYS))
        | missing("c", 60, incident("errors", ALWAYS)),
        " Cause: slower_server.",
    ),
    **{
        f"{cause}, where one replica with {misses} misses knows it": (
            missing("a", 600, incident("unknown", ALWAYS))
            | missing("b", misses, incident("errors", ALWAYS)),
            f" Cause: {cause}.",
        )
        for misses, cause in [(200, "errors"), (5, "unknown")]
    },
    "none from another job": (
        missing("a", 60) | tap("b", incident("hang", ALWAYS), job="edge"),
        "",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_page_names_its_cause(tmp_path, name):
    series, cause = CAUSES[name]
    text = "100% of the requests of class chat to llama missed in the last 30 minutes."
    labels = {"namespace": "prod", "job": "tokentap", "upstream": "llama", "slo": "chat"}
    page = {
        "exp_labels": labels | {"severity": "page"},
        "exp_annotations": ALERTS[f"Tokentap{FAST}"]["annotations"] | {"description": text + cause},
    }
    check = {"alertname": f"Tokentap{FAST}", "exp_alerts": [page]}
    run_day(tmp_path, series, 1, "alert_rule_test", check)


def test_a_replicas_page_names_that_replicas_cause(tmp_path):
    series = missing("bad", 60, incident("slower_server", ALWAYS)) | tap(
        "others", verdicts(0.99, (20, 9000, 300)), incident("more_requests", ALWAYS)
    )
    text = "100% of a class's requests to llama behind bad missed in the last 5 minutes."
    labels = {"namespace": "prod", "job": "tokentap", "upstream": "llama", "instance": "bad"}
    page = {
        "exp_labels": labels | {"severity": "page"},
        "exp_annotations": ALERTS[f"Tokentap{FAILING}"]["annotations"]
        | {"description": f"{text} Cause: slower_server."},
    }
    check = {"alertname": f"Tokentap{FAILING}", "exp_alerts": [page]}
    run_day(tmp_path, series, 1, "alert_rule_test", check)


def test_every_alert_fires_on_some_day():
    assert {f"Tokentap{alert}" for _, firing in DAYS.values() for alert in firing} == set(ALERTS)


def test_only_what_hurts_users_now_pages():
    severities = {
        name.removeprefix("Tokentap"): alert["labels"]["severity"] for name, alert in ALERTS.items()
    }
    assert set(severities.values()) == {"page", "ticket"}
    pages = {name for name, severity in severities.items() if severity == "page"}
    assert pages == {
        FAST,
        FAILING,
        HUNG,
        INCOMPLETE,
        "AllDown",
        "RefusingConnections",
        "NothingRouted",
    }


def test_every_alert_links_to_its_runbook():
    sections = re.findall(r"^#+ (Tokentap.+)", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert sorted(sections) == sorted(ALERTS)
    for name, alert in ALERTS.items():
        assert alert["annotations"].keys() == {"summary", "description", "runbook_url"}
        assert alert["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


def test_prometheus_and_alertmanager_accept_their_files():
    run("promtool", "check", "rules", "--lint-fatal", RULES)
    run("promtool", "check", "config", CONFIG / "prometheus/prometheus.yml")
    run("amtool", "check-config", CONFIG / "prometheus/alertmanager.yml")
