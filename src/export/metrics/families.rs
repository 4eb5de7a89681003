//! Defines every metric: its name, kind and help, and where its values come from.

use std::time::Duration;

use super::collect::{Definition, Family, Kind, Label, Metadata, Samples, Scrape, Source};
use super::layout::Measure;
use super::process;
use super::series::GroupTotals;
use super::snapshot::{Rates, UpstreamSnapshot};
use crate::config;
use crate::meter::record;

/// The families of a scrape, without those that have no series.
///
/// Each is built only when it is asked for, so that a large scrape is never in memory twice.
pub(super) fn collect<'a>(scrape: &Scrape<'a>) -> impl Iterator<Item = Family<'a>> {
    let families = FAMILIES.iter().map(|definition| definition.collect(scrape));
    families.filter(|family| !family.samples.is_empty())
}

#[rustfmt::skip]
pub(super) static FAMILIES: &[Definition] = {
    use Source::*;
    &[
        counter("tokentap_requests_started_total",
            "Metered requests that have arrived.",
            PerUpstream(|upstream, _, out| out.add(upstream.totals.started as f64))),
        counter("tokentap_requests_total",
            "Metered requests that have ended, by outcome.",
            PerLabelSet(|set, out| out.add_each("outcome", &set.outcomes))),
        counter("tokentap_slo_verdicts_total",
            "Verdicts, each counted when it became certain.",
            PerLabelSet(|set, out| out.add_each("verdict", &set.verdicts))),
        counter("tokentap_slo_class_verdicts_total",
            "Verdicts by class alone: there from start-up and never expired.",
            PerUpstream(class_verdicts)),
        counter("tokentap_input_tokens_total",
            "Prompt tokens, cached ones included.",
            PerLabelSet(|set, out| out.add(set.input_tokens as f64))),
        counter("tokentap_cached_input_tokens_total",
            "Prompt tokens that the server had cached.",
            PerLabelSet(|set, out| out.add(set.cached_input_tokens as f64))),
        counter("tokentap_output_tokens_total",
            "Generated tokens, reasoning included, counted while streams run.",
            PerLabelSet(|set, out| out.add(set.output_tokens as f64))),
        counter("tokentap_reasoning_tokens_total",
            "Generated tokens that were reasoning.",
            PerLabelSet(|set, out| out.add(set.reasoning_tokens as f64))),
        counter("tokentap_good_output_tokens_total",
            "Generated tokens of good requests, counted when those end.",
            PerLabelSet(|set, out| out.add(set.good_output_tokens as f64))),
        counter("tokentap_request_seconds_total",
            "Time that requests have been open. Its rate is the mean concurrency.",
            PerUpstream(request_time)),
        counter("tokentap_occupancy_seconds_total",
            "Time that requests have been open, by model and tenant. Its rate is their mean concurrency.",
            PerLabelSet(|set, out| out.add(seconds(set.occupancy)))),
        counter("tokentap_token_counts_total",
            "Requests by the source of their token counts.",
            PerGroup(token_counts)),
        counter("tokentap_finish_reasons_total",
            "Requests by why the model stopped.",
            PerGroup(|group, out| out.add_each("reason", &group.finish_reasons))),
        counter("tokentap_http_responses_total",
            "Responses by status, metered or not, the tap's own included.",
            PerUpstream(responses)),
        counter("tokentap_unmetered_posts_total",
            "POSTs that were no inference as far as the tap knows, except on a route that is off.",
            PerUpstream(|upstream, _, out| out.add(upstream.totals.unmetered_posts as f64))),
        counter("tokentap_meter_faults_total",
            "What the meter skipped or dropped. None of it touched traffic.",
            Global(|scrape, out| out.add_each("reason", &scrape.snapshot.faults))),
        counter("tokentap_label_overflows_total",
            "Requests counted as other because a cap on labels was reached.",
            Global(|scrape, out| out.add_each("label", &scrape.snapshot.overflows))),

        histogram("tokentap_time_to_first_token_seconds",
            "From a request's head to the first output of its stream.",
            Measure::Ttft),
        histogram("tokentap_time_to_first_answer_seconds",
            "From a request's head to the first output that is not reasoning.",
            Measure::TimeToFirstAnswer),
        histogram("tokentap_chunk_gap_seconds",
            "Between consecutive outputs of one choice.",
            Measure::ChunkGap),
        histogram("tokentap_time_per_output_token_seconds",
            "A completed stream's mean time for each token after its first.",
            Measure::Tpot),
        histogram("tokentap_request_duration_seconds",
            "From a completed request's head to its last output.",
            Measure::Duration),
        histogram("tokentap_request_input_tokens",
            "The prompt's length, of completed requests.",
            Measure::InputTokens),
        histogram("tokentap_request_output_tokens",
            "The answer's length, of completed requests.",
            Measure::OutputTokens),
        histogram("tokentap_server_queue_seconds",
            "The wait before the engine first worked on a request, where the server tells it.",
            Measure::ServerQueue),
        histogram("tokentap_server_prefill_seconds",
            "From the end of that wait to the first token, where the server tells it.",
            Measure::ServerPrefill),

        gauge("tokentap_requests_in_flight",
            "Open metered requests, by phase.",
            PerUpstream(|upstream, _, out| out.add_each("phase", &upstream.totals.in_flight))),
        gauge("tokentap_longest_silence_seconds",
            "The longest current wait for a first or next output.",
            PerUpstream(longest_silence)),
        gauge("tokentap_arrival_requests_per_second",
            "Offered load: metered requests that arrived in the window.",
            PerUpstream(arrivals)),
        gauge("tokentap_throughput_requests_per_second",
            "Requests that completed in the window.",
            PerWindow(|rates, out| out.add(rates.completed))),
        gauge("tokentap_throughput_tokens_per_second",
            "Tokens in the window, whatever the outcome of their requests.",
            PerWindow(token_throughput)),
        gauge("tokentap_goodput_requests_per_second",
            "Requests that completed within their objectives in the window.",
            PerWindow(|rates, out| out.add(rates.good))),
        gauge("tokentap_goodput_tokens_per_second",
            "Output tokens of the good requests in the window.",
            PerWindow(|rates, out| out.add(rates.good_tokens))),
        gauge("tokentap_slo_attainment_ratio",
            "Good requests among the good and missed ones in the window.",
            PerWindow(|rates, out| out.add_if_some(rates.attainment()))),
        gauge("tokentap_slo_target_ratio",
            "The share of a class's requests that should be good.",
            Global(targets)),
        gauge("tokentap_slo_objective_seconds",
            "The bounds of each class.",
            Global(objectives)),
        gauge("tokentap_capacity_forecast_requests_per_second",
            "The steady arrival rate at which a model of the server loses the target.",
            PerConfiguredUpstream(forecast)),
        gauge("tokentap_utilization_ratio",
            "Recent work over the work that one replica can do. Its sum is the replicas needed.",
            PerConfiguredUpstream(|_, it, out| out.add_if_some(it.findings.utilization))),
        gauge("tokentap_headroom_ratio",
            "How many times its present load the replica can take at least.",
            PerConfiguredUpstream(|_, it, out| out.add_if_some(it.findings.headroom))),
        gauge("tokentap_incident_info",
            "1 during an incident. Its labels are the cause and the culprit.",
            PerConfiguredUpstream(incident)),
        gauge("tokentap_upstream_info",
            "Always 1. Its labels are the engine, its version and the configured info.",
            PerConfiguredUpstream(info)),
        gauge("tokentap_upstream_slots",
            "The most sequences that the server runs at once.",
            PerConfiguredUpstream(|_, it, out| out.add_if_some(it.findings.facts.slots.map(|n| n as f64)))),
        gauge("tokentap_upstream_kv_tokens",
            "The tokens that the server's KV cache holds.",
            PerConfiguredUpstream(|_, it, out| out.add_if_some(it.findings.facts.kv_tokens.map(|n| n as f64)))),
        gauge("tokentap_upstream_accelerators",
            "The upstream's accelerators, as configured.",
            PerConfiguredUpstream(|configured, _, out| out.add_if_some(configured.accelerators))),
        gauge("tokentap_upstream_cost_per_hour",
            "What an hour of the upstream costs, as configured.",
            PerConfiguredUpstream(|configured, _, out| out.add_if_some(configured.cost_per_hour))),

        gauge("tokentap_event_loop_lag_seconds",
            "The worst recent lateness of the traffic threads, and so of their timestamps.",
            Global(|scrape, out| out.add(seconds(scrape.snapshot.lag)))),
        counter("tokentap_paused_seconds_total",
            "Time in which a traffic thread did not run. It counts toward no timeout and no miss.",
            Global(|scrape, out| out.add(seconds(scrape.snapshot.paused)))),
        gauge("tokentap_connections_open",
            "Open client connections.",
            Global(|scrape, out| out.add(scrape.connections.open as f64))),
        gauge("tokentap_connections_limit",
            "max_connections, or what the file-descriptor limit allows if that is less.",
            Global(|scrape, out| out.add(scrape.connections.limit as f64))),
        counter("tokentap_connections_refused_total",
            "Client connections beyond the limit, which got a 503.",
            Global(|scrape, out| out.add(scrape.connections.refused as f64))),
        counter("tokentap_requests_unrouted_total",
            "Requests that matched no upstream, which got a 502.",
            Global(|scrape, out| out.add(scrape.connections.unrouted as f64))),
        counter("tokentap_config_reloads_total",
            "Reloads of the configuration, by result.",
            Global(reloads)),
        gauge("tokentap_config_last_reload_successful",
            "0 while the file holds changes that could not be loaded.",
            Global(|scrape, out| out.add(f64::from(!scrape.snapshot.reloads.has_last_failed)))),
        gauge("tokentap_build_info",
            "Always 1. Its label is the version.",
            Global(|_, out| out.add_with([Label::new("version", env!("CARGO_PKG_VERSION"))], 1.0))),

        counter("process_cpu_seconds_total",
            "User and system CPU time.",
            Global(|_, out| out.add(process::cpu_seconds()))),
        gauge("process_resident_memory_bytes",
            "Resident memory.",
            Global(|_, out| out.add_if_some(process::resident_bytes()))),
        gauge("process_virtual_memory_bytes",
            "Virtual memory.",
            Global(|_, out| out.add_if_some(process::virtual_bytes()))),
        gauge("process_threads",
            "Threads of the operating system.",
            Global(|_, out| out.add_if_some(process::threads()))),
        gauge("process_open_fds",
            "Open file descriptors.",
            Global(|_, out| out.add_if_some(process::open_descriptors()))),
        gauge("process_max_fds",
            "The limit on open file descriptors.",
            Global(|_, out| out.add_if_some(process::descriptor_limit()))),
        gauge("process_start_time_seconds",
            "When the process started, in Unix time.",
            Global(|scrape, out| out.add(process::start_time(scrape.snapshot.uptime)))),
    ]
};

