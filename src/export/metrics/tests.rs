mod exemplars;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use strum::VariantArray;

use super::collect::{Kind, Metadata};
use super::*;
use crate::meter::record::{Operation, Verdict};

/// A store with a clock that stands still until it is set.
struct Fixture {
    config: Config,
    metrics: Arc<Metrics>,
    now: Instant,
    slo: Arc<str>,
}

impl Fixture {
    fn new(tables: &str) -> Self {
        let config = Config::of("", tables);
        let now = Instant::now();
        Self { metrics: Metrics::new(&config, now), config, now, slo: "default".into() }
    }

    fn at(&mut self, milliseconds: u64) -> &mut Self {
        self.now = self.metrics.epoch + Duration::from_millis(milliseconds);
        self
    }

    fn start(&self) -> RequestMetrics {
        self.metrics.start(&"a".into(), self.now)
    }

    fn labels<'a>(&'a self, model: &'a str, custom: &'a [Option<String>]) -> RequestLabels<'a> {
        RequestLabels {
            model: Some(model),
            operation: Operation::Chat,
            slo: &self.slo,
            custom,
            is_accepted: true,
        }
    }

    fn end(&self, mut request: RequestMetrics, labels: &RequestLabels<'_>, record: &Record) {
        request.end(labels, record.outcome, self.now);
        request.count_record(record, self.now);
    }

    /// Counts a good request from its start to its record.
    fn serve(&self, model: &str, tenant: &[&str]) {
        let custom: Vec<_> = tenant.iter().map(|value| Some(value.to_string())).collect();
        self.end(self.start(), &self.labels(model, &custom), &record(Verdict::Good, 1));
    }

    fn advance(
        &self,
        request: &mut RequestMetrics,
        labels: &RequestLabels<'_>,
        progress: &Progress,
    ) {
        let open = &mut OpenRequests::default();
        self.metrics.batch(self.now).update(request, Some(labels), labels.model, progress, open);
    }

    fn know_everything(&self) {
        let [low, requests_per_second, high] = [4.0, 5.0, 6.0].map(Some);
        let forecast = Forecast { low, requests_per_second, high, ..Forecast::default() };
        self.metrics.set_forecast(&"a".into(), Some(forecast));
        self.metrics.set_utilization("a", Some(0.5));
        self.metrics.set_headroom("a", Some(2.0));
        let facts = ServerFacts {
            engine: Some("vllm".into()),
            engine_version: Some("1".into()),
            slots: Some(8),
            kv_tokens: Some(9),
        };
        self.metrics.set_facts("a", facts.into());
        let culprit = Some(("tenant".into(), "x".into()));
        self.metrics.set_incident("a", Some(IncidentLabels { cause: "hang", culprit }));
    }

    fn tick(&self, open_requests: OpenRequests) {
        self.metrics.record_tick(0, self.now, self.now, open_requests);
    }

    fn text(&self) -> String {
        self.text_in(Format::Text)
    }

    fn text_in(&self, format: Format) -> String {
        self.encode(&self.metrics.snapshot(self.now), format)
    }

    fn encode(&self, snapshot: &Snapshot, format: Format) -> String {
        let mut out = Vec::new();
        expose(&mut out, format, snapshot, &self.config, Default::default()).unwrap();
        String::from_utf8(out).unwrap()
    }

    fn samples(&self) -> BTreeMap<String, f64> {
        self.samples_of(&self.metrics.snapshot(self.now))
    }

    fn samples_of(&self, snapshot: &Snapshot) -> BTreeMap<String, f64> {
        let sample = |line: &str| {
            line.rsplit_once(' ').map(|(series, value)| (series.into(), value.parse().unwrap()))
        };
        self.encode(snapshot, Format::Text)
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(sample)
            .collect()
    }

    /// The sum of the series of `name` that have these labels, written as `key="value" …`.
    fn sum(&self, name: &str, labels: &str) -> f64 {
        let is_wanted = |series: &str| {
            series.split('{').next() == Some(&format!("tokentap_{name}"))
                && labels.split_whitespace().all(|label| series.contains(label))
        };
        let values: Vec<f64> = self
            .samples()
            .into_iter()
            .filter(|(series, _)| is_wanted(series))
            .map(|(_, value)| value)
            .collect();
        assert!(!values.is_empty(), "no {name} with {labels}");
        values.iter().sum()
    }

    fn models(&self) -> Vec<String> {
        let groups = self.metrics.snapshot(self.now).groups;
        groups
            .iter()
            .map(|group| group.key.model.to_string())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }
}

