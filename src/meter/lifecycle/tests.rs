//! Every pair of state and event.

use super::Action::*;
use super::Event::*;
use super::State::*;
use super::Upload::*;
use super::*;

#[test]
fn every_state_answers_every_event_as_the_diagram_says() {
    for state in STATES {
        for event in EVENTS {
            let mut lifecycle = Lifecycle { state, upload: Complete, ..Lifecycle::new() };
            let action = lifecycle.handle(event);
            assert_eq!((lifecycle.state, action), expected(state, event), "{state:?}, {event:?}");
        }
    }
}

/// The transitions of an exchange whose upload is complete. All other pairs change nothing.
fn expected(state: State, event: Event) -> (State, Option<Action>) {
    let aborts = |reason| (Aborting(Ending::Failed(reason)), Some(Abort));
    match (state, event) {
        (Discarding, UploadEnd | UploadBroken(_) | StopDiscarding) => (Finished, Some(Record)),
        (Discarding | Finished, _) => (state, None),
        (Aborting(first), Close(_)) => (Finished, Some(EndAndRecord(first))),
        (Aborting(_), STUCK_CLIENT) => (state, Some(DropClient)),
        (Aborting(_), _) => (state, None),
        (Admitted, Send { reused }) => (Sent { reused }, None),
        (Sent { reused: true }, ReturnedUnsent) | (Sent { .. }, Refused) => {
            (Admitted, Some(Resend))
        }
        (Sent { .. }, Head(_)) | (Receiving { .. }, Bytes(_)) => {
            (Receiving { last_byte: at(5) }, None)
        }
        (Receiving { .. }, OVERDUE) => aborts(ErrorCode::SilenceTimeout),
        (_, OVERDUE) => aborts(ErrorCode::HeadTimeout),
        (_, STUCK_CLIENT) => (Aborting(Ending::Failed(ErrorCode::ClientTimeout)), Some(DropClient)),
        (_, Shutdown) => aborts(ErrorCode::ShuttingDown),
        (_, Close(ending)) => (Finished, Some(EndAndRecord(ending))),
        _ => (state, None),
    }
}

#[test]
fn an_open_upload_changes_only_its_own_events_and_the_close() {
    for state in STATES {
        for event in EVENTS {
            let (next, action) = expected(state, event);
            let expected = match (state, event, action) {
                (Finished, ..) => (next, Reading, action),
                (Discarding, UploadEnd, _) => (next, Discarded, action),
                (Discarding, _, Some(Record)) | (Aborting(_), UploadBroken(_), _) => {
                    (next, Broken, action)
                }
                (_, UploadEnd, _) => (next, Complete, action),
                (_, UploadBroken(ending), _) => (Aborting(ending), Broken, Some(Abort)),
                (.., Some(EndAndRecord(ending @ (Ending::Clean | TIMED_OUT | OVERLOADED)))) => {
                    (Discarding, Reading, Some(EndAndDiscard(ending)))
                }
                (.., Some(EndAndRecord(_))) => (next, Broken, action),
                _ => (next, Reading, action),
            };
            let mut lifecycle = Lifecycle { state, upload: Reading, ..Lifecycle::new() };
            let action = lifecycle.handle(event);
            assert_eq!(
                (lifecycle.state, lifecycle.upload, action),
                expected,
                "{state:?}, {event:?}"
            );
        }
    }
}

#[test]
fn any_sequence_of_events_ends_the_response_once_and_records_once() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let mut events: Vec<Event> = (0..8).filter_map(|_| random.choice(EVENTS)).collect();
        events.extend([Close(Ending::ClientLeft), StopDiscarding]);
        let mut lifecycle = Lifecycle::new();
        let actions: Vec<_> = events.iter().filter_map(|&event| lifecycle.handle(event)).collect();
        let ends = actions.iter().filter(|it| matches!(it, EndAndDiscard(_) | EndAndRecord(_)));
        let records = actions.iter().filter(|it| matches!(it, EndAndRecord(_) | Record));
        assert_eq!((ends.count(), records.count()), (1, 1), "{events:?}");
    }
}

