use std::time::Instant;

use serde_json::{Value, json};

use super::*;
use crate::analysis::diagnosis::{Cause, Culprit};
use crate::export::metrics::{Metrics, OpenRequests, RequestLabels};
use crate::meter::record::{Operation, Phase, Progress, Seconds, Verdict};
use crate::proxy::observe::OpenRequest;
use crate::view::admin::history::INTERVAL;

/// Metrics and their history, on a clock that moves only when it is advanced.
struct Fixture {
    config: Config,
    metrics: Arc<Metrics>,
    history: History,
    diagnosis: Diagnosis,
    unrouted: u64,
    open: Listing,
    misses: Vec<Arc<Record>>,
    now: Instant,
}

impl Fixture {
    fn new(tables: &str) -> Self {
        let config = Config::of("", tables);
        let now = Instant::now();
        Self {
            metrics: Metrics::new(&config, now),
            diagnosis: Diagnosis::healthy(&config),
            unrouted: 0,
            config,
            history: History::default(),
            open: Listing::default(),
            misses: vec![],
            now,
        }
    }

    fn serve(&self, model: &str, class: &str, verdict: Verdict, ttft: f64) {
        let record: Record = serde_json::from_value(json!({
            "v": 1, "time": "2026-01-01T00:00:00Z", "upstream": "a", "outcome": "completed",
            "verdict": verdict, "elapsed_seconds": 1, "ttft_seconds": ttft, "tpot_seconds": 0.025,
        }))
        .unwrap();
        self.count(&record, model, class, &[], self.now);
    }

    /// Serves a request of a tenant. It lasts a second, and its record has these further fields.
    fn serve_for(&mut self, tenant: &str, fields: Value) {
        let mut record = json!({
            "v": 1, "time": "2026-01-01T00:00:00Z", "upstream": "a", "outcome": "completed",
            "verdict": "good", "elapsed_seconds": 1, "model": "m", "labels": {"tenant": tenant},
            "objectives_seconds": {"ttft": 0.5, "tpot": 0.03, "max_gap": 10},
        });
        record.as_object_mut().unwrap().append(&mut fields.as_object().unwrap().clone());
        let record: Record = serde_json::from_value(record).unwrap();
        self.count(&record, "m", "default", &[Some(tenant.into())], self.now + SECOND);
        if record.verdict.is_miss() {
            self.misses.insert(0, record.into());
        }
    }

    fn count(
        &self,
        record: &Record,
        model: &str,
        class: &str,
        custom: &[Option<String>],
        end: Instant,
    ) {
        let model = Some(model);
        let slo = &class.into();
        let operation = Operation::Chat;
        let subject = RequestLabels { model, operation, slo, custom, is_accepted: true };
        let mut tally = self.metrics.start(&"a".into(), self.now);
        tally.end(&subject, record.outcome, end);
        tally.count_record(record, end);
    }

    fn advance(&mut self, samples: usize) {
        for _ in 0..samples {
            self.now += INTERVAL;
            self.history.sample(&self.metrics.snapshot(self.now), self.unrouted);
        }
    }

    fn page(&self) -> String {
        render(&Sources {
            snapshot: &self.metrics.snapshot(self.now),
            history: &self.history,
            config: &self.config,
            diagnosis: &self.diagnosis,
            servers: &[Arc::default()],
            is_draining: false,
            open: &self.open,
            misses: &self.misses,
            now: "2026-01-01T00:00:02Z".parse().unwrap(),
        })
    }

    #[track_caller]
    fn shows(&self, wanted: &str) {
        let page = self.page().replace("</td><td>", " | ");
        assert!(page.contains(wanted), "{wanted} is not in {page}");
    }

    /// Compares the page's words, with a single space wherever it has tags.
    #[track_caller]
    fn says(&self, wanted: &str) {
        let page = self.page();
        let texts = page.split('<').filter_map(|part| Some(part.split_once('>')?.1));
        let words = texts.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
        assert!(words.contains(wanted), "{wanted} is not in {words}");
    }
}