fn record(verdict: Verdict, output_tokens: u64) -> Record {
    let outcome = if verdict == Verdict::Failed { Outcome::Truncated } else { Outcome::Completed };
    serde_json::from_value(json!({
        "v": 1, "time": "2026-01-01T00:00:00Z", "upstream": "a", "outcome": outcome, "verdict": verdict,
        "elapsed_seconds": 3, "duration_seconds": 2.8, "ttft_seconds": 0.437, "time_to_first_answer_seconds": 0.5,
        "tpot_seconds": 0.025, "input_tokens": 10, "cached_input_tokens": 4, "output_tokens": output_tokens,
        "reasoning_tokens": 1, "input_tokens_source": "usage", "output_tokens_source": "estimate", "finish_reason": "length",
        "queue_seconds": 0.3, "prefill_seconds": 0.125,
    }))
    .unwrap()
}

fn running(output_tokens: u64, verdict: Option<Verdict>) -> Progress {
    Progress { output_tokens, verdict, ..Progress::default() }
}

#[test]
fn a_hundred_requests_with_sixty_good_in_ten_seconds() {
    let mut fixture = Fixture::new("");
    for index in 0..100 {
        let verdict = if index < 60 { Verdict::Good } else { Verdict::SlowStart };
        fixture.at(20_500 + index * 90);
        fixture.end(fixture.start(), &fixture.labels("m", &[]), &record(verdict, 4));
    }
    fixture.at(30_000);
    for (name, labels, rate) in [
        ("arrival_requests_per_second", "", 10.0),
        ("throughput_requests_per_second", "", 10.0),
        ("goodput_requests_per_second", "", 6.0),
        ("goodput_tokens_per_second", "", 24.0),
        ("throughput_tokens_per_second", "\"output\"", 40.0),
        ("throughput_tokens_per_second", "\"input\"", 100.0),
        ("slo_attainment_ratio", "", 0.6),
    ] {
        assert_eq!(fixture.sum(name, &format!("window=\"10s\" {labels}")), rate, "{name}");
    }
    fixture.at(40_000);
    assert_eq!(fixture.sum("throughput_requests_per_second", "window=\"10s\""), 0.0);
    assert_eq!(fixture.sum("throughput_requests_per_second", "window=\"1m\""), 2.5);
    let attained = |window| {
        fixture
            .samples()
            .keys()
            .any(|series| series.contains("attainment") && series.contains(window))
    };
    assert!(!attained("\"10s\"") && attained("\"1m\""));
}

#[test]
fn twelve_hundred_requests_with_180_000_tokens_in_a_minute() {
    let mut fixture = Fixture::new("");
    for index in 0..1200 {
        fixture.at(60_000 + index * 50);
        fixture.end(fixture.start(), &fixture.labels("m", &[]), &record(Verdict::Good, 150));
    }
    fixture.at(120_000);
    assert_eq!(fixture.sum("throughput_requests_per_second", "window=\"1m\""), 20.0);
    assert_eq!(fixture.sum("throughput_tokens_per_second", "window=\"1m\" \"output\""), 3000.0);
}

