//! A budget as a document for the people who were promised it.

mod rows;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use strum::VariantArray;

pub use rows::{Json, write_csv};

use super::page::{
    Article, Axis, AxisUnit, Block, Colour, Document, Marks, Plot, PlotSeries, ReferenceLine,
    Section, Size, Tile, Tone,
};
use crate::analysis::budget::{Account, Counts, ErrorBudget};
use crate::analysis::row::{ClassCriteria, Micros};
use crate::base::text::{self, ShortNames, or_absent};
use crate::meter::record::Verdict;

/// It names no file, since it may be sent to a customer.
pub fn document(budget: &ErrorBudget) -> Document<'_> {
    let statement = &budget.statement;
    let scope = match budget.filter.join(", ") {
        scope if scope.is_empty() => scope,
        scope => format!(" for {scope}"),
    };
    let interval = [statement.interval.start, statement.interval.end];
    let [from, until] = interval.map(|time| local(time, &statement.zone));
    let subject =
        format!("Requests{scope} from {from} until {until} ({})", zone_name(&statement.zone));
    let shown = Shown::unless(&statement.accounts, "default", "default");
    let accounts = statement.accounts.iter().map(move |account| article(account, budget, shown));
    Document {
        title: format!("Service level report{scope}"),
        subject,
        warnings: &budget.discreet_warnings,
        articles: Box::new(overview(budget).into_iter().chain(accounts)),
    }
}

/// Says of each exception when it was, and what it left out.
pub fn exceptions(budget: &ErrorBudget) -> impl Iterator<Item = String> {
    budget.statement.exceptions.iter().map(|exception| {
        let window = [exception.window.start, exception.window.end];
        let [from, until] = window.map(|time| local(time, &budget.statement.zone));
        let requests = text::plural(exception.tally.judged(), "request");
        let misses = text::plural(exception.tally.misses, "miss");
        format!("maintenance from {from} until {until}, with {requests} and {misses}")
    })
}

/// Sets several accounts side by side, the worst first.
fn overview(budget: &ErrorBudget) -> Option<Article> {
    let mut accounts: Vec<_> = budget.statement.accounts.iter().collect();
    let [first, _, ..] = accounts[..] else { return None };
    let varying = Shown::unless(&budget.statement.accounts, &first.upstream, &first.class);
    let used = |account: &Account| account.whole.used().unwrap_or(-1.0);
    accounts.sort_by(|a, b| used(b).total_cmp(&used(a)));
    let titles: Vec<_> = accounts.iter().map(|it| title(it, budget, varying)).collect();
    let short = ShortNames::new(titles.iter().map(String::as_str), 44);
    let rows = accounts.iter().zip(&titles).map(|(account, title)| {
        [short.of(title).into()].into_iter().chain(figures(&account.whole)).collect()
    });
    let missed = accounts.iter().filter(|account| used(account) > 1.0).count() as u64;
    let all = text::count(accounts.len() as u64);
    let blocks = [
        Block::Note(format!("Targets missed: {} of {all}.", text::count(missed))),
        Block::table(["Budget"].into_iter().chain(FIGURES), rows),
    ];
    let blocks = blocks.into_iter().chain([Block::Facts(left_out(budget).collect())]);
    Some(Article { title: "Overview".into(), sections: vec![Section::new("", blocks)] })
}

fn left_out(budget: &ErrorBudget) -> impl Iterator<Item = (&'static str, String)> {
    exceptions(budget).map(|exception| ("Left out", exception))
}

/// Which of an account's names a title shows.
#[derive(Clone, Copy)]
struct Shown {
    upstream: bool,
    class: bool,
}

impl Shown {
    /// Shows a name if it differs from the given one in any account.
    fn unless(accounts: &[Account], upstream: &str, class: &str) -> Self {
        Self {
            upstream: accounts.iter().any(|account| account.upstream != upstream),
            class: accounts.iter().any(|account| account.class != class),
        }
    }
}