const SECOND: Duration = Duration::from_secs(1);
const TENANTS: &str = "[labels.headers]\ntenant = 'x-tenant'\n";

#[test]
fn before_the_first_request_it_says_what_to_do_and_keeps_no_points() {
    let mut fixture = Fixture::new("");
    fixture.advance(10);
    fixture.metrics.count_response(&"a".into(), 200);
    fixture.shows("Point a client at the tap's port <code>8400</code>");
    fixture.shows("Other requests so far: 1.");
    assert_eq!(fixture.history.points.capacity(), 0);
}

#[test]
fn unmetered_posts_are_told_with_or_without_other_traffic() {
    let mut fixture = Fixture::new("");
    fixture.metrics.count_unmetered_post(&"a".into());
    fixture.shows("since the tap started: <strong>1</strong>");
    fixture.serve("m", "default", Verdict::Good, 0.45);
    fixture.advance(10);
    fixture.shows("<code>[[route]]</code>");
}

#[test]
fn sixty_good_of_a_hundred_in_ten_seconds() {
    let mut fixture = Fixture::new("");
    for _ in 0..60 {
        fixture.serve("m", "default", Verdict::Good, 0.45);
    }
    for _ in 0..40 {
        fixture.serve("m", "default", Verdict::SlowStart, 2.5);
    }
    fixture.advance(5);
    let mut request = fixture.metrics.start(&"a".into(), fixture.now);
    let mut open = OpenRequests::default();
    let progress = Progress { silence: Duration::from_secs(3), ..Progress::default() };
    fixture.metrics.batch(fixture.now).update(&mut request, None, Some("m"), &progress, &mut open);
    fixture.metrics.record_tick(0, fixture.now, fixture.now, open);

    fixture.shows("The last 10 s");
    fixture.shows("<b>60.0%</b> <p>below the target of 99%");
    fixture.shows("<b>6.00</b> requests/s<p>of a throughput of 10.0");
    fixture.shows("m | 60.0% | 6.00/s | 10.0/s | 483 ms | 2.98 s | 22.5 ms | ");
    fixture.shows(" | 1 | 1 | 3.00 s");
    fixture.shows("<b>1</b> <p>1 waiting to start");
    fixture
        .shows("default | 60.0% | 99% | ttft 2 s, tpot 100 ms, max_gap 10 s | 60 | 40 slow_start");
}

#[test]
fn figures_leave_after_a_minute_and_points_after_five() {
    let mut fixture = Fixture::new("");
    fixture.serve("m", "default", Verdict::SlowStart, 9.0);
    fixture.advance(30);
    fixture.shows("<b>0%</b>");
    fixture.advance(1);
    fixture.shows("nothing was judged");
    fixture.serve("m", "default", Verdict::Good, 0.45);
    fixture.shows("<b>100%</b> <p>meets the target");
    fixture.shows("<h4>TTFT p99</h4><b>499 ms</b>");
    fixture.advance(1_000);
    assert_eq!(fixture.history.points.len(), 150);
    assert!(fixture.history.points.iter().all(|point| point.attainment.is_none()));
}

#[test]
fn a_series_that_expired_between_two_samples_counts_afresh() {
    let mut fixture = Fixture::new("");
    for _ in 0..3 {
        fixture.serve("m", "default", Verdict::Good, 0.45);
    }
    fixture.advance(1_801);
    fixture.metrics.record_tick(0, fixture.now, fixture.now, OpenRequests::default());
    fixture.serve("m", "default", Verdict::Good, 0.1);
    assert_eq!(fixture.history.recent(&fixture.metrics.snapshot(fixture.now)).total().good(), 1);
}

#[test]
fn a_busy_class_does_not_hide_one_that_misses_its_target() {
    let fixture = Fixture::new("[[slo]]\nname = \"gold\"\nmatch = { model = \"g\" }\n");
    for _ in 0..999 {
        fixture.serve("m", "default", Verdict::Good, 0.1);
    }
    fixture.serve("g", "gold", Verdict::Stalled, 0.1);
    fixture.shows("<b>99.90%</b> <p>a class is below its target");
}

