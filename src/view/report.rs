//! `tokentap report` as a document, for both the terminal and the page.

mod answers;
mod plots;
mod tables;

use serde::Serialize;

pub(super) use answers::extent;
pub(super) use tables::{MAX_NAME, capacity_rate, figure, quantity_name};

use super::page::{Article, Block, Document, Section, Tile, Tone};
use crate::analysis::capacity::CapacityBound;
use crate::analysis::report::{ClassReport, UpstreamReport};
use crate::analysis::row::{InputSummary, Log, Row};
use crate::analysis::statistics::{Quantity, Summary};
use crate::base::text::{self, number, or_absent, percent, plural};

/// All that the command prints. Serialized, it is the JSON format.
#[derive(Serialize)]
pub struct Report<'a> {
    input: &'a InputSummary,
    warnings: &'a [String],
    by: Option<&'a str>,
    #[serde(rename = "where")]
    filter: &'a [String],
    upstreams: Vec<UpstreamReport>,
    #[serde(skip)]
    log: &'a Log,
}

impl<'a> Report<'a> {
    pub fn new(log: &'a Log, by: Option<&'a str>, upstreams: Vec<UpstreamReport>) -> Self {
        Self { input: &log.input, warnings: &log.warnings, by, filter: &log.filter, upstreams, log }
    }

    /// Only a page shows the distributions, which take another look at every request.
    pub fn document(&self, is_page: bool) -> Document<'_> {
        let article = move |upstream: &UpstreamReport| {
            let rows = self.log.upstreams.get(&upstream.name).filter(|_| is_page);
            article(upstream, self.by, rows.map_or(&[], |it| &it.rows))
        };
        Document {
            title: "tokentap report".into(),
            subject: self.subject(),
            warnings: self.warnings,
            articles: Box::new(self.upstreams.iter().map(article)),
        }
    }

    fn subject(&self) -> String {
        let files = match &self.input.files[..] {
            [file] => file.clone(),
            files => plural(files.len() as u64, "file"),
        };
        let records = plural(self.input.records, "record");
        let mut subject = format!("{records} from {files}{}", filter(self.filter));
        if self.input.unreadable_lines > 0 {
            subject +=
                &format!("; {} skipped", plural(self.input.unreadable_lines, "unreadable line"));
        }
        subject
    }
}

/// The conditions of `--where`, as a clause.
pub(super) fn filter(conditions: &[String]) -> String {
    if conditions.is_empty() {
        String::new()
    } else {
        format!(", where {}", conditions.join(" and "))
    }
}

fn article(upstream: &UpstreamReport, by: Option<&str>, rows: &[Row]) -> Article {
    let summary = [Block::Note(extent(upstream))].into_iter().chain(answers::outdated(upstream));
    let summary = summary.chain([tiles(upstream), answers::first_lines(upstream)]);
    let plots = |plots| Block::Plots(String::new(), plots);
    let curve = &upstream.load_curve;
    let over_time = (upstream.timeline.len() > 1).then(|| plots(plots::over_time(upstream)));
    let requests = tables::requests(&upstream.statistics).into_iter();

    let mut sections = vec![
        Section::new("", summary),
        Section::new("Incidents", answers::incidents(&upstream.incidents)),
    ];
    sections.extend(by.map(|by| Section::new(format!("By {by}"), tables::groups(by, upstream))));
    sections.extend([
        Section::new("Sizing and cost", answers::sizing(upstream)),
        Section::new("Forecast", [Block::Plots(FORECAST.into(), plots::forecast(upstream))]),
        Section::new("Capacity", answers::capacity(upstream)),
        Section::new(
            "Under load",
            [
                Block::Note(answers::curve_method(curve)),
                plots(plots::against_load(upstream)),
                tables::curve(curve),
            ],
        ),
        Section::new("Attainment", [tables::attainment(upstream)]),
        Section::new("By prompt length and by load", tables::bands(upstream)),
        Section::new("Over time", over_time),
        Section::new("Requests", requests.chain([plots(plots::distributions(rows))])),
    ]);
    sections.extend(by.into_iter().flat_map(|by| {
        upstream.groups.leading().map(move |group| {
            let title = format!("Requests of {by} {}", tables::group_name(group));
            Section::new(title, tables::requests(&group.statistics)).folded()
        })
    }));
    Article { title: format!("Upstream {}", upstream.name), sections }
}

fn tiles(upstream: &UpstreamReport) -> Block {
    let statistics = &upstream.statistics;
    let capacity = match &upstream.capacity {
        None => Tile::new("Capacity", "Unknown", answers::why_no_capacity(upstream)),
        Some(capacity) => {
            let (bound, tone) = match capacity.bound {
                _ if capacity.outdated => ("outdated", Tone::Below),
                CapacityBound::Measured => ("measured", Tone::Plain),
                CapacityBound::AtLeast => ("no limit found", Tone::Plain),
            };
            let note = format!("for one replica, {bound}");
            Tile::new("Capacity", capacity_rate(capacity), note).unit("requests/s").tone(tone)
        }
    };
    let has_missed = upstream.classes.iter().any(ClassReport::has_missed);
    let (note, tone) = match (upstream.target.map(text::target), upstream.classes.len()) {
        (None, _) => ("no request was judged".into(), Tone::Plain),
        (Some(target), 1) if has_missed => (format!("below the target of {target}"), Tone::Below),
        (Some(target), 1) => (format!("meets the target of {target}"), Tone::Met),
        _ if has_missed => ("a class is below its target".into(), Tone::Below),
        _ => ("each class meets its target".into(), Tone::Met),
    };
    let throughput =
        format!("of a throughput of {}", number(statistics.throughput.requests_per_second));
    let latency = |name, quantity, summary: Summary| {
        let median = format!("median {}", figure(quantity, summary.p50));
        Tile::new(name, figure(quantity, summary.p99), median)
    };
    Block::Tiles(vec![
        capacity,
        Tile::new("Attainment", or_absent(statistics.attainment, percent), note).tone(tone),
        Tile::new("Goodput", number(statistics.goodput.requests_per_second), throughput)
            .unit("requests/s"),
        latency("TTFT p99", Quantity::Ttft, statistics.ttft_seconds),
        latency("TPOT p99", Quantity::Tpot, statistics.tpot_seconds),
    ])
}

const FORECAST: &str = "The dashed curves were not measured. They are what a model of the server, \
    fitted to the newest requests, expects at a steady rate. Plan with the low end of the range, \
    and compare it with the day's peak.";