const fn counter(name: &'static str, help: &'static str, source: Source) -> Definition {
    Definition { metadata: Metadata { name, kind: Kind::Counter, help }, source }
}

const fn gauge(name: &'static str, help: &'static str, source: Source) -> Definition {
    Definition { metadata: Metadata { name, kind: Kind::Gauge, help }, source }
}

const fn histogram(name: &'static str, help: &'static str, of: Measure) -> Definition {
    let metadata = Metadata { name, kind: Kind::Histogram, help };
    Definition { metadata, source: Source::Histogram(of) }
}

fn class_verdicts<'a>(upstream: &'a UpstreamSnapshot, _: &Scrape<'a>, out: &mut Samples<'a>) {
    for (class, counts) in &upstream.totals.verdicts {
        for (verdict, &count) in counts {
            let labels = [Label::new("slo", class), Label::new("verdict", verdict.into())];
            out.add_with(labels, count as f64);
        }
    }
}

fn request_time(upstream: &UpstreamSnapshot, _: &Scrape<'_>, out: &mut Samples<'_>) {
    for (phase, &time) in &upstream.totals.request_time {
        out.add_with([Label::new("phase", phase.into())], seconds(time));
    }
}

fn token_counts(group: &GroupTotals, out: &mut Samples<'_>) {
    for (direction, counts) in [("input", &group.input_sources), ("output", &group.output_sources)]
    {
        for (source, &count) in counts {
            let labels = [Label::new("direction", direction), Label::new("source", source.into())];
            out.add_with(labels, count as f64);
        }
    }
}