#[test]
fn a_model_s_name_stays_text() {
    let mut fixture = Fixture::new("");
    fixture.serve("<script>alert('x')</script>\x1b[2J\u{202e}", "default", Verdict::Good, 0.1);
    fixture.advance(1);
    fixture.shows(r"<td>&lt;script&gt;alert('x')&lt;/script&gt;\u{1b}[2J\u{202e} | ");
    assert_eq!(fixture.page().matches("<script").count(), 1);
    assert!(!fixture.page().contains(['\x1b', '\u{202e}']));
}

#[test]
fn of_very_many_models_the_busiest_are_shown() {
    let mut fixture = Fixture::new("[labels]\nmax_models = 1000\n");
    for model in (0..1_000).chain([999]) {
        fixture.serve(&format!("model-{model}"), "default", Verdict::Good, 0.1);
    }
    fixture.advance(1);
    fixture.shows("the busiest 30 of 1,000");
    fixture.shows("<td>model-999 | ");
    assert_eq!(fixture.page().matches("<td>model-").count(), 30);
}

#[test]
fn an_incident_leads_the_page_and_marks_its_culprit() {
    let mut fixture = Fixture::new(TENANTS);
    fixture.serve_for("big", json!({"input_tokens": 9_700, "output_tokens": 20}));
    for ttft in [1.0, 9.0, 2.0] {
        let fields = json!({
            "verdict": "slow_start", "ttft_seconds": ttft, "queue_seconds": ttft - 0.1,
            "prefill_seconds": 0.05, "input_tokens": 100, "output_tokens": 20,
            "in_flight_at_start": 40, "waiting_at_start": 24, "request_id": "r1", "status": 200,
        });
        fixture.serve_for("small", fields);
    }
    fixture.advance(1);
    assert!(!fixture.page().contains("<mark>"));
    fixture.diagnosis.upstreams[0].incident = Some(Incident {
        from: "2025-12-31T23:59:50Z".parse().unwrap(),
        until: Timestamp::MAX,
        classes: ["default".into()].into(),
        misses: 3,
        cause: Cause::LongerPrompts,
        culprit: Some(Culprit { label: "tenant".into(), value: Some("big".into()) }),
        explanation: "It was <big>.".into(),
    });
    fixture.says(
        "Incident, for 12 s: 3 requests missed, in default Longer prompts It was &lt;big&gt;.",
    );
    fixture.shows("<mark>big</mark>");
    fixture.says("Input tokens a second big 4,850 97.0% small 150 3.0%");
    fixture.says("Output tokens a second small 30.0 75.0% big 10.0 25.0%");
    fixture.says("Concurrency mean open requests small 1.50 75.0% big 0.500 25.0%");
    fixture.says("Misses requests small 3 100% Recent misses");
    fixture.says(
        "small TTFT 2.00 s 500 ms 200 1.90 s 50.0 ms 1 s ago 100 tokens 40 (24 waiting) m r1",
    );
}

#[test]
fn each_kind_of_miss_shows_its_measure_beside_its_limit() {
    for (fields, cells) in [
        (
            json!({"verdict": "slow_start", "ttft_seconds": 4, "prefill_seconds": 3.9, "input_tokens": 2_000,
                   "objectives_seconds": {"ttft": 1, "ttft_per_1k_input_tokens": 1}}),
            "TTFT 4.00 s 3.00 s - - 3.90 s",
        ),
        (
            json!({"verdict": "stalled", "ttft_seconds": 0.1, "max_gap_seconds": 12}),
            "gap 12.0 s 10.0 s",
        ),
        (
            json!({"verdict": "slow_tokens", "ttft_seconds": 0.1, "tpot_seconds": 0.04}),
            "TPOT 40.0 ms 30.0 ms",
        ),
        (
            json!({"verdict": "slow_total", "objectives_seconds": {"e2e": 0.9}}),
            "duration 1.00 s 900 ms",
        ),
        (json!({"verdict": "slow_total", "output_tokens": 11}), "duration 1.00 s 800 ms"),
        (
            json!({"verdict": "slow_total", "outcome": "abandoned", "elapsed_seconds": 11}),
            "duration 11.0 s 10.5 s",
        ),
        (
            json!({"verdict": "failed", "outcome": "rejected", "error": "http_429", "status": 429, "request_bytes": 2_048}),
            "rejected (http_429) - 429 - - 1 s ago 2.00 KiB 0 (0 waiting) m 2026-01-01T00:00:00.000000Z",
        ),
    ] {
        let mut fixture = Fixture::new(TENANTS);
        fixture.serve_for("a", fields);
        fixture.advance(1);
        fixture.says(&format!("Request a {cells}"));
    }
}

