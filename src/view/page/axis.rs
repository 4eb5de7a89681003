//! The axes of plots, with their ends and their ticks at round values.

use std::ops::Range;

use jiff::Timestamp;

use crate::base::text::{duration, number, percent};

/// Maps values to positions, and has labelled ticks.
#[derive(Clone)]
pub struct Axis {
    min: f64,
    max: f64,
    is_logarithmic: bool,
    pub unit: AxisUnit,
    pub ticks: Vec<(f64, String)>,
}

/// Decides how an axis's values are written.
#[derive(Clone, Copy, PartialEq)]
pub enum AxisUnit {
    Plain,
    Seconds,
    Share,
}

impl Axis {
    /// An axis from 0 to a round value that is at least the greatest of `values`.
    pub fn linear(values: impl IntoIterator<Item = f64>, unit: AxisUnit) -> Self {
        let max = positive_range(values).map_or(1.0, |(_, max)| max);
        let step = round_up(max / 7.0);
        let steps = (max / step - 1e-9).ceil() as u32;
        Self::with_ticks((0..=steps).map(|index| f64::from(index) * step).collect(), false, unit)
    }

    /// A linear axis, or a logarithmic one if the values lie so far apart that the small ones would
    /// vanish.
    pub fn fitting(values: impl IntoIterator<Item = f64>, unit: AxisUnit) -> Self {
        match positive_range(values) {
            Some((min, max)) if max > 20.0 * min => Self::logarithmic(min, max, unit),
            range => Self::linear(range.map(|(_, max)| max), unit),
        }
    }

    fn logarithmic(min: f64, max: f64, unit: AxisUnit) -> Self {
        let first = min.log10().floor() as i32;
        let last = max.log10().ceil() as i32;
        let stride = (last - first + 4) / 5;
        let powers = (first..last + stride).step_by(stride as usize);
        Self::with_ticks(powers.map(|power| 10f64.powi(power)).collect(), true, unit)
    }

    fn with_ticks(ticks: Vec<f64>, is_logarithmic: bool, unit: AxisUnit) -> Self {
        let (min, max) = (ticks[0], ticks[ticks.len() - 1]);
        let ticks = ticks.into_iter().map(|tick| (tick, unit.tick(tick))).collect();
        Self { min, max, is_logarithmic, unit, ticks }
    }

    /// A linear axis with the caller's own ticks.
    pub fn labelled(range: Range<f64>, unit: AxisUnit, ticks: Vec<(f64, String)>) -> Self {
        Self { min: range.start, max: range.end, is_logarithmic: false, unit, ticks }
    }

    /// An axis of seconds since 1970, labelled in UTC.
    pub fn time(min: f64, max: f64) -> Self {
        let least = (max - min) / 6.0;
        let step = CLOCK_STEPS.into_iter().find(|&step| step >= least);
        let step = step.unwrap_or((least / DAY).ceil() * DAY);
        let tick = |index: i64| {
            let at = index as f64 * step;
            let format = match step {
                ..60.0 => "%T",
                _ if step >= 60.0 * DAY => "%F",
                _ if at % DAY == 0.0 && step >= 3600.0 => "%b %-d",
                _ => "%R",
            };
            Some((at, Timestamp::from_second(at as i64).ok()?.strftime(format).to_string()))
        };
        let ticks = ((min / step).ceil() as i64..=(max / step).floor() as i64).filter_map(tick);
        Self::labelled(min..max, AxisUnit::Plain, ticks.collect())
    }

    /// An axis of seconds relative to now, which reaches back at least `seconds`, to a whole
    /// minute.
    pub fn past(seconds: f64) -> Self {
        let minutes = (seconds / 60.0).ceil().max(1.0) as u32;
        let ticks = (0..=minutes).step_by(minutes.div_ceil(5) as usize).map(|ago| {
            (-60.0 * f64::from(ago), if ago == 0 { "now".into() } else { format!("−{ago} min") })
        });
        let min = -60.0 * f64::from(minutes);
        Self::labelled(min..0.0, AxisUnit::Plain, ticks.collect())
    }

    /// Where the value lies, from 0 to 1.
    pub fn position(&self, value: f64) -> f64 {
        let position = if self.is_logarithmic {
            (value / self.min).ln() / (self.max / self.min).ln()
        } else {
            (value - self.min) / (self.max - self.min)
        };
        position.clamp(0.0, 1.0)
    }

    /// The inverse of [`Self::position`].
    pub fn value_at(&self, position: f64) -> f64 {
        if self.is_logarithmic {
            self.min * (self.max / self.min).powf(position)
        } else {
            self.min + (self.max - self.min) * position
        }
    }
}

impl AxisUnit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Plain => number(value),
            Self::Seconds => duration(value),
            Self::Share => percent(value),
        }
    }

    /// Writes a round value without trailing zeros.
    pub fn tick(self, value: f64) -> String {
        let (value, suffix) = match (self, value) {
            (Self::Share, _) => (value * 100.0, "%"),
            (_, 0.0) => (0.0, ""),
            (Self::Seconds, ..0.9995) => (value * 1e3, " ms"),
            (Self::Seconds, _) => (value, " s"),
            (Self::Plain, 1e6..) => (value / 1e6, "M"),
            (Self::Plain, 1e3..) => (value / 1e3, "k"),
            (Self::Plain, _) => (value, ""),
        };
        let digits = number(value);
        let digits = if digits.contains('.') {
            digits.trim_end_matches('0').trim_end_matches('.')
        } else {
            &digits
        };
        format!("{digits}{suffix}")
    }
}

/// The least and the greatest of the values that a logarithmic axis could show.
fn positive_range(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let values = values.into_iter().filter(|value| value.is_normal() && *value > 0.0);
    values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// Rounds up to 1, 2 or 5 times a power of ten.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= value).unwrap_or(10.0) * power
}

const DAY: f64 = 86_400.0;
const CLOCK_STEPS: [f64; 17] = [
    1.0, 2.0, 5.0, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 3600.0, 7200.0,
    10_800.0, 21_600.0, 43_200.0,
];

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> String {
        axis.ticks.into_iter().map(|(_, label)| label).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn ticks_are_round_and_cover_the_values() {
        assert_eq!(labels(Axis::linear([3.0, 36.5], AxisUnit::Plain)), "0, 10, 20, 30, 40");
        assert_eq!(labels(Axis::linear([1.0], AxisUnit::Share)), "0%, 20%, 40%, 60%, 80%, 100%");
        assert_eq!(
            labels(Axis::linear([0.0, f64::NAN], AxisUnit::Plain)),
            "0, 0.2, 0.4, 0.6, 0.8, 1"
        );
        assert_eq!(
            labels(Axis::fitting([0.01, 0.038], AxisUnit::Seconds)),
            "0, 10 ms, 20 ms, 30 ms, 40 ms"
        );
        assert_eq!(
            labels(Axis::fitting([0.05, 7.0], AxisUnit::Seconds)),
            "10 ms, 100 ms, 1 s, 10 s"
        );
        assert_eq!(labels(Axis::fitting([1.0, 2e6], AxisUnit::Plain)), "1, 100, 10k, 1M, 100M");
    }

    #[test]
    fn time_is_marked_as_a_clock_or_a_calendar_would() {
        assert_eq!(labels(Axis::time(5.0, 45.0)), "00:00:10, 00:00:20, 00:00:30, 00:00:40");
        assert_eq!(labels(Axis::time(0.6 * DAY, 1.6 * DAY)), "18:00, Jan 2, 06:00, 12:00");
        assert_eq!(labels(Axis::past(61.0)), "now, −1 min, −2 min");
    }
}
