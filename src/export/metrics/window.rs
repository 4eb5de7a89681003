//! Sums over a sliding window, in constant memory.

use std::time::Duration;

use enum_map::{Enum, EnumMap};

use super::histogram::nanoseconds;

/// Keeps a counter for each variant of `K` over the last `length` of time.
///
/// Time is cut into slots of a sixtieth of that length, which are numbered from the start.
pub(super) struct Window<K: Enum> {
    length: Duration,
    /// A ring of the latest slots. It has one extra, for the slot that is partly out of the window.
    slots: [EnumMap<K, u64>; SLOTS as usize + 1],
    /// The number of the latest slot that was added to.
    newest: u64,
}

impl<K: Enum> Window<K> {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, slots: std::array::from_fn(|_| EnumMap::default()), newest: 0 }
    }

    /// Threads report slightly out of order, so a count for an older slot goes into the newest.
    pub(super) fn add(&mut self, now: Duration, counter: K, amount: u64) {
        let current = nanoseconds(now) / self.slot_nanoseconds();
        for reused in (self.newest + 1..=current).take(self.slots.len()) {
            self.slots[ring_index(reused)].clear();
        }
        self.newest = self.newest.max(current);
        self.slots[ring_index(self.newest)][counter] += amount;
    }

    /// Each counter's rate per second, over the window or over the uptime if that is shorter.
    pub(super) fn rates(&self, now: Duration) -> EnumMap<K, f64> {
        let width = self.slot_nanoseconds();
        let current = nanoseconds(now) / width;
        let share_passed = (nanoseconds(now) % width) as f64 / width as f64;
        let mut sums = EnumMap::<K, f64>::default();
        for slot in current.max(self.newest).saturating_sub(SLOTS)..=self.newest {
            // Only part of the oldest slot is still in the window. Assume it was filled evenly.
            let share = if slot + SLOTS == current { 1.0 - share_passed } else { 1.0 };
            for (sum, &count) in sums.values_mut().zip(self.slots[ring_index(slot)].values()) {
                *sum += count as f64 * share;
            }
        }
        let seconds = self.length.min(now).as_secs_f64().max(1e-3);
        sums.map(|_, sum| sum / seconds)
    }

    fn slot_nanoseconds(&self) -> u64 {
        nanoseconds(self.length).div_ceil(SLOTS)
    }
}

fn ring_index(slot: u64) -> usize {
    (slot % (SLOTS + 1)) as usize
}

const SLOTS: u64 = 60;

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    #[test]
    fn a_young_window_divides_by_the_uptime() {
        let mut window = Window::<bool>::new(ms(60_000));
        assert_eq!(window.rates(ms(0)).into_array(), [0.0, 0.0]);
        window.add(ms(500), true, 10);
        assert_eq!(window.rates(ms(2_000)).into_array(), [0.0, 5.0]);
    }

    #[test]
    fn a_count_slides_out_without_traffic() {
        let mut window = Window::<()>::new(ms(60_000));
        window.add(ms(100_200), (), 120);
        for (now, rate) in
            [(100_200, 2.0), (160_000, 2.0), (160_250, 1.5), (161_000, 0.0), (999_000, 0.0)]
        {
            assert_eq!(window.rates(ms(now)).into_array(), [rate], "at {now}");
        }
    }

    #[test]
    fn a_steady_rate_reads_true_at_any_moment() {
        let mut window = Window::<()>::new(ms(60_000));
        for now in (0..400_000).step_by(250) {
            if now > 0 {
                assert_eq!(window.rates(ms(now)).into_array(), [12.0], "at {now}");
            }
            window.add(ms(now), (), 3);
        }
    }

    #[test]
    fn old_slots_never_come_round_again_and_a_late_count_is_kept() {
        for pause in [61_000, 62_000, 122_000, 1_000_000] {
            let mut window = Window::<()>::new(ms(60_000));
            for second in 0..61 {
                window.add(ms(second * 1000), (), 7);
            }
            window.add(ms(60_000 + pause), (), 30);
            window.add(ms(59_000 + pause), (), 30);
            assert_eq!(window.rates(ms(60_000 + pause)).into_array(), [1.0], "after {pause}");
            assert_eq!(window.rates(ms(59_000 + pause)).into_array(), [1.0], "after {pause}");
        }
    }
}
