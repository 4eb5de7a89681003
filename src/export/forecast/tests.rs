use std::fs;

use serde_json::{Value, json};

use super::*;
use crate::analysis::forecast::simulation::Scenario;

/// The thread's state, with a clock that stands still until it is moved.
struct Fixture {
    upstreams: Upstreams,
    now: Instant,
}

impl Fixture {
    fn new(config: &Config) -> Self {
        let now = Instant::now();
        Self { upstreams: Upstreams::new(Metrics::new(config, now), config, now), now }
    }

    fn reload(&mut self, config: Config) {
        let inbox = Inbox { config: Some(Box::new(config)), ..Inbox::default() };
        self.upstreams.receive(inbox, self.now);
    }

    fn discover(&self, slots: Option<u64>, version: &str) {
        let (kv_tokens, engine_version) = (Some(400_000), Some(version.into()));
        let facts = ServerFacts { slots, kv_tokens, engine_version, engine: None };
        self.upstreams.metrics.set_facts("a", Arc::new(facts));
    }

    /// Lets the upstream `a` serve these records at their times, which count from now.
    fn serve(&mut self, records: impl IntoIterator<Item = Record>) {
        let start = self.now;
        for record in records {
            self.now = start + record.time.duration_since(Timestamp::UNIX_EPOCH).unsigned_abs();
            self.upstreams.metrics.start(&record.upstream, self.now);
            // The wall clock is of no concern.
            let row = row(&Record { time: Timestamp::MAX, ..record.clone() });
            let (model, arrival) = (model(&record), self.now);
            let ended = Ended { upstream: record.upstream, class: record.slo, model, row, arrival };
            self.upstreams.histories.get_mut("a").unwrap().forecast = None;
            self.upstreams.receive(Inbox { ended: vec![ended], config: None }, self.now);
        }
    }

    /// Lets time pass, does what is then due, and returns the forecast that a scrape finds.
    fn after(&mut self, time: Duration) -> Option<Forecast> {
        self.now += time;
        self.upstreams.receive(Inbox::default(), self.now);
        while self.upstreams.refit_next(self.now) {}
        let snapshot = self.upstreams.metrics.snapshot(self.now);
        snapshot.upstreams[0].findings.forecast.as_deref().cloned()
    }

    fn reason(&mut self) -> Option<Unknown> {
        self.after(Duration::ZERO).unwrap().unknown
    }

    /// The utilization and the headroom.
    fn load(&mut self) -> (Option<f64>, Option<f64>) {
        self.upstreams.receive(Inbox::default(), self.now);
        let snapshot = self.upstreams.metrics.snapshot(self.now);
        (snapshot.upstreams[0].findings.utilization, snapshot.upstreams[0].findings.headroom)
    }
}

const LIMITS: &str = "slots = 128\nkv_tokens = 400000\n";

fn config(limits: &str, tpot: &str) -> Config {
    Config::of("", &format!("{limits}[[slo]]\nname = \"chat\"\nttft = \"1s\"\ntpot = \"{tpot}\""))
}

/// The log's lines for chats at 12 a second, with `fields` in place of the usual ones.
fn lines(count: usize, fields: Value) -> impl Iterator<Item = String> {
    Scenario::CHAT.log(12.0, count, 1).into_iter().map(move |request| {
        let mut line = json!({
            "v": 1, "time": Timestamp::from_microsecond((1e6 * request.arrival) as i64).unwrap(),
            "instance": "tap", "upstream": "a", "slo": "chat", "streamed": true,
            "outcome": "completed", "verdict": "good", "ttft_seconds": request.ttft,
            "duration_seconds": request.duration, "elapsed_seconds": request.duration,
            "input_tokens": request.input, "output_tokens": request.output,
        });
        line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        line.to_string() + "\n"
    })
}

fn records(count: usize, fields: Value) -> impl Iterator<Item = Record> {
    lines(count, fields).map(|line| serde_json::from_str(&line).unwrap())
}

fn assert_is_that_of_the_report(found: &Forecast, count: usize) {
    let chat = Scenario::CHAT;
    let expected = forecast::for_replica(chat.log(12.0, count, 1), &[chat.goal()], chat.limits());
    let ratio = found.requests_per_second.unwrap() / expected.requests_per_second.unwrap();
    assert!((ratio - 1.0).abs() < 0.01, "{found:?} {expected:?}");
}

#[test]
fn the_first_forecast_comes_at_once_and_goes_by_the_steady_clock() {
    let mut fixture = Fixture::new(&config(LIMITS, "40ms"));
    assert_eq!(fixture.reason(), Some(Unknown::TooFewRequests));
    fixture.serve(records(600, json!({})));
    assert_is_that_of_the_report(&fixture.after(POLL).unwrap(), 600);
}

#[test]
fn a_refit_waits_for_a_new_request_and_for_its_time_unless_the_requests_have_doubled() {
    let mut history = History::new(config("", "1ms").upstreams[0].origin.value.clone());
    let at = Instant::now();
    for (new, later, is_due) in [
        (0, 10 * INTERVAL, false),
        (1, INTERVAL, true),
        (599, INTERVAL - POLL, false),
        (600, POLL, true),
    ] {
        history.fitted = Some(Fitted { at, kept: 600, new });
        assert_eq!(history.is_due(at + later), is_due, "{new} after {later:?}");
    }
}