#[test]
fn a_record_reaches_each_metric_once_and_only_a_completed_one_the_histograms() {
    let mut fixture = Fixture::new("[[slo]]\nname = \"default\"\nttft = \"437ms\"");
    for verdict in [Verdict::Good, Verdict::Failed, Verdict::Excluded] {
        let mut request = fixture.start();
        request.gap(Duration::from_millis(20));
        let progress = Progress { ttft: Some(Duration::from_millis(437)), ..running(5, None) };
        fixture.advance(&mut request, &fixture.labels("m", &[]), &progress);
        request.gap(Duration::from_millis(21));
        fixture.end(request, &fixture.labels("m", &[]), &record(verdict, 81));
    }
    fixture.at(1000);
    for (name, labels, value) in [
        ("requests_total", "outcome=\"completed\"", 2.0),
        ("slo_class_verdicts_total", "verdict=\"failed\"", 1.0),
        ("slo_attainment_ratio", "window=\"10s\"", 0.5),
        ("throughput_requests_per_second", "window=\"10s\"", 2.0),
        ("input_tokens_total", "", 30.0),
        ("cached_input_tokens_total", "", 12.0),
        ("output_tokens_total", "", 243.0),
        ("reasoning_tokens_total", "", 3.0),
        ("good_output_tokens_total", "", 81.0),
        ("token_counts_total", "\"input\" \"usage\"", 3.0),
        ("token_counts_total", "\"output\" \"estimate\"", 3.0),
        ("finish_reasons_total", "\"length\"", 3.0),
        ("time_to_first_token_seconds_bucket", "le=\"0.437\"", 3.0),
        ("time_to_first_token_seconds_bucket", "le=\"0.4\"", 0.0),
        ("time_to_first_answer_seconds_sum", "", 1.5),
        ("chunk_gap_seconds_bucket", "le=\"0.02\"", 3.0),
        ("chunk_gap_seconds_count", "", 6.0),
        ("time_per_output_token_seconds_sum", "", 0.05),
        ("request_duration_seconds_sum", "", 5.6),
        ("request_input_tokens_sum", "", 20.0),
        ("request_output_tokens_bucket", "le=\"128\"", 2.0),
    ] {
        assert_eq!(fixture.sum(name, labels), value, "{name} {labels}");
    }
}

#[test]
fn overcounted_tokens_are_taken_off_later_increments() {
    let fixture = Fixture::new("");
    let mut request = fixture.start();
    let labels = fixture.labels("m", &[]);
    fixture.advance(&mut request, &labels, &running(10, None));
    fixture.end(request, &labels, &record(Verdict::Good, 7));
    assert_eq!(fixture.sum("output_tokens_total", ""), 10.0);
    for (tokens, total) in [(2, 10.0), (5, 14.0)] {
        fixture.end(fixture.start(), &labels, &record(Verdict::Good, tokens));
        assert_eq!(fixture.sum("output_tokens_total", ""), total);
    }
}

#[test]
fn occupancy_grows_while_a_request_is_open_and_covers_its_whole_life() {
    let mut fixture = Fixture::new("[labels]\nheaders = { tenant = \"x\" }");
    fixture.serve("m", &["known"]);
    let tenants = ["known", "new"].map(|name| [Some(name.to_owned())]);
    let mut requests = [fixture.at(1000).start(), fixture.start()];
    let mut tick = |fixture: &Fixture, is_accepted| {
        for (request, tenant) in requests.iter_mut().zip(&tenants) {
            let labels = RequestLabels { is_accepted, ..fixture.labels("m", tenant) };
            fixture.advance(request, &labels, &Progress::default());
        }
    };
    let occupancy = |fixture: &Fixture| {
        ["known", "new"].map(|name| fixture.sum("occupancy_seconds_total", &format!("\"{name}\"")))
    };

    // Before its answer the new tenant has earned no label, and must not be counted as `other`.
    tick(fixture.at(1500), false);
    assert_eq!(fixture.sum("occupancy_seconds_total", ""), 0.5);
    tick(fixture.at(3000), true);
    assert_eq!(occupancy(&fixture), [2.0, 2.0]);

    fixture.at(3250);
    for (request, tenant) in requests.into_iter().zip(&tenants) {
        fixture.end(request, &fixture.labels("m", tenant), &record(Verdict::Good, 1));
    }
    assert_eq!(occupancy(fixture.at(9000)), [2.25, 2.25]);
    assert_eq!(fixture.sum("request_seconds_total", ""), 4.5);
}

#[test]
fn occupancy_waits_for_a_model_that_only_the_response_names() {
    let mut fixture = Fixture::new("");
    let mut request = fixture.start();
    fixture.at(1000);
    let nameless = RequestLabels { model: None, ..fixture.labels("", &[]) };
    fixture.advance(&mut request, &nameless, &Progress::default());
    fixture.end(request, &fixture.labels("m", &[]), &record(Verdict::Good, 1));
    assert_eq!(fixture.models(), ["m"]);
    assert_eq!(fixture.sum("occupancy_seconds_total", ""), 1.0);
}