fn responses(upstream: &UpstreamSnapshot, _: &Scrape<'_>, out: &mut Samples<'_>) {
    for (status, &count) in &upstream.totals.responses {
        out.add_with([Label { name: "code", value: status.to_string().into() }], count as f64);
    }
}

fn longest_silence(upstream: &UpstreamSnapshot, _: &Scrape<'_>, out: &mut Samples<'_>) {
    for (phase, &in_flight) in &upstream.totals.in_flight {
        let silences = upstream.open.values().map(|open| open.longest_silence[phase]);
        // The silences date from the last tick, and their requests may have left the phase since.
        let longest = if in_flight > 0 { silences.max() } else { None };
        out.add_with([Label::new("phase", phase.into())], longest.map_or(0.0, seconds));
    }
}

fn arrivals<'a>(upstream: &'a UpstreamSnapshot, scrape: &Scrape<'a>, out: &mut Samples<'a>) {
    for (window, &rate) in scrape.snapshot.layout.windows.iter().zip(&upstream.arrivals) {
        out.add_with([Label::new("window", &window.label)], rate);
    }
}

fn forecast(_: &config::Upstream, upstream: &UpstreamSnapshot, out: &mut Samples<'_>) {
    let Some(forecast) = &upstream.findings.forecast else { return };
    let estimate = forecast.requests_per_second;
    for (bound, rate) in [("low", forecast.low), ("estimate", estimate), ("high", forecast.high)] {
        if let Some(rate) = rate {
            out.add_with([Label::new("bound", bound)], rate);
        }
    }
}