#[test]
fn a_reload_applies_at_once_to_the_requests_that_are_kept() {
    let mut fixture = Fixture::new(&config(LIMITS, "1ms"));
    fixture.serve(records(600, json!({})));
    let mut reason_with = |config| {
        fixture.reload(config);
        fixture.after(Duration::ZERO).map(|forecast| forecast.unknown)
    };
    assert_eq!(reason_with(config(LIMITS, "1ms")), Some(Some(Unknown::MissedAtAnyLoad)));
    // Without their own class, the requests meet the loose objectives of the default one.
    assert_eq!(reason_with(Config::of("", LIMITS)), Some(None));

    let mut moved = Config::of("", LIMITS);
    moved.upstreams[0].origin.value.is_secure = true;
    assert_eq!(reason_with(moved.clone()), Some(Some(Unknown::TooFewRequests)));
    moved.upstreams[0].name = "b".into();
    assert_eq!(reason_with(moved), None);
}

#[test]
fn discovered_limits_give_an_estimate_and_a_new_release_starts_afresh() {
    let mut fixture = Fixture::new(&config("", "40ms"));
    fixture.serve(records(600, json!({})));
    fixture.discover(None, "1");
    assert_eq!(fixture.reason(), Some(Unknown::LimitsNotDeclared));
    assert!(matches!(fixture.load(), (None, Some(0.8..))), "{:?}", fixture.load());
    fixture.discover(Some(128), "1");
    assert_eq!(fixture.reason(), None);
    fixture.discover(Some(128), "2");
    assert_eq!(fixture.reason(), Some(Unknown::TooFewRequests));
    assert_eq!(fixture.load(), (None, None));
}

#[test]
fn the_utilization_is_the_last_minute_s_work_and_not_its_requests() {
    let mut fixture = Fixture::new(&config(LIMITS, "40ms"));
    fixture.serve(records(1000, json!({})));
    let forecast = fixture.after(Duration::ZERO).unwrap();
    let by_requests = 12.0 / forecast.low.unwrap();
    for (fields, expected) in [
        (json!({}), 0.9..1.1),
        (json!({"input_tokens": 2000}), 2.2..3.5),
        (json!({"operation": "embedding", "input_tokens": 8, "output_tokens": null}), 0.0..0.1),
        (json!({"outcome": "client_error"}), 0.0..1e-9),
        // What these would have asked is unknown, so they count as the usual ones.
        (json!({"outcome": "timeout", "output_tokens": 1}), 0.9..1.1),
    ] {
        fixture.serve(records(1000, fields.clone()));
        fixture.upstreams.histories.get_mut("a").unwrap().forecast = Some(forecast.clone());
        let share = fixture.load().0.unwrap() / by_requests;
        assert!(expected.contains(&share), "{fields}: {share}");
    }
    fixture.now += 2 * MINUTE;
    assert_eq!(fixture.load(), (Some(0.0), None));
}

#[test]
fn refusals_reach_the_forecast_and_push_out_no_answer() {
    let mut fixture = Fixture::new(&config(LIMITS, "40ms"));
    let refusal = json!({"outcome": "rejected", "verdict": "failed", "output_tokens": null});
    let both = records(1000, json!({})).zip(records(1000, refusal)).enumerate();
    fixture.serve(both.map(|(at, (good, refused))| if at % 10 == 0 { refused } else { good }));
    assert_eq!(fixture.reason(), Some(Unknown::TurnsRequestsAway));
    assert_eq!(fixture.upstreams.histories["a"].requests.len(), 900);
}

#[test]
fn a_restart_goes_on_from_its_own_lines_in_the_log() {
    let log = std::env::temp_dir().join(format!("tokentap-forecast-{}", std::process::id()));
    let others = lines(600, json!({"instance": "other", "output_tokens": 9}));
    let old_release = lines(600, json!({"engine_version": "1", "output_tokens": 9}));
    let own = lines(600, json!({"engine_version": "2"}));
    for (text, instance) in [
        (old_release.chain(own).chain(others).collect::<String>(), "tap"),
        (lines(600, json!({})).collect(), "renamed"),
    ] {
        fs::write(&log, text).unwrap();
        let mut fixture = Fixture::new(&config(LIMITS, "40ms"));
        fixture.upstreams.restore(&log, &instance.into(), Timestamp::now()).unwrap();
        assert_is_that_of_the_report(&fixture.after(Duration::ZERO).unwrap(), 600);
        let newest = fixture.upstreams.histories["a"].requests[599].request.arrival;
        assert!((-10.0..0.0).contains(&newest), "{newest}");
    }
    fs::remove_file(log).unwrap();
}

#[test]
fn a_restart_with_another_model_drops_what_the_log_had() {
    let log = tempfile::NamedTempFile::new().unwrap();
    fs::write(&log, lines(600, json!({"model": "old"})).collect::<String>()).unwrap();
    for (model, reason) in [("old", None), ("new", Some(Unknown::TooFewRequests))] {
        let mut fixture = Fixture::new(&config(LIMITS, "40ms"));
        fixture.upstreams.restore(log.path(), &"tap".into(), Timestamp::now()).unwrap();
        fixture.serve(records(1, json!({"model": model})));
        assert_eq!(fixture.reason(), reason);
    }
}

#[test]
fn a_history_keeps_the_newest_requests_and_no_spare_room() {
    let mut history = History::new(config("", "1ms").upstreams[0].origin.value.clone());
    for input in 0..MAX_REQUESTS as u32 + 7 {
        history.push(Kept { request: Request { input, ..Request::default() }, class: None });
    }
    assert_eq!((history.requests.len(), history.requests.capacity()), (MAX_REQUESTS, MAX_REQUESTS));
    assert_eq!(history.requests[0].request.input, 7);
}