#[test]
fn the_servers_times_have_series_only_where_it_told_them() {
    let fixture = Fixture::new("[buckets]\nttft = [\"300ms\"]");
    fixture.serve("both", &[]);
    let no_queue = Record { queue_seconds: None, ..record(Verdict::Failed, 1) };
    fixture.end(fixture.start(), &fixture.labels("prefill", &[]), &no_queue);

    assert_eq!(fixture.sum("server_queue_seconds_bucket", "le=\"0.3\""), 1.0);
    assert_eq!(fixture.sum("server_prefill_seconds_sum", ""), 0.25);
    let samples = fixture.samples();
    let mut queues = samples.keys().filter(|series| series.contains("server_queue_seconds"));
    assert!(queues.all(|series| series.contains("\"both\"")));
}

#[test]
fn a_request_knows_how_many_others_were_open_and_how_many_of_them_waited() {
    let fixture = Fixture::new("");
    let mut open = [fixture.start(), fixture.start(), fixture.start()];
    open[0].set_phase(Phase::Streaming, fixture.now);
    open[1].set_phase(Phase::Unstreamed, fixture.now);
    let last = fixture.start();
    assert_eq!((last.in_flight_at_start(), last.waiting_at_start()), (3, 1));
}

#[test]
fn open_requests_show_by_phase_with_their_time_and_silence() {
    let mut fixture = Fixture::new("");
    fixture.serve("m", &[]);
    let mut first = fixture.start();
    let mut second = fixture.at(1000).start();
    assert_eq!((first.in_flight_at_start(), second.in_flight_at_start()), (0, 1));
    first.set_phase(Phase::Streaming, fixture.at(3000).now);
    let mut open_requests = OpenRequests::default();
    let silent = |ms| Progress { silence: Duration::from_millis(ms), ..Progress::default() };
    let mut batch = fixture.metrics.batch(fixture.now);
    batch.update(&mut first, None, Some("m"), &silent(500), &mut open_requests);
    batch.update(&mut second, None, Some("new"), &silent(6000), &mut open_requests);
    drop(batch);
    fixture.at(7000).tick(open_requests);
    for (phase, seconds, silence) in [("\"waiting\"", 9.0, 6.0), ("\"streaming\"", 4.0, 0.5)] {
        assert_eq!(fixture.sum("requests_in_flight", phase), 1.0);
        assert_eq!(fixture.sum("request_seconds_total", phase), seconds);
        assert_eq!(fixture.sum("longest_silence_seconds", phase), silence);
    }
    let open = fixture.metrics.snapshot(fixture.now).upstreams.remove(0).open;
    assert_eq!(
        (open["m"].requests.into_array(), open["other"].requests.into_array()),
        ([0, 1, 0], [1, 0, 0])
    );
    drop(second);
    assert_eq!(fixture.sum("longest_silence_seconds", "\"waiting\""), 0.0);
}

#[test]
fn a_new_label_needs_a_2xx_and_room_and_a_request_keeps_its_first_label() {
    let fixture = Fixture::new("[labels]\nmax_models = 2\nmodels = [\"m*\"]");
    let refused = |model| RequestLabels { is_accepted: false, ..fixture.labels(model, &[]) };
    let mut hung = fixture.start();
    fixture.advance(&mut hung, &refused("m1"), &running(0, Some(Verdict::SlowStart)));
    fixture.end(hung, &fixture.labels("m1", &[]), &record(Verdict::SlowStart, 1));
    assert_eq!(fixture.models(), ["other"]);

    for model in ["unknown", "other", "not listed", "m1", "m2", "m3", "m1"] {
        fixture.serve(model, &[]);
    }
    for model in ["m1", "m4"] {
        fixture.end(fixture.start(), &refused(model), &record(Verdict::Failed, 0));
    }
    assert_eq!(fixture.models(), ["m1", "m2", "other", "unknown"]);
    assert_eq!(fixture.sum("requests_total", "model=\"m1\""), 3.0);
    assert_eq!(fixture.sum("label_overflows_total", "label=\"model\""), 1.0);
}

