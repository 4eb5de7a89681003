//! What the demo prints, as text that is ready to be written.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::batching::MAX_BATCH;
use crate::analysis::diagnosis::Incident;
use crate::analysis::forecast::{Forecast, Unknown};
use crate::base::text::{self, duration, or_absent, percent};
use crate::export::metrics::{Histogram, Period};
use crate::meter::slo::Class;

/// Formats the demo's output, and remembers the rows for its conclusion.
pub struct Table {
    class: Arc<Class>,
    /// Whether the output is a terminal, on which a row can be overwritten.
    is_live: bool,
    has_colour: bool,
    /// The finished rows of the current round.
    rows: Vec<StageRow>,
    /// The first forecast that was known, or else the latest reason why none was.
    forecast: Arc<Forecast>,
    /// The index of the row after which a known forecast was shown.
    forecast_row: Option<usize>,
    /// The last that the tap said of an incident in this round.
    incident: Option<Incident>,
    has_diagnosed: bool,
    has_heading: bool,
    has_concluded: bool,
}

/// The figures of one stage. Rates are in requests a second, and times in seconds.
#[derive(Clone, Copy)]
pub struct StageRow {
    offered: f64,
    throughput: f64,
    goodput: f64,
    attainment: Option<f64>,
    ttft: Option<f64>,
    tpot: Option<f64>,
    waiting: u64,
}

impl StageRow {
    pub fn new(period: &Period, waiting: u64) -> Self {
        let total = period.total();
        // A mean is exact, where a percentile is only as fine as its bucket.
        let mean = |times: &Histogram| {
            (times.count() > 0).then(|| times.sum() as f64 / times.count() as f64 / 1e9)
        };
        Self {
            offered: period.per_second(period.arrived),
            throughput: period.per_second(total.completed),
            goodput: period.per_second(total.good()),
            attainment: total.attainment(),
            ttft: mean(&total.ttft),
            tpot: mean(&total.tpot),
            waiting,
        }
    }
}

impl Table {
    pub fn new(class: Arc<Class>, is_live: bool, wants_colour: bool) -> Self {
        let has_colour = is_live && wants_colour;
        Self {
            class,
            is_live,
            has_colour,
            rows: vec![],
            forecast: Arc::new(Unknown::TooFewRequests.into()),
            forecast_row: None,
            incident: None,
            has_diagnosed: false,
            has_heading: false,
            has_concluded: false,
        }
    }

    /// The lines above the table. `taken` is the default admin address, if it was already in use.
    pub fn introduction(
        &self,
        proxy: SocketAddr,
        admin: SocketAddr,
        taken: Option<SocketAddr>,
    ) -> String {
        let objectives =
            [("TTFT", self.class.objectives.ttft), ("TPOT", self.class.objectives.tpot)];
        let bounds = objectives.iter().filter_map(|(name, bound)| {
            Some(format!("{name} ≤ {}", duration(bound.as_ref()?.as_secs_f64())))
        });
        let bounds = bounds.collect::<Vec<_>>().join(" and ");
        let good = format!(
            "Goodput counts the requests {}. Target: {}.",
            if bounds.is_empty() { "that complete".into() } else { format!("with {bounds}") },
            text::target(self.class.target)
        );
        let moved = taken.map(|taken| format!("  {taken} is in use, so that is a free port\n"));
        format!(
            "{}: rising load on a simulated server with a batch of {MAX_BATCH}\n  \
             proxy on http://{proxy}\n  admin on http://{admin} (status page and /metrics)\n{}\n{}",
            self.paint(BOLD, "tokentap demo"),
            moved.unwrap_or_default(),
            wrapped(&good)
        )
    }

    /// A row that the next one overwrites. The cursor returns to the start of the line, since an
    /// echoed `^C` at its end would wrap.
    pub fn live_row(&mut self, row: &StageRow) -> String {
        if self.is_live { self.line(row) + "\r" } else { String::new() }
    }

    pub fn add(&mut self, row: StageRow) -> String {
        self.rows.push(row);
        self.has_diagnosed = false;
        self.line(&row) + "\n"
    }

    /// Takes the tap's forecast after a row, and shows the first that is known.
    pub fn add_forecast(&mut self, forecast: Arc<Forecast>) -> String {
        if self.forecast_row.is_some() || self.has_concluded {
            return String::new();
        }
        self.forecast = forecast;
        let Some(words) = announcement(&self.forecast) else { return String::new() };
        self.forecast_row = self.rows.len().checked_sub(1);
        self.paint(YELLOW, &wrapped(&words))
    }

    pub fn add_incident(&mut self, incident: Incident) {
        self.incident = Some(incident);
    }

    /// Ends a round.
    pub fn end_round(&mut self) -> String {
        let conclusion = self.conclude();
        self.has_heading = false;
        self.has_concluded = true;
        let next =
            "The load drops until the queue is gone, then rises again. Ctrl-C ends the demo.";
        format!("{conclusion}\n{}\n", self.paint(FAINT, next))
    }