fn title(account: &Account, budget: &ErrorBudget, shown: Shown) -> String {
    let key = budget.by.as_deref().filter(|key| !["upstream", "slo"].contains(key));
    let group = key.map(|key| account.group.clone().unwrap_or_else(|| format!("(no {key})")));
    let upstream = shown.upstream.then(|| format!("upstream {}", account.upstream));
    let class = shown.class.then(|| format!("class {}", account.class));
    let parts: Vec<_> = [group, upstream, class].into_iter().flatten().collect();
    if parts.is_empty() { "All requests".into() } else { parts.join(", ") }
}

fn article(account: &Account, budget: &ErrorBudget, shown: Shown) -> Article {
    let whole = &account.whole;
    let mut facts = vec![("Result", result(whole))];
    facts.extend(account.terms.iter().enumerate().map(|(index, (since, terms))| match index {
        0 => ("Promised", promise(terms)),
        _ => ("Changed", format!("From {since}: {}", promise(terms))),
    }));
    let misses = misses(whole)
        .map(|(verdict, count)| format!("{} {}", text::count(count), meaning(verdict)));
    facts.push(("Misses", misses.collect::<Vec<_>>().join("; ")));
    if let excluded @ 1.. = whole.of(Verdict::Excluded) {
        let requests = text::plural(excluded, "request");
        let why = "such as those that the client got wrong, cancelled or slowed down";
        facts.push(("Not judged", format!("{requests}, {why}")));
    }
    facts.retain(|(_, fact)| !fact.is_empty());
    // With several accounts, the overview has said so.
    if budget.statement.accounts.len() == 1 {
        facts.extend(left_out(budget));
    }

    let plots = Block::Plots(String::new(), plots(account).into_iter().flatten().collect());
    let summary = [Block::Tiles(tiles(whole)), Block::Facts(facts), plots];
    let note = "A day's budget comes from that day's requests. \"Left\" is what remained of the \
                whole interval's budget at the end of the day.";
    let days = [Block::Note(note.into()), days(account)];
    Article {
        title: title(account, budget, shown),
        sections: vec![Section::new("", summary), Section::new("By day", days)],
    }
}

fn result(counts: &Counts) -> String {
    let (Some(used), Some(target)) = (counts.used(), target(counts)) else {
        return "No request was judged.".into();
    };
    format!(
        "The target of {} was {}: {} of {} were good. That is {} where {} were allowed, or {} of \
         the error budget.",
        target,
        if used > 1.0 { "missed" } else { "met" },
        attainment(counts),
        text::plural(counts.tally().judged(), "request"),
        text::plural(counts.tally().misses, "miss"),
        allowed(counts),
        share(used),
    )
}

fn promise(terms: &ClassCriteria) -> String {
    let target = text::target(terms.target);
    let Some(objectives) = terms.objectives else {
        return format!("{target} of requests meet their objectives.");
    };
    let bounds = [
        (objectives.ttft, "the first token within", ""),
        (objectives.ttft_per_1k_input_tokens, "a wait of", " for each 1,000 input tokens"),
        (objectives.tpot, "at most", " for each further token"),
        (objectives.max_gap, "no pause over", ""),
        (objectives.e2e, "the whole answer within", ""),
    ];
    let bounds = bounds.into_iter().filter_map(|(bound, before, after)| {
        let (bound, unit) = match bound?.as_nanos() as f64 {
            nanos @ ..1e9 => (nanos / 1e6, "ms"),
            nanos => (nanos / 1e9, "s"),
        };
        Some(format!("{before} {bound} {unit}{after}"))
    });
    match bounds.collect::<Vec<_>>().join(", ") {
        bounds if bounds.is_empty() => format!("{target} of requests complete."),
        bounds => format!("{target} of requests complete, with {bounds}."),
    }
}

