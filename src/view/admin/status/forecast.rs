//! The line of the status page that says how much room each upstream has left.

use maud::{Markup, html};

use crate::analysis::forecast::Forecast;
use crate::base::text::{self, percent};
use crate::export::metrics::Snapshot;
use crate::view::page::Printable;

pub fn headroom(snapshot: &Snapshot) -> Markup {
    let used = snapshot.upstreams.iter().filter(|upstream| upstream.totals.started > 0);
    let forecasts = used.filter_map(|upstream| Some((upstream, upstream.forecast.as_deref()?)));
    let forecasts: Vec<_> = forecasts.collect();
    html! {
        @if !forecasts.is_empty() {
            dl {
                @for (upstream, forecast) in forecasts {
                    dt {
                        "Forecast"
                        @if snapshot.upstreams.len() > 1 { " for " (Printable(&upstream.totals.name)) }
                    }
                    dd { (sentences(forecast, upstream.utilization())) }
                }
            }
        }
    }
}

fn sentences(forecast: &Forecast, utilization: Option<f64>) -> String {
    let rates = match text::range(forecast.low, forecast.requests_per_second, forecast.high) {
        Some(range) => format!("{range} requests/s"),
        None => "unknown".into(),
    };
    let load = utilization
        .map(|share| format!(" The last minute's load is {} of the low end.", percent(share)));
    format!("{rates}.{} {}", load.unwrap_or_default(), forecast.explanation())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::analysis::forecast::Unknown;
    use crate::config::Config;
    use crate::export::metrics::Metrics;

    #[test]
    fn the_line_gives_what_is_known_and_says_what_to_do() {
        let start = Instant::now();
        let metrics = Metrics::new(&Config::of("", ""), start);
        for _ in 0..30 {
            metrics.start(&"a".into(), start);
        }
        let floor = Forecast { low: Some(4.0), ..Unknown::LimitsNotDeclared.into() };
        for (forecast, words) in [
            (Unknown::TooFewRequests.into(), "unknown. Collect more traffic"),
            (floor, "4.00 or more requests/s. The last minute's load is 75.0% of the low end. A"),
        ] {
            metrics.set_forecast(&"a".into(), Some(forecast));
            let line = headroom(&metrics.snapshot(start + Duration::from_secs(10))).into_string();
            assert!(line.contains(words), "{line}");
        }
    }
}