    /// Ends the demo. A round that was cut short is summed up only if it is the first.
    pub fn close(&mut self) -> String {
        let conclusion = if self.has_concluded { String::new() } else { self.conclude() };
        format!("{}{conclusion}", self.erase())
    }

    fn conclude(&mut self) -> String {
        let rows = std::mem::take(&mut self.rows);
        let Some(sentence) = conclusion(&rows, self.class.target) else { return String::new() };
        let review = if self.has_concluded { String::new() } else { self.review(&rows) };
        let conclusion = self.paint(BOLD, &wrapped(&sentence));
        format!("\n{conclusion}{review}{}", self.diagnosis())
    }

    /// Names the round's incident once. The tap may find it only during the rest.
    pub fn diagnosis(&mut self) -> String {
        let untold = self.incident.take().filter(|_| !self.has_diagnosed);
        let Some(Incident { cause, explanation, .. }) = untold else { return String::new() };
        self.has_diagnosed = true;
        self.paint(RED, &wrapped(&format!("Diagnosis: {}. {explanation}", cause.headline())))
    }

    fn review(&self, rows: &[StageRow]) -> String {
        let trial = |row: &StageRow| Trial {
            offered: row.offered,
            has_held: row.attainment.is_some_and(|share| share >= self.class.target),
        };
        let trials: Vec<_> = rows.iter().map(trial).collect();
        let words = review(&self.forecast, self.forecast_row.unwrap_or_default(), &trials);
        self.paint(YELLOW, &wrapped(&words))
    }

    fn line(&mut self, row: &StageRow) -> String {
        let heading = if self.has_heading {
            String::new()
        } else {
            format!("\n{}\n{}\n", self.paint(BOLD, NAMES), self.paint(FAINT, UNITS))
        };
        self.has_heading = true;
        let judged = |cell: String, is_missed| self.paint(if is_missed { RED } else { "" }, &cell);
        let time = |seconds: Option<f64>, bound: Option<Duration>| {
            let is_missed = seconds.zip(bound).is_some_and(|(it, bound)| it > bound.as_secs_f64());
            judged(format!("{:>8}", or_absent(seconds, duration)), is_missed)
        };
        let is_missed = row.attainment.is_some_and(|share| share < self.class.target);
        format!(
            "{heading}{}{:7.0}  {:4.0} {}  {:4.0} {} {} {} {} {:8}",
            self.erase(),
            row.offered,
            row.throughput,
            self.paint(BLUE, &bar(row.throughput)),
            row.goodput,
            self.paint(GREEN, &bar(row.goodput)),
            judged(format!("{:>10}", or_absent(row.attainment, percent)), is_missed),
            time(row.ttft, self.class.objectives.ttft),
            time(row.tpot, self.class.objectives.tpot),
            row.waiting,
        )
    }

    fn erase(&self) -> &'static str {
        if self.is_live { "\r\x1b[K" } else { "" }
    }

    fn paint(&self, style: &str, text: &str) -> String {
        if self.has_colour && !style.is_empty() {
            format!("\x1b[{style}m{text}\x1b[0m")
        } else {
            text.into()
        }
    }
}

/// A sentence that sums up a round, whether or not its goodput collapsed.
fn conclusion(rows: &[StageRow], target: f64) -> Option<String> {
    // On a busy host the tap's own pauses can leave a whole stage unjudged.
    let last = rows.iter().rfind(|row| row.attainment.is_some())?;
    let StageRow { offered, throughput, goodput, attainment, waiting, .. } = *last;
    let peak = rows.iter().map(|row| row.goodput).fold(0.0, f64::max);
    let finding = match attainment? {
        share if share >= target => "and still met the target".into(),
        _ if peak > goodput => format!("but its goodput had fallen from {peak:.0} to {goodput:.0}"),
        share => format!("but its attainment was only {}", percent(share)),
    };
    Some(format!(
        "Offered {offered:.0} requests a second, the server completed {throughput:.0}, {finding}, \
         with {waiting} waiting for a first token."
    ))
}

/// What one stage showed. Its load is in requests a second.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub offered: f64,
    pub has_held: bool,
}

/// The words between the rows. There are none while the forecast is unknown.
fn announcement(forecast: &Forecast) -> Option<String> {
    Some(format!(
        "Forecast, from the traffic so far: the target will be lost at {} requests a second. {}",
        range(forecast)?,
        forecast.explanation()
    ))
}

