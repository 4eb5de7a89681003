//! A comparison as one self-contained page.

use std::io::{self, Write};

use maud::{Markup, html};

use super::analysis::{CompareReport, Pair};
use super::wording;
use crate::analysis::capacity::Quantity;
use crate::analysis::compare::{Change, Level};
use crate::base::text;
use crate::view::page::{
    self, Axis, AxisUnit, Colour, Marks, Plot, PlotGroup, Printable, SeriesSpec,
};
use crate::view::report::html::{WIDE, block, section, write_page};
use crate::view::report::wording::quantity_name;

pub fn write(out: &mut impl Write, report: &CompareReport) -> io::Result<()> {
    let Pair { before, after, .. } = &report.worst;
    let subject = format!("Before: {}. After: {}", before.label, after.label);
    write_page(out, "tokentap compare", &subject, &report.warnings, report.pairs().map(article))
}

fn article(pair: &Pair) -> Markup {
    let comparison = &pair.comparison;
    let threshold = format!("by a threshold of {}", text::target(comparison.threshold));
    let (ttft, ttft_loads) =
        plots(Quantity::Ttft, "requests in flight at its arrival", &comparison.ttft_by_load);
    let (tpot, tpot_loads) =
        plots(Quantity::Tpot, "streams running with it", &comparison.tpot_by_load);
    let plots: Vec<_> = [ttft, tpot, ttft_loads, tpot_loads].into_iter().flatten().collect();
    html! {
        article {
            h2 { (Printable(&wording::title(pair))) }
            div.tiles {
                (page::tile("Finding", comparison.finding.into(), "", &threshold))
                (tile(Quantity::Ttft, comparison.ttft))
                (tile(Quantity::Tpot, comparison.tpot))
            }
            @for each in wording::answers(pair) { (block(&each)) }
            @if !plots.is_empty() {
                h3 { "At equal load" }
                p.note {
                    "Each point is a typical request, with the same lengths on both sides. Only \
                     the loads that both sides met count towards the finding."
                }
                (page::plots("wide", &plots))
            }
            (section(wording::SIDE_BY_SIDE, &wording::side_by_side(pair)))
        }
    }
}

fn tile(quantity: Quantity, change: Option<Change>) -> Markup {
    let value = change.map_or("unknown".into(), |change| wording::signed(change.ratio));
    let interval = change.map(wording::interval).unwrap_or_default();
    page::tile(quantity_name(quantity), &value, "", &interval)
}

/// The latency against the load, and how often each side met that load.
fn plots(quantity: Quantity, load: &'static str, levels: &[Level]) -> (Option<Plot>, Option<Plot>) {
    let is_shown = |level: &&Level| level.before.seconds.or(level.after.seconds).is_some();
    let points: Vec<_> = levels.iter().filter(is_shown).map(|level| (level.load, level)).collect();
    let shares = points.iter().flat_map(|(_, level)| [level.before.share, level.after.share]);
    let share_axis = Axis::linear(shares, AxisUnit::Share);
    let group = PlotGroup {
        x: Axis::fitting(points.iter().map(|&(load, _)| load), AxisUnit::Plain),
        x_label: load,
        x_reference: None,
        points,
        marks: Marks::Dots,
        size: WIDE,
    };
    let latencies: [SeriesSpec<Level>; 2] = [
        SeriesSpec::new("Before", Colour::Main, |level| level.before.seconds),
        SeriesSpec::new("After", Colour::Missed, |level| level.after.seconds),
    ];
    let shares: [SeriesSpec<Level>; 2] = [
        SeriesSpec::new("Before", Colour::Main, |level| Some(level.before.share)),
        SeriesSpec::new("After", Colour::Missed, |level| Some(level.after.share)),
    ];
    let shares = group.plot("Share of requests", AxisUnit::Share, &shares, None);
    (
        group.plot(quantity_name(quantity), AxisUnit::Seconds, &latencies, None),
        shares.map(|plot| Plot { y: share_axis, ..plot }),
    )
}
