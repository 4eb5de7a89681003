//! What the demo says about the tap's live forecast, and about how it turned out.

use crate::analysis::forecast::Forecast;
use crate::base::text;

/// This is what one stage showed. Its load is in requests a second.
#[derive(Clone, Copy)]
pub struct Trial {
    pub offered: f64,
    pub has_held: bool,
}

/// The words between the rows. There are none while the forecast is unknown.
pub fn announcement(forecast: &Forecast) -> Option<String> {
    Some(format!(
        "Forecast, from the traffic so far: the target will be lost at {} requests a second. {}",
        range(forecast)?,
        forecast.explanation()
    ))
}

/// Sets a forecast beside what happened. The tap had it at the end of the stage `made_in`.
pub fn review(forecast: &Forecast, made_in: usize, trials: &[Trial]) -> String {
    // A stage that missed before one that held was a mishap, and not the server's limit.
    let first_lost = trials.iter().rposition(|trial| trial.has_held).map_or(0, |last| last + 1);
    let held = trials[..first_lost].last().map(|trial| trial.offered);
    let lost = trials.get(first_lost).map(|trial| trial.offered);
    let outcome = match (held, lost) {
        (Some(held), Some(lost)) => format!("held at {held:.0} and was lost at {lost:.0}"),
        (Some(held), None) => format!("still held at {held:.0}"),
        (None, _) => "held at no load".into(),
    };
    let (Some(range), Some(low), Some(then)) = (range(forecast), forecast.low, trials.get(made_in))
    else {
        let advice = forecast.explanation();
        return format!("The target {outcome}. The forecast was unknown. {advice}");
    };

    let high = forecast.high.unwrap_or(f64::INFINITY);
    let verdict = match (held, lost) {
        _ if made_in >= first_lost => ", so the forecast came too late",
        (_, Some(lost)) if lost < low => ", so the forecast was too high",
        (Some(held), _) if held > high => ", so the forecast was too low",
        (Some(held), Some(lost)) if low <= held && lost <= high => ", so the forecast came true",
        _ => ", which neither proves nor disproves the forecast",
    };
    format!(
        "At {:.0} requests a second, the tap forecast {range}. The target {outcome}{verdict}.",
        then.offered
    )
}

fn range(forecast: &Forecast) -> Option<String> {
    text::range(forecast.low, forecast.requests_per_second, forecast.high)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::forecast::Unknown;

    /// Stages at these loads, of which the first `held` met the target.
    fn trials(held: usize) -> Vec<Trial> {
        let loads = [80.0, 90.0, 110.0, 120.0, 140.0, 150.0].into_iter().enumerate();
        loads.map(|(index, offered)| Trial { offered, has_held: index < held }).collect()
    }

    fn forecast() -> Forecast {
        let [low, requests_per_second, high] = [100.0, 115.0, 130.0].map(Some);
        Forecast { low, requests_per_second, high, ..Forecast::default() }
    }

    #[test]
    fn a_forecast_comes_true_only_if_the_target_is_then_lost_within_its_range() {
        let start = "At 80 requests a second, the tap forecast about 115 (100 to 130). The target";
        for (held, end) in [
            (0, "held at no load, so the forecast came too late"),
            (1, "held at 80 and was lost at 90, so the forecast was too high"),
            (2, "held at 90 and was lost at 110, which neither proves nor disproves the forecast"),
            (3, "held at 110 and was lost at 120, so the forecast came true"),
            (4, "held at 120 and was lost at 140, which neither proves nor disproves the forecast"),
            (6, "still held at 150, so the forecast was too low"),
        ] {
            assert_eq!(review(&forecast(), 0, &trials(held)), format!("{start} {end}."));
        }
        assert!(review(&forecast(), 3, &trials(3)).ends_with("came too late."));
    }

    #[test]
    fn an_unknown_forecast_is_not_announced_and_its_reason_is_given() {
        let unknown = Unknown::TooFewRequests.into();
        assert_eq!(announcement(&unknown), None);
        let said = review(&unknown, 0, &trials(3));
        assert!(said.contains("lost at 120. The forecast was unknown. Collect more"), "{said}");
    }
}
