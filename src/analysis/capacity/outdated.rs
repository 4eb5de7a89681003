//! Notices that a server no longer holds the load that it held earlier in the log.

use jiff::Timestamp;

use super::row::Micros;
use super::stretch::{Finding, Replica, Stretch};

/// Returns the time since which `capacity`, in requests a second, has not held. Returns `None` unless
/// over half of the replicas that still run are failing.
pub fn since(replicas: &[Replica<'_>], capacity: f64) -> Option<Timestamp> {
    let last_arrival = |replica: &Replica<'_>| Some(replica.rows.last()?.arrival);
    let end = replicas.iter().filter_map(last_arrival).max()?;
    // A replica still runs if it had a request within one stretch's time of the log's end.
    let still_runs = |replica: &&Replica<'_>| {
        replica.stretches.last().zip(last_arrival(replica)).is_some_and(|(stretch, last)| {
            end.seconds_since(last) <= stretch.rows.len() as f64 / stretch.rate
        })
    };
    let running: Vec<_> = replicas.iter().filter(still_runs).collect();
    let failing: Vec<_> = running.iter().filter_map(|it| failing_since(it, capacity)).collect();
    if 2 * failing.len() <= running.len() {
        return None;
    }
    // The time is rounded up to a whole second, which is easier to type after `--since`.
    let latest = failing.into_iter().max()?;
    Timestamp::from_second(latest.plus(0.999_999).timestamp().as_second()).ok()
}

/// Returns a time by which the replica had begun to fail for good, if it did.
fn failing_since(replica: &Replica<'_>, capacity: f64) -> Option<Micros> {
    let last_held = replica.stretches.iter().rposition(|it| it.finding == Finding::Held);
    let run = &replica.stretches[last_held.map_or(0, |index| index + 1)..];
    if !run.last()?.finding.has_failed() {
        return None;
    }
    let mut separate = 0;
    let mut covered = 0;
    for stretch in run.iter().filter(|stretch| contradicts(stretch, capacity)) {
        if stretch.rows.start >= covered {
            separate += 1;
            covered = stretch.rows.end;
        }
    }
    // The trouble began within the first stretch that failed, so all that follows that stretch is
    // after the change. A replica that never held had the trouble from the start.
    let first = &run.iter().find(|stretch| stretch.finding.has_failed())?.rows;
    let row = if last_held.is_some() { first.end } else { first.start };
    (separate >= LASTING).then(|| replica.rows[row].arrival)
}

/// Whether the stretch failed at a load that should have held. One that works off the backlog of an
/// overload says nothing against the capacity.
fn contradicts(stretch: &Stretch, capacity: f64) -> bool {
    let is_catching_up = stretch.ended as f64 > CATCHING_UP * stretch.rows.len() as f64;
    stretch.finding.has_failed() && stretch.rate <= capacity * ROUNDING && !is_catching_up
}

/// It takes this many stretches that do not overlap, since one short outage can spoil two.
const LASTING: usize = 3;
/// A replica works off a backlog if over this many requests end for each that arrives.
const CATCHING_UP: f64 = 1.05;
/// Under a steady load, rounding can put a stretch's rate just above the capacity.
const ROUNDING: f64 = 1.01;
