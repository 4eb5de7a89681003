//! Decides when a batch is sent again.

use std::time::Duration;

/// A failed attempt to send a batch.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Failure {
    /// What the collector did, such as "gave no answer".
    pub(super) problem: String,
    /// The least wait before another attempt, or `None` if the protocol forbids one.
    pub(super) retry_after: Option<Duration>,
}

/// Calls `attempt` until it succeeds, fails for good, or has been called `MAX_ATTEMPTS` times.
pub(super) fn with_backoff<T>(
    mut attempt: impl FnMut() -> Result<T, Failure>,
    mut sleep: impl FnMut(Duration),
) -> Result<T, Failure> {
    let mut backoff = FIRST_BACKOFF;
    let mut attempts = 0;
    loop {
        let result = attempt();
        let Err(Failure { retry_after: Some(asked), .. }) = result else { return result };
        // The jitter keeps a fleet of taps from coming back at once. The wait also follows the
        // last attempt, since the next batch goes to the same collector.
        sleep(asked.min(MAX_RETRY_AFTER) + backoff.mul_f64(0.5 + fastrand::f64() / 2.0));
        backoff = MAX_BACKOFF.min(backoff * 2);
        attempts += 1;
        if attempts == MAX_ATTEMPTS {
            return result;
        }
    }
}

const MAX_ATTEMPTS: usize = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(16);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits, in seconds, when every attempt fails in the same way.
    fn waits(retry_after: Option<Duration>) -> Vec<f64> {
        let mut waits = Vec::new();
        let attempt = || Err::<(), _>(Failure { problem: String::new(), retry_after });
        with_backoff(attempt, |wait| waits.push(wait.as_secs_f64())).unwrap_err();
        waits
    }

    #[test]
    fn the_waits_double_with_jitter_and_then_end() {
        let seen = waits(Some(Duration::ZERO));
        let longest = [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 16.0, 16.0];
        assert_eq!(seen.len(), longest.len());
        for (wait, longest) in seen.iter().zip(longest) {
            assert!((longest / 2.0..=longest).contains(wait), "{seen:?}");
        }
        assert_ne!(seen, waits(Some(Duration::ZERO)));
    }

    #[test]
    fn the_collectors_wish_is_followed_up_to_a_limit() {
        assert!(waits(Some(Duration::from_secs(30))).iter().all(|&wait| wait > 30.0));
        assert!((300.0..301.0).contains(&waits(Some(Duration::MAX))[0]));
        assert_eq!(waits(None), [0.0; 0]);
    }
}