fn tiles(counts: &Counts) -> Vec<Tile> {
    let (Some(used), Some(target)) = (counts.used(), target(counts)) else { return Vec::new() };
    let (tone, word) = if used > 1.0 { (Tone::Below, "misses") } else { (Tone::Met, "meets") };
    let target = format!("{word} the {target} target");
    let left = match used > 1.0 {
        true => format!("{} over", share(used - 1.0)),
        false => format!("{} left", share(1.0 - used)),
    };
    let tally = counts.tally();
    vec![
        Tile::new("Attainment", attainment(counts), target).tone(tone),
        Tile::new("Error budget used", share(used), left).tone(tone),
        Tile::new("Misses", text::count(tally.misses), format!("{} allowed", allowed(counts))),
        Tile::new("Requests", text::count(tally.judged()), "that were judged"),
    ]
}

fn days(account: &Account) -> Block {
    let verdicts: Vec<_> = misses(&account.whole).map(|(verdict, _)| verdict).collect();
    let rows = account.days().map(|(day, counts, left)| {
        let misses = verdicts.iter().map(|&verdict| text::count(counts.of(verdict)));
        let figures = figures(counts).into_iter().chain([or_absent(left, share)]);
        [day.to_string()].into_iter().chain(figures).chain(misses).collect()
    });
    let header = ["Day"].into_iter().chain(FIGURES).chain(["Left"]);
    Block::table(header.chain(verdicts.iter().map(|&verdict| heading(verdict))), rows)
}

const FIGURES: [&str; 6] = ["Attainment", "Target", "Used", "Judged", "Misses", "Allowed"];

fn figures(counts: &Counts) -> [String; 6] {
    [
        attainment(counts),
        or_absent(target(counts), |target| target),
        or_absent(counts.used(), share),
        text::count(counts.tally().judged()),
        text::count(counts.tally().misses),
        allowed(counts),
    ]
}

/// The budget burning down, and each day's misses. A day runs from its number to the next.
fn plots(account: &Account) -> Option<[Plot; 2]> {
    let (first, ..) = account.days().next()?;
    let number = |day: Date| day.duration_since(first).as_hours() as f64 / 24.0;
    let end = number(account.days().last()?.0) + 1.0;
    let ticks = (0..end as i64).step_by((end / 6.0).ceil() as usize).filter_map(|number| {
        let day = first.checked_add(jiff::SignedDuration::from_hours(24 * number)).ok()?;
        Some((number as f64 + 0.5, day.strftime("%b %-d").to_string()))
    });
    let x = Axis::labelled(0.0..end, AxisUnit::Plain, ticks.collect());

    let (mut burn, mut left) = (Vec::new(), 1.0);
    let (mut within, mut over) = (Vec::new(), Vec::new());
    for (day, counts, left_after) in account.days() {
        let (at, misses) = (number(day), counts.tally().misses as f64);
        burn.extend([(at, Some(left)), (at + 1.0, left_after)]);
        left = left_after?;
        let bars = if misses > counts.allowed() { &mut over } else { &mut within };
        bars.push((at + 0.05..at + 0.95, 0.0..misses));
    }
    let most = within.iter().chain(&over).map(|(_, misses)| misses.end).fold(5.0, f64::max);
    let series = |name, colour, marks| PlotSeries { name, colour, marks };
    let colour = if left < 0.0 { Colour::Missed } else { Colour::Good };
    let burn_down = Plot {
        title: "Error budget left".into(),
        x_label: "",
        x: x.clone(),
        y: budget_axis(left),
        size: Size::WIDE,
        series: vec![series("left", colour, Marks::Line(burn))],
        x_reference: None,
        y_reference: (left < 0.0).then(|| ReferenceLine { at: 0.0, label: "used up".into() }),
    };
    let daily = Plot {
        title: "Misses by day".into(),
        x_label: "",
        x,
        y: Axis::linear([most], AxisUnit::Plain),
        size: Size::WIDE,
        series: vec![
            series("day met the target", Colour::Faint, Marks::Bars(within)),
            series("day missed it", Colour::Missed, Marks::Bars(over)),
        ],
        x_reference: None,
        y_reference: None,
    };
    Some([burn_down, daily])
}

