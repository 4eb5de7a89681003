use super::*;
use crate::analysis::forecast::simulation::Scenario;

/// A fixture is the thread's state, with a clock that stands still until it is moved.
struct Fixture {
    upstreams: Upstreams,
    now: Instant,
}

impl Fixture {
    fn new(config: Config) -> Self {
        let now = Instant::now();
        let mut fixture = Self { upstreams: Upstreams::new(Metrics::new(&config, now)), now };
        fixture.reload(config);
        fixture
    }

    fn reload(&mut self, config: Config) {
        self.receive(Inbox { config: Some(Box::new(config)), ..Inbox::default() });
    }

    /// Sends the upstream `a` this many requests of the class `chat`.
    fn serve(&mut self, count: usize) {
        let kept = |request| ("a".into(), Kept { request, class: Some("chat".into()) });
        let requests = Scenario::CHAT.log(12.0, count, 1).into_iter().map(kept).collect();
        self.receive(Inbox { requests, config: None });
    }

    fn receive(&mut self, inbox: Inbox) {
        self.upstreams.receive(inbox, self.now);
    }

    /// Lets time pass, does what is then due, and returns what a scrape finds for `a`.
    fn after(&mut self, time: Duration) -> Option<Forecast> {
        self.now += time;
        while self.upstreams.refit_next(self.now) {}
        self.upstreams.metrics.snapshot(self.now).upstreams[0].forecast.as_deref().cloned()
    }
}

const LIMITS: &str = "slots = 128\nkv_tokens = 400000\n";

fn config(limits: &str, tpot: &str) -> Config {
    Config::of("", &format!("{limits}[[slo]]\nname = \"chat\"\nttft = \"1s\"\ntpot = \"{tpot}\""))
}

#[test]
fn the_first_forecast_comes_at_once_and_is_that_of_the_report() {
    let mut fixture = Fixture::new(config(LIMITS, "40ms"));
    assert_eq!(fixture.after(Duration::ZERO), Some(Unknown::TooFewRequests.into()));
    fixture.serve(3000);
    let found = fixture.after(POLL).unwrap();
    let chat = Scenario::CHAT;
    assert_eq!(
        found,
        forecast::for_replica(chat.log(12.0, 3000, 1), &[chat.goal()], chat.limits())
    );
    assert_eq!(found.unknown, None);
}

#[test]
fn a_refit_waits_for_its_time_and_for_a_new_request() {
    let mut fixture = Fixture::new(config(LIMITS, "1ms"));
    fixture.serve(2500);
    let start = fixture.now;
    assert_eq!(fixture.after(Duration::ZERO), Some(Unknown::MissedAtAnyLoad.into()));
    fixture.serve(1);
    assert!(!fixture.upstreams.refit_next(start + INTERVAL - POLL));
    assert!(fixture.upstreams.refit_next(start + INTERVAL));
    assert!(!fixture.upstreams.refit_next(start + 10 * INTERVAL));
}

#[test]
fn a_reload_applies_at_once_to_the_requests_that_are_kept() {
    let mut fixture = Fixture::new(config("", "40ms"));
    fixture.serve(3000);
    let mut reason_with = |config| {
        fixture.reload(config);
        fixture.after(Duration::ZERO).map(|forecast| forecast.unknown)
    };
    assert_eq!(reason_with(config("", "40ms")), Some(Some(Unknown::LimitsNotDeclared)));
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
fn a_history_keeps_the_newest_requests_and_no_spare_room() {
    let mut fixture = Fixture::new(config(LIMITS, "40ms"));
    fixture.serve(MAX_REQUESTS + 7);
    let requests = &fixture.upstreams.histories["a"].requests;
    assert_eq!((requests.len(), requests.capacity()), (MAX_REQUESTS, MAX_REQUESTS));
    assert_eq!(requests[0].request.arrival, Scenario::CHAT.log(12.0, 8, 1)[7].arrival);
}