#[test]
fn the_misses_of_a_class_that_was_renamed_meet_no_target() {
    let fixture = Fixture::new("");
    fixture.serve("m", "default", Verdict::Good, 0.1);
    fixture.serve("m", "gone", Verdict::SlowStart, 9.0);
    fixture.says("50.0% with a class that a reload removed");
    assert!(!fixture.page().contains(r#"class="met""#));
}

#[test]
fn requests_that_are_never_judged_are_told() {
    let mut fixture = Fixture::new(TENANTS);
    fixture.serve_for("a", json!({"outcome": "client_error", "verdict": "excluded"}));
    fixture.diagnosis.upstreams[0].refusal = Some(401);
    fixture.unrouted = 7;
    fixture.advance(1);
    fixture.says("1 of 1 request ended as the client's error, the latest with status 401");
    fixture.says("7 requests matched no upstream");
    fixture.advance(31);
    assert!(!fixture.page().contains(r#"<p class="warnings">"#));
}

#[test]
fn the_forecast_and_the_flag_for_exact_counts_stand_above_the_plots() {
    let mut fixture = Fixture::new("");
    fixture.serve("m", "default", Verdict::Good, 0.1);
    fixture
        .metrics
        .set_forecast(&"a".into(), Some(Forecast { low: Some(4.0), ..Forecast::default() }));
    fixture.metrics.set_headroom("a", Some(2.0));
    fixture.says("meet the targets: 4.00 or more requests/s for one replica, at least 2.00 times");
    assert!(!fixture.page().contains("--tokenizer"));
    fixture.diagnosis.upstreams[0].has_estimates = true;
    fixture.shows("--tokenizer");
}

#[test]
fn the_lists_are_bounded_and_keep_clients_text_as_text() {
    let mut fixture = Fixture::new(TENANTS);
    let name = "<i>\u{202e}";
    for index in 1..=300 {
        let fields = json!({"verdict": "failed", "input_tokens": index, "request_id": name});
        fixture.serve_for(&format!("{name}{index}"), fields);
    }
    let request = OpenRequest {
        request_id: Some(name.into()),
        upstream: "a".into(),
        model: name.into(),
        slo: "default".into(),
        labels: [("tenant".into(), Some("hung".into()))].into(),
        phase: Phase::Waiting,
        age_seconds: Seconds(9 * SECOND),
        silence_seconds: Seconds(8 * SECOND),
        request_bytes: 700,
        output_tokens: 0,
        in_flight_at_start: 3,
        waiting_at_start: 2,
        verdict: Some(Verdict::SlowStart),
        measured_seconds: Some(Seconds(9 * SECOND)),
        limit_seconds: Some(Seconds(SECOND)),
        ..OpenRequest::default()
    };
    fixture.open = Listing { total: 5_000, requests: vec![request; 200], unresponsive_threads: 1 };
    fixture.advance(1);
    fixture.says("the top 5 of 300");
    fixture.says("hung TTFT 9.00 s 1.00 s 9.00 s waiting 8.00 s 0 700 bytes 3 (2 waiting)");
    fixture.says("The oldest of 5,000");
    fixture.says("A traffic thread did not answer");
    let page = fixture.page();
    assert_eq!([r#"<td class="id">"#, "<li>"].map(|tag| page.matches(tag).count()), [20, 15]);
    assert!(!page.contains("<i>") && !page.contains('\u{202e}'));
}
