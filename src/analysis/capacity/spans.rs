//! Totals for spans of time, counting the requests that were open or that ended in them.

use std::iter::Sum;
use std::ops::Range;

use super::row::{Micros, Row};
use crate::analysis::statistics::WorkTotals;

/// These totals say what happened during a span of time, whenever its requests had arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpanTotals {
    pub seconds: f64,
    pub ended: u64,
    /// The work of the requests that ended.
    pub work: WorkTotals,
    /// The sum over all requests. Divided by `seconds`, it is the mean number in flight.
    pub seconds_in_flight: f64,
    /// The same, for the time that streams waited for their first output.
    pub seconds_waiting: f64,
}

impl Sum for SpanTotals {
    fn sum<Parts: Iterator<Item = Self>>(parts: Parts) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.seconds += part.seconds;
            sum.ended += part.ended;
            sum.work.merge(part.work);
            sum.seconds_in_flight += part.seconds_in_flight;
            sum.seconds_waiting += part.seconds_waiting;
        }
        sum
    }
}

/// This divides time into slots and holds the totals of each, so that one pass over the requests
/// serves any number of overlapping spans.
pub struct TimeSlots {
    /// Sorted. Slot `n` runs from cut `n` up to, but not including, the next cut.
    cuts: Vec<Micros>,
    totals_by_slot: Vec<SpanTotals>,
}

impl TimeSlots {
    pub fn new(mut cuts: Vec<Micros>, rows: &[Row]) -> Self {
        cuts.sort_unstable();
        cuts.dedup();
        let in_flight = occupancy(&cuts, rows.iter().map(|row| row.arrival..row.end()));
        let waits = rows.iter().map(|row| row.arrival..row.arrival.plus(row.waited.into()));
        let waiting = occupancy(&cuts, waits);
        let mut totals_by_slot: Vec<_> = (cuts.windows(2).zip(in_flight).zip(waiting))
            .map(|((cuts, seconds_in_flight), seconds_waiting)| SpanTotals {
                seconds: cuts[1].seconds_since(cuts[0]),
                seconds_in_flight,
                seconds_waiting,
                ..SpanTotals::default()
            })
            .collect();
        for row in rows {
            if let Some(totals) =
                slot_of(&cuts, row.end()).and_then(|slot| totals_by_slot.get_mut(slot))
            {
                totals.ended += 1;
                totals.work.add(row);
            }
        }
        Self { cuts, totals_by_slot }
    }

    /// The totals of a span, whose start and end must both be among the cuts.
    pub fn during(&self, span: Range<Micros>) -> SpanTotals {
        let [first, last] = [span.start, span.end].map(|cut| slot_of(&self.cuts, cut).unwrap_or(0));
        self.totals_by_slot[first..last].iter().copied().sum()
    }
}

/// The index of the last cut that is not after `time`.
fn slot_of(cuts: &[Micros], time: Micros) -> Option<usize> {
    cuts.partition_point(|&cut| cut <= time).checked_sub(1)
}

/// For each slot, the seconds that the spans spend within it.
fn occupancy(cuts: &[Micros], spans: impl Iterator<Item = Range<Micros>>) -> Vec<f64> {
    // Each span adds one from its start onwards and subtracts one from its end onwards, so its cost
    // does not depend on how many slots it crosses.
    let mut seconds = vec![0.0; cuts.len()];
    let mut steps = vec![0.0; cuts.len()];
    for (time, sign) in spans.flat_map(|span| [(span.start, 1.0), (span.end, -1.0)]) {
        let next = cuts.partition_point(|&cut| cut <= time);
        let Some(cut) = cuts.get(next) else { continue };
        steps[next] += sign;
        if let Some(slot) = next.checked_sub(1) {
            seconds[slot] += sign * cut.seconds_since(time);
        }
    }
    let mut open = 0.0;
    let mut occupied = Vec::with_capacity(cuts.len());
    for (slot, ends) in cuts.windows(2).enumerate() {
        open += steps[slot];
        occupied.push((seconds[slot] + open * ends[1].seconds_since(ends[0])).max(0.0));
    }
    occupied
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_span_counts_in_each_slot_for_the_time_that_it_spends_there() {
        let at = |seconds| Micros::from(Timestamp::UNIX_EPOCH).plus(seconds);
        let cuts = [10.0, 20.0, 30.0, 50.0].map(at);
        for (from, until, expected) in [
            (12.0, 15.0, [3.0, 0.0, 0.0]),
            (15.0, 32.0, [5.0, 10.0, 2.0]),
            (20.0, 30.0, [0.0, 10.0, 0.0]),
            (0.0, 99.0, [10.0, 10.0, 20.0]),
            (0.0, 5.0, [0.0; 3]),
            (50.0, 60.0, [0.0; 3]),
        ] {
            assert_eq!(occupancy(&cuts, [at(from)..at(until)].into_iter()), expected, "{from}");
        }
    }
}