#[test]
fn a_series_expires_after_an_idle_hour_unless_a_request_uses_it() {
    let mut fixture =
        Fixture::new("[labels]\nmax_models = 2\nmax_header_sets = 2\nheaders = { tenant = \"x\" }");
    let mut open = fixture.start();
    let tenant = [Some("t".to_owned())];
    fixture.advance(&mut open, &fixture.labels("held", &tenant), &running(1, None));
    fixture.at(1000).serve("idle", &["t"]);
    fixture.at(3_600_999).tick(OpenRequests::default());
    assert_eq!(fixture.models(), ["held", "idle"]);
    fixture.at(3_661_000).tick(OpenRequests::default());
    assert_eq!(fixture.models(), ["held"]);

    fixture.serve("new", &["u"]);
    fixture.serve("new", &["v"]);
    fixture.end(open, &fixture.labels("held", &tenant), &record(Verdict::Good, 2));
    assert_eq!(fixture.sum("output_tokens_total", "\"held\" tenant=\"t\""), 2.0);
    assert_eq!(
        ["\"u\"", "\"other\""]
            .map(|tenant| fixture.sum("requests_total", &format!("\"new\" tenant={tenant}"))),
        [1.0, 1.0]
    );
    assert_eq!(fixture.sum("slo_class_verdicts_total", ""), 4.0);
}

#[test]
fn made_up_names_do_not_grow_the_store() {
    let fixture = Fixture::new("[labels]\nheaders = { tenant = \"x\" }");
    let record = record(Verdict::Good, 1);
    let mut series = Vec::new();
    for index in 1..=20_000 {
        let (model, tenant) = (format!("m{index}"), [Some(format!("t{index}"))]);
        fixture.end(fixture.start(), &fixture.labels(&model, &tenant), &record);
        if index == 1000 || index == 20_000 {
            series.push(fixture.samples().len());
        }
    }
    assert_eq!(series[0], series[1]);
    assert_eq!(fixture.sum("label_overflows_total", ""), 40_000.0 - 20.0 - 500.0);
}

#[test]
fn the_stated_most_series_is_what_the_worst_traffic_causes() {
    for (tables, headers) in [("", 0), ("max_header_sets = 3\nheaders = { tenant = \"x\" }", 1)] {
        let mut fixture = Fixture::new(&format!("[labels]\nmax_models = 2\n{tables}"));
        for model in ["m1", "m2", "m3", "unknown"] {
            for &operation in Operation::VARIANTS {
                for tenant in [None, Some("1"), Some("2"), Some("3"), Some("4")] {
                    let tenant = [tenant.map(String::from)];
                    let labels =
                        RequestLabels { operation, ..fixture.labels(model, &tenant[..headers]) };
                    fixture.end(fixture.start(), &labels, &record(Verdict::Good, 1));
                }
            }
        }
        fixture.know_everything();
        assert_eq!(fixture.at(1000).samples().len(), max_series(&fixture.config, fixture.now));
    }
}

#[test]
fn a_finding_is_a_gauge_only_while_it_is_known_and_its_upstream_is_configured() {
    let mut fixture = Fixture::new("info = { engine = 'fork' }");
    let unknown = fixture.samples();
    fixture.know_everything();
    let added = |fixture: &Fixture| -> Vec<String> {
        let new = fixture.samples().into_iter().filter(|(series, _)| !unknown.contains_key(series));
        new.map(|(series, value)| format!("{series} {value}").replace("upstream=\"a\"", ""))
            .collect()
    };
    assert_eq!(
        added(&fixture),
        [
            r#"tokentap_capacity_forecast_requests_per_second{,bound="estimate"} 5"#,
            r#"tokentap_capacity_forecast_requests_per_second{,bound="high"} 6"#,
            r#"tokentap_capacity_forecast_requests_per_second{,bound="low"} 4"#,
            r#"tokentap_headroom_ratio{} 2"#,
            r#"tokentap_incident_info{,cause="hang",culprit_label="tenant",culprit_value="x"} 1"#,
            r#"tokentap_upstream_info{,engine="fork",version="1"} 1"#,
            r#"tokentap_upstream_kv_tokens{} 9"#,
            r#"tokentap_upstream_slots{} 8"#,
            r#"tokentap_utilization_ratio{} 0.5"#,
        ]
    );
    fixture.config.upstreams.clear();
    assert_eq!(added(&fixture), [""; 0]);
}