#[test]
fn an_upload_that_ends_while_it_is_discarded_never_looks_whole_to_the_upstream() {
    let mut lifecycle = Lifecycle::new();
    assert!(!lifecycle.is_upload_cancelled());
    for event in [Close(Ending::Clean), UploadEnd] {
        lifecycle.handle(event);
        assert!(lifecycle.is_upload_cancelled());
    }
    assert!(
        !Lifecycle { state: Finished, upload: Complete, ..Lifecycle::new() }.is_upload_cancelled()
    );
}

#[test]
fn a_wait_for_the_client_counts_toward_no_timeout_of_the_upstream() {
    let now = Moment { read_wait: Duration::from_secs(50), ..at(60) };
    let tick = Tick { now, client_stuck_for: Duration::ZERO, timeouts: TIMEOUTS };
    for state in [Sent { reused: false }, Receiving { last_byte: at(0) }] {
        assert_eq!(Lifecycle { state, upload: Complete, ..Lifecycle::new() }.handle(tick), None);
    }
}

#[test]
fn a_request_counts_as_sent_unless_its_connection_handed_it_back() {
    let mut lifecycle = Lifecycle::new();
    assert!(!lifecycle.was_sent());
    let events = [Send { reused: true }, ReturnedUnsent, Send { reused: false }, Shutdown];
    let was_sent = events.map(|event| {
        lifecycle.handle(event);
        lifecycle.was_sent()
    });
    assert_eq!(was_sent, [true, false, true, true]);
}

#[test]
fn a_refused_request_is_sent_again_four_times() {
    let mut lifecycle = Lifecycle::new();
    for expected in [Some(Resend), Some(Resend), Some(Resend), Some(Resend), None] {
        lifecycle.handle(Send { reused: false });
        assert_eq!(lifecycle.handle(Refused), expected);
        assert!(!lifecycle.was_sent());
    }
}

const fn at(seconds: u64) -> Moment {
    Moment {
        elapsed: Duration::from_secs(seconds),
        upload_wait: Duration::ZERO,
        read_wait: Duration::ZERO,
        paused: Duration::ZERO,
    }
}

const fn tick(seconds: u64, client_stuck_for: Duration) -> Event {
    Tick { now: at(seconds), client_stuck_for, timeouts: TIMEOUTS }
}

const LIMIT: Duration = Duration::from_secs(10);
const TIMEOUTS: Timeouts =
    Timeouts { client: Some(LIMIT), head: Some(LIMIT), silence: Some(LIMIT) };
const OVERDUE: Event = tick(12, Duration::ZERO);
const STUCK_CLIENT: Event = tick(12, Duration::from_secs(11));
const TIMED_OUT: Ending = Ending::Failed(ErrorCode::ConnectTimeout);
const OVERLOADED: Ending = Ending::Failed(ErrorCode::Overloaded);

const STATES: [State; 8] = [
    Admitted,
    Sent { reused: false },
    Sent { reused: true },
    Receiving { last_byte: at(1) },
    Aborting(TIMED_OUT),
    Aborting(Ending::ClientLeft),
    Discarding,
    Finished,
];

const EVENTS: [Event; 19] = [
    Send { reused: false },
    Send { reused: true },
    ReturnedUnsent,
    Refused,
    Head(at(5)),
    Bytes(at(5)),
    UploadEnd,
    UploadBroken(Ending::Failed(ErrorCode::UploadBroken)),
    tick(10, LIMIT),
    OVERDUE,
    STUCK_CLIENT,
    Shutdown,
    Close(Ending::Clean),
    Close(Ending::ClientLeft),
    Close(TIMED_OUT),
    Close(OVERLOADED),
    Close(Ending::Failed(ErrorCode::BadRequest)),
    Close(Ending::Failed(ErrorCode::ShuttingDown)),
    StopDiscarding,
];
