//! When the load is how high. Times run from the start of the demo.

use std::ops::Range;
use std::time::Duration;

/// Rounds of rising stages, with a rest between two rounds.
#[derive(Clone, Copy)]
pub struct Schedule {
    steps: u32,
    /// Requests a second.
    peak: f64,
    /// Of a round, without its rest.
    rise: Duration,
    end: Duration,
}

pub struct Stage {
    pub span: Range<Duration>,
    /// Requests a second.
    pub rate: f64,
    pub is_rest: bool,
}

impl Schedule {
    /// A short run has a whole round too: in shorter stages, and in fewer once they last a second.
    pub fn new(seconds: Option<u32>) -> Self {
        let end = seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
        let peak = if end < RISE * 2 / 3 { STEEP_PEAK } else { PEAK };
        Self { peak, steps: seconds.unwrap_or(STEPS).clamp(1, STEPS), rise: RISE.min(end), end }
    }

    pub fn stages(self) -> impl Iterator<Item = Stage> {
        let Self { steps, peak, rise, end } = self;
        let rounds = (0..u32::MAX).map(move |round| (rise + REST) * round);
        let stages = rounds.flat_map(move |start| {
            let at = move |step| start + rise * step / steps;
            let rising = (1..=steps).map(move |step| Stage {
                span: at(step - 1)..at(step),
                rate: peak * f64::from(step) / f64::from(steps),
                is_rest: false,
            });
            let span = at(steps)..at(steps) + REST;
            rising.chain([Stage { span, rate: PEAK / f64::from(STEPS), is_rest: true }])
        });
        stages
            .take_while(move |stage| stage.span.start < end)
            .map(move |stage| Stage { span: stage.span.start..stage.span.end.min(end), ..stage })
    }
}

impl Stage {
    /// One at a random moment of each equal slot. With Poisson arrivals, chance would hide the
    /// trend in stages this short.
    pub fn arrivals(&self, random: &mut fastrand::Rng) -> Vec<Duration> {
        let count = ((self.span.end - self.span.start).as_secs_f64() * self.rate).round() as u32;
        let offset = |slot| Duration::from_secs_f64((f64::from(slot) + random.f64()) / self.rate);
        (0..count).map(offset).map(|offset| self.span.start + offset).collect()
    }
}

const STEPS: u32 = 9;
const RISE: Duration = Duration::from_secs(27);
/// Half as much again as the server can complete.
const PEAK: f64 = 45.0;
/// For a short run, in which the queue has less time to grow.
const STEEP_PEAK: f64 = 72.0;
/// Long enough for the server to work off a round's queue.
const REST: Duration = Duration::from_secs(8);

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stage's end and rate.
    fn plan(seconds: Option<u32>) -> Vec<(f64, f64)> {
        let stages = Schedule::new(seconds).stages().take(20);
        stages.map(|stage| (stage.span.end.as_secs_f64(), stage.rate)).collect()
    }

    #[test]
    fn the_load_rises_rests_and_rises_again() {
        let plan = plan(None);
        assert_eq!(plan[..2], [(3.0, 5.0), (6.0, 10.0)]);
        assert_eq!(plan[8..12], [(27.0, 45.0), (35.0, 5.0), (38.0, 5.0), (41.0, 10.0)]);
    }

    #[test]
    fn a_run_of_any_length_reaches_the_peak_and_ends_on_time() {
        assert_eq!(plan(Some(1)), [(1.0, 72.0)]);
        assert_eq!(plan(Some(3)), [(1.0, 24.0), (2.0, 48.0), (3.0, 72.0)]);
        assert_eq!(plan(Some(10))[8..], [(10.0, 72.0)]);
        assert_eq!(plan(Some(18))[8..], [(18.0, 45.0)]);
        assert_eq!(plan(Some(36))[8..], [(27.0, 45.0), (35.0, 5.0), (36.0, 5.0)]);
    }

    #[test]
    fn each_slot_has_one_arrival() {
        let span = Duration::from_secs(3)..Duration::from_secs(5);
        let stage = Stage { span, rate: 2.0, is_rest: false };
        let arrivals = stage.arrivals(&mut fastrand::Rng::with_seed(1));
        let slots: Vec<_> = arrivals.iter().map(|at| at.as_millis() / 500).collect();
        assert_eq!(slots, [6, 7, 8, 9]);
    }
}