fn token_throughput(rates: &Rates, out: &mut Samples<'_>) {
    out.add_with([Label::new("direction", "input")], rates.input_tokens);
    out.add_with([Label::new("direction", "output")], rates.output_tokens);
}

fn targets<'a>(scrape: &Scrape<'a>, out: &mut Samples<'a>) {
    for class in scrape.config.classes.iter() {
        out.add_with([Label::new("slo", &class.name)], class.target);
    }
}

fn objectives<'a>(scrape: &Scrape<'a>, out: &mut Samples<'a>) {
    for class in scrape.config.classes.iter() {
        for (objective, bound) in class.objectives.iter() {
            let labels = [Label::new("slo", &class.name), Label::new("objective", objective)];
            out.add_with(labels, seconds(bound));
        }
    }
}

fn incident<'a>(_: &config::Upstream, upstream: &'a UpstreamSnapshot, out: &mut Samples<'a>) {
    let Some(incident) = &upstream.findings.incident else { return };
    let (label, value) =
        incident.culprit.as_ref().map_or(("", ""), |(label, value)| (label, value));
    let labels = [("cause", incident.cause), ("culprit_label", label), ("culprit_value", value)];
    out.add_with(labels.map(|(name, value)| Label::new(name, value)), 1.0);
}

fn info<'a>(configured: &'a config::Upstream, it: &'a UpstreamSnapshot, out: &mut Samples<'a>) {
    let facts = &it.findings.facts;
    let told = [("engine", &facts.engine), ("version", &facts.engine_version)].into_iter();
    let told = told
        .filter(|(name, _)| configured.info.iter().all(|(taken, _)| taken != name))
        .filter_map(|(name, value)| Some(Label::new(name, value.as_deref()?)));
    let labels = configured.info.iter().map(|(name, value)| Label::new(name, value));
    out.add_with(labels.chain(told), 1.0);
}

fn reloads(scrape: &Scrape<'_>, out: &mut Samples<'_>) {
    let reloads = scrape.snapshot.reloads;
    out.add_with([Label::new("result", "success")], reloads.succeeded as f64);
    out.add_with([Label::new("result", "failure")], reloads.failed as f64);
}

fn seconds(duration: Duration) -> f64 {
    record::Seconds(duration).into()
}
