//! The forecast in words, which never call it a capacity.

use super::Block;
use crate::analysis::forecast::Forecast;
use crate::base::text::{self, number};
use crate::view::report::analysis::UpstreamReport;

/// The forecast's line among the first of the report.
pub fn answer(forecast: &Forecast) -> String {
    let rates = match text::range(forecast.low, forecast.requests_per_second, forecast.high) {
        Some(range) => format!("{range} requests/s for one replica, by a model and not measured"),
        None => "unknown".into(),
    };
    format!("{rates}. {}", forecast.explanation()).trim_end().into()
}

/// Says how to read the plots of the forecast. There is nothing to say without an estimate.
pub fn forecast_method(upstream: &UpstreamReport) -> Option<Block> {
    let forecast = &upstream.forecast.figures;
    let low = forecast.requests_per_second.and(forecast.low)?;
    Some(Block::Note(format!(
        "The dashed curves were not measured. They are what a model of the server, fitted to the \
         newest requests, expects at a steady rate. Plan with the low end of the range, {} \
         requests/s, and compare it with the day's peak.",
        number(low)
    )))
}