/// An axis from the whole budget down to what is left of it, or else to none.
fn budget_axis(left: f64) -> Axis {
    let step = Axis::linear([1.0 - left.min(0.0)], AxisUnit::Share).ticks[1].0;
    let lowest = (left.min(0.0) / step).floor() as i32;
    let ticks = (lowest..).map(|index| f64::from(index) * step).take_while(|&tick| tick <= 1.0);
    let ticks = ticks.map(|tick| (tick, format!("{:.0}%", tick * 100.0))).collect();
    Axis::labelled(f64::from(lowest) * step..1.0, AxisUnit::Share, ticks)
}

/// The kinds of miss that occurred, with their counts.
fn misses(counts: &Counts) -> impl Iterator<Item = (Verdict, u64)> {
    let all = Verdict::VARIANTS.iter().map(|&verdict| (verdict, counts.of(verdict)));
    all.filter(|&(verdict, count)| verdict.is_miss() && count > 0)
}

fn heading(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::SlowStart => "Slow start",
        Verdict::Stalled => "Stalled",
        Verdict::SlowTokens => "Slow tokens",
        Verdict::SlowTotal => "Slow total",
        Verdict::Failed | Verdict::Good | Verdict::Excluded => "Failed",
    }
}

fn meaning(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::SlowStart => "began too late",
        Verdict::Stalled => "paused for too long",
        Verdict::SlowTokens => "gave tokens too slowly",
        Verdict::SlowTotal => "took too long in all",
        Verdict::Failed | Verdict::Good | Verdict::Excluded => "failed",
    }
}

/// The mean of a target that changed has endless decimals, so three digits of its budget must do.
fn target(counts: &Counts) -> Option<String> {
    let target = counts.target()?;
    let scale = 10f64.powf(2.0 - (1.0 - target).log10().floor());
    Some(text::target((target * scale).round() / scale))
}

/// It is rounded down, to at least the target's decimals, so that a miss never reads as the target.
fn attainment(counts: &Counts) -> String {
    let tally = counts.tally();
    or_absent(target(counts), |target| {
        let decimals = target.len().saturating_sub("99.%".len()).max(2);
        let scale = 10u128.pow(decimals as u32);
        let units = u128::from(tally.good) * 100 * scale / u128::from(tally.judged());
        format!("{}.{:0decimals$}%", units / scale, units % scale)
    })
}

/// It is rounded down, since it is set beside a whole number of misses.
fn allowed(counts: &Counts) -> String {
    match (counts.allowed() * 100.0 + 1e-6).floor() / 100.0 {
        allowed @ 100.0.. => text::count(allowed as u64),
        allowed => format!("{allowed:.2}"),
    }
}

/// A share of a budget. Only the whole of it reads as 100.0%, and only none of it as 0.0%.
fn share(share: f64) -> String {
    let tenths = match share * 1000.0 {
        tenths @ (-1.0..=0.0 | 999.0..=1000.0) => tenths.floor(),
        tenths @ (0.0..1.0 | 1000.0..1001.0) => tenths.ceil(),
        tenths => tenths.round(),
    };
    format!("{:.1}%", tenths / 10.0)
}

fn local(time: Micros, zone: &TimeZone) -> String {
    let time = zone.to_datetime(time.timestamp());
    time.strftime(if time.second() == 0 { "%F %R" } else { "%F %T" }).to_string()
}

fn zone_name(zone: &TimeZone) -> &str {
    zone.iana_name().unwrap_or("UTC")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_never_rounded_onto_a_limit() {
        let shown = [-0.00001, 0.0, 0.00001, 0.25, 0.99999, 1.0, 1.00001].map(share);
        assert_eq!(shown, ["-0.1%", "0.0%", "0.1%", "25.0%", "99.9%", "100.0%", "100.1%"]);
    }
}