#[test]
fn prometheus_sees_every_counter_and_histogram_start_at_zero() {
    let mut fixture = Fixture::new("[labels]\nheaders = { tenant = 'x' }");
    let prometheus = Scraper::new([127, 0, 0, 1].into(), "Prometheus");
    let mut before = fixture.samples_of(&fixture.metrics.scrape(&prometheus, fixture.now));
    // After a change, one scrape has the new series at zero, and the next has the true values.
    let mut check = |fixture: &Fixture, what: &str| {
        let counts = |snapshot: Snapshot| {
            let mut samples = fixture.samples_of(&snapshot);
            samples.retain(|series, _| {
                ["_total{", "_bucket{", "_sum{", "_count{"].iter().any(|end| series.contains(end))
            });
            samples
        };
        let truth = counts(fixture.metrics.snapshot(fixture.now));
        let mut expected = truth.clone();
        expected.iter_mut().filter(|it| !before.contains_key(it.0)).for_each(|it| *it.1 = 0.0);
        assert_eq!(counts(fixture.metrics.scrape(&prometheus, fixture.now)), expected, "{what}");
        before = counts(fixture.metrics.scrape(&prometheus, fixture.now));
        assert_eq!(before, truth, "{what}");
    };

    let untold = Record { queue_seconds: None, ..record(Verdict::Good, 1) };
    fixture.end(fixture.start(), &fixture.labels("m", &[None]), &untold);
    check(&fixture, "a model");
    fixture.serve("m", &["t"]);
    check(&fixture, "a tenant, and the server's first time");
    fixture.metrics.count_response(&"a".into(), 500);
    check(&fixture, "a status");
    fixture.slo = "added".into();
    fixture.serve("m", &["t"]);
    check(&fixture, "a class");
    fixture.metrics.count_unmetered_post(&"b".into());
    check(&fixture, "an upstream");

    // This one expires and comes back between two scrapes, with the same count.
    fixture.at(3_650_000);
    fixture.metrics.scrape(&prometheus, fixture.now);
    fixture.at(3_660_000).tick(OpenRequests::default());
    fixture.serve("m", &["t"]);
    let tokens = || fixture.metrics.scrape(&prometheus, fixture.now).label_sets[0].counters;
    assert_eq!([tokens().input_tokens, tokens().input_tokens], [0, 10]);
}