/// Sets a forecast beside what happened. The tap had it at the end of the stage `made_in`.
pub(super) fn review(forecast: &Forecast, made_in: usize, trials: &[Trial]) -> String {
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

fn bar(rate: f64) -> String {
    let eighths = ((rate / FULL_BAR).min(1.0) * (8 * BAR_WIDTH) as f64).round() as usize;
    let part = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
    format!("{:BAR_WIDTH$}", "█".repeat(eighths / 8) + part)
}

fn wrapped(sentence: &str) -> String {
    text::wrapped("", sentence, WIDTH)
}

const NAMES: &str =
    "Offered  Throughput       Goodput         Attainment     TTFT     TPOT  Waiting";
const UNITS: &str = "  req/s  req/s            req/s                          mean     mean";
const WIDTH: usize = 79;
const BAR_WIDTH: usize = 10;
/// The rate that fills a bar, which is a little more than the server can complete.
const FULL_BAR: f64 = 128.0;

const BOLD: &str = "1";
const FAINT: &str = "2";
const RED: &str = "31";
const GREEN: &str = "32";
const YELLOW: &str = "33";
const BLUE: &str = "34";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meter::slo::{Match, Preset};

    fn table(is_live: bool, wants_colour: bool) -> Table {
        let objectives = Preset::MlperfInteractive.objectives();
        let class = Class { name: "".into(), matches: Match::default(), objectives, target: 0.99 };
        Table::new(Arc::new(class), is_live, wants_colour)
    }

    fn row(offered: f64, throughput: f64, goodput: f64) -> StageRow {
        let attainment = Some(goodput / throughput);
        StageRow {
            offered,
            throughput,
            goodput,
            attainment,
            ttft: Some(1.5),
            tpot: None,
            waiting: 57,
        }
    }

    #[test]
    fn off_a_terminal_there_are_only_finished_rows() {
        let mut table = table(false, true);
        let row = row(160.0, 112.0, 28.0);
        assert_eq!(table.live_row(&row), "");
        let line =
            "    160   112 ████████▊     28 ██▎             25.0%   1.50 s        -       57";
        assert_eq!(table.add(row), format!("\n{NAMES}\n{UNITS}\n{line}\n"));
        assert_eq!([line.chars().count(), NAMES.len()], [WIDTH; 2]);
    }

    #[test]
    fn a_terminal_without_colour_still_has_a_moving_row() {
        let live_row = |wants_colour| table(true, wants_colour).live_row(&row(160.0, 112.0, 28.0));
        assert_eq!(live_row(false).matches('\x1b').count(), 1);
        assert!(live_row(false).contains("\r\x1b[K    160") && live_row(false).ends_with("57\r"));
        assert!(live_row(true).contains("\x1b[31m     25.0%\x1b[0m \x1b[31m  1.50 s\x1b[0m"));
    }

    #[test]
    fn the_first_known_forecast_is_shown_once_and_judged_in_the_first_round() {
        let known = |low: f64| {
            let [low, requests_per_second, high] = [low, low + 10.0, low + 30.0].map(Some);
            Forecast { low, requests_per_second, high, ..Forecast::default() }
        };
        let mut table = table(false, false);
        let shown = [
            (row(80.0, 80.0, 80.0), Unknown::ModelDoesNotFit.into()),
            (row(90.0, 90.0, 90.0), known(100.0)),
            (row(110.0, 110.0, 110.0), known(101.0)),
            (row(130.0, 120.0, 60.0), known(102.0)),
        ]
        .map(|(row, forecast)| {
            table.add(row);
            table.add_forecast(Arc::new(forecast)).contains("Forecast")
        });
        assert_eq!(shown, [false, true, false, false]);
        let said = table.end_round().replace('\n', " ");
        assert!(
            said.contains("At 90 requests a second, the tap forecast about 110 (100"),
            "{said}"
        );
        assert!(said.contains("lost at 130, so the forecast came true."), "{said}");

        table.add(row(80.0, 80.0, 80.0));
        assert!(!table.end_round().contains("forecast"));
    }

    #[test]
    fn a_round_s_incident_is_named_once_even_if_it_is_found_late() {
        let incident = Incident {
            from: jiff::Timestamp::UNIX_EPOCH,
            until: jiff::Timestamp::UNIX_EPOCH,
            classes: [].into(),
            misses: 9,
            cause: crate::analysis::diagnosis::Cause::MoreRequests,
            culprit: None,
            explanation: "The load grew.".into(),
        };
        let mut table = table(false, false);
        for is_late in [false, true] {
            table.add(row(130.0, 120.0, 60.0));
            table.incident = (!is_late).then(|| incident.clone());
            let mut said = table.end_round();
            for _ in 0..2 {
                table.add_incident(incident.clone());
                said += &table.diagnosis();
            }
            assert_eq!(said.matches("The load grew.").count(), 1, "{said}");
        }
    }

    #[test]
    fn the_conclusion_says_what_the_rows_show() {
        let rows = [row(20.0, 20.0, 20.0), row(30.0, 28.0, 26.0), row(40.0, 29.0, 0.0)];
        let said = |rows| conclusion(rows, 0.99).unwrap_or_default();
        assert_eq!(
            said(&rows),
            "Offered 40 requests a second, the server completed 29, but its goodput had fallen \
             from 26 to 0, with 57 waiting for a first token."
        );
        assert!(said(&rows[..1]).contains("completed 20, and still met the target"));
        assert!(said(&rows[1..2]).contains("but its attainment was only 92.9%"));
        assert_eq!(said(&[]), "");
    }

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