#[test]
fn a_clients_text_cannot_leave_its_label() {
    let fixture = Fixture::new("");
    fixture.serve("a\"} 1\nevil{b=\"\\", &[]);
    assert!(fixture.text().contains(r#"model="a\"} 1\\u{a}evil{b=\"\\","#));
}

#[test]
fn the_reference_has_every_metric_with_its_labels_and_every_fault() {
    let fixture =
        Fixture::new("accelerators = 1\ncost_per_hour = 1\n[labels]\nheaders = { tenant = \"x\" }");
    fixture.serve("m", &["t"]);
    fixture.metrics.count_response(&"a".into(), 200);
    fixture.know_everything();
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/metrics.md")).unwrap();
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
    let rows: BTreeMap<&str, &str> =
        rows.map(|(name, rest)| (name, rest.split('|').next().unwrap())).collect();

    let samples = fixture.samples();
    let mut names = vec!["reason"];
    names.extend(Fault::VARIANTS.iter().map(<&str>::from));
    for family in families::FAMILIES.iter().map(|definition| &definition.metadata) {
        names.push(family.name);
        let documented = rows.get(family.name).unwrap_or(&"").replace('H', "L, tenant");
        let documented =
            documented.replace('L', "upstream, model, operation, slo").replace(['`', ' '], "");
        let is_of_family = |series: &&String| {
            series.split('{').next().unwrap().trim_end_matches("_sum") == family.name
        };
        // Some values of the process are there only on Linux.
        let Some(series) = samples.keys().find(is_of_family) else {
            assert!(family.name.starts_with("process_"), "{}", family.name);
            continue;
        };
        let labels = series.split(['{', ',']).skip(1).map(|label| label.split('=').next().unwrap());
        assert_eq!(labels.collect::<Vec<_>>().join(","), documented, "{}", family.name);
    }
    assert_eq!(rows.into_keys().collect::<BTreeSet<_>>(), names.into_iter().collect());
}

#[test]
fn a_name_agrees_with_its_kind_and_unit_and_its_help_needs_no_escaping() {
    for definition in families::FAMILIES {
        let Metadata { name, kind, help } = definition.metadata;
        assert_eq!(name.ends_with("_total"), kind == Kind::Counter, "{name}");
        let is_histogram = matches!(definition.source, collect::Source::Histogram(_));
        assert_eq!(is_histogram, kind == Kind::Histogram, "{name}");
        if let collect::Source::Histogram(measure) = definition.source {
            let is_time = measure.in_base_unit(1_000_000_000) == 1.0;
            assert!(name.ends_with(if is_time { "_seconds" } else { "_tokens" }), "{name}");
        }
        assert!(!help.is_empty() && !help.contains(['\\', '\n', '"']), "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_totals_agree_and_no_counter_falls(steps in prop::collection::vec((0..6u8, 0..8usize, 0..20u64), 1..40)) {
        let mut fixture = Fixture::new("[labels]\nmax_models = 1");
        let mut open = Vec::<(RequestMetrics, Option<Verdict>)>::new();
        let mut before = fixture.samples();
        let mut clock = 0;
        for (step, which, amount) in steps {
            clock += amount * 100;
            let now = fixture.at(clock).now;
            let labels = fixture.labels(["m1", "m2"][which % 2], &[]);
            let verdict = Verdict::VARIANTS[which % 7];
            match (step, which.checked_rem(open.len())) {
                (0, _) | (_, None) => open.push((fixture.start(), None)),
                (1, Some(index)) => open[index].0.set_phase(Phase::VARIANTS[which % 3], now),
                (2 | 3, Some(index)) => {
                    let (request, given) = &mut open[index];
                    *given = given.or((step == 3).then_some(verdict));
                    fixture.advance(request, &labels, &running(amount, *given));
                }
                (4, Some(index)) => fixture.end(open.remove(index).0, &labels, &record(verdict, amount)),
                (_, Some(index)) => drop(open.remove(index)),
            }
            let after = fixture.samples();
            let sum = |name: &str| -> f64 {
                after.iter().filter(|(series, _)| series.starts_with(&format!("tokentap_{name}{{"))).map(|(_, value)| value).sum()
            };
            let unjudged = open.iter().filter(|(_, verdict)| verdict.is_none()).count() as f64;
            prop_assert_eq!(sum("requests_in_flight"), open.len() as f64);
            prop_assert_eq!(sum("requests_started_total"), sum("requests_total") + open.len() as f64);
            prop_assert_eq!(sum("requests_started_total"), sum("slo_verdicts_total") + unjudged);
            prop_assert_eq!(sum("slo_class_verdicts_total"), sum("slo_verdicts_total"));
            for (series, value) in before.iter().filter(|(series, _)| series.contains("_total")) {
                prop_assert!(after[series] >= *value, "{} fell", series);
            }
            before = after;
        }
    }
}

#[test]
fn pauses_add_up() {
    let fixture = Fixture::new("");
    fixture.metrics.count_pause(Duration::from_millis(1500));
    fixture.metrics.count_pause(Duration::from_millis(250));
    assert!(fixture.text().contains("\ntokentap_paused_seconds_total 1.75\n"));
}

#[test]
fn native_buckets_count_seconds_and_tokens_only_when_switched_on() {
    for is_on in [true, false] {
        let fixture = Fixture::new(&format!("[metrics]\nnative_histograms = {is_on}"));
        let mut request = fixture.start();
        request.gap(Duration::from_millis(250));
        request.gap(Duration::from_millis(250));
        fixture.end(request, &fixture.labels("m", &[]), &record(Verdict::Good, 16));

        let totals = &fixture.metrics.snapshot(fixture.now).groups[0].totals;
        for (measure, bucket) in [
            (Measure::ChunkGap, (-16, 2)),
            (Measure::TimeToFirstAnswer, (-8, 1)),
            (Measure::OutputTokens, (32, 1)),
        ] {
            let buckets: Vec<_> = totals.observations[measure].native().positive().collect();
            assert_eq!(buckets, Vec::from_iter(is_on.then_some(bucket)), "{measure:?}");
        }
    }
}
