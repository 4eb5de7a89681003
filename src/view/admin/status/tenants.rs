//! Who sends the load. A tenant is one value of a label that clients choose.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use super::row::Row;
use crate::base::text::{ABSENT, clipped, count, number, percent};
use crate::config::LabelConfig;
use crate::export::metrics::{Activity, Period};
use crate::view::page::Printable;

/// The recent activity of every tenant.
pub struct Tenants<'a> {
    recent: &'a Period,
    labels: Vec<Label<'a>>,
    /// The tenant that is marked wherever it appears. There is one only while a target is missed.
    largest: Option<Largest<'a>>,
}

struct Label<'a> {
    name: &'a str,
    tenants: BTreeMap<&'a str, Activity>,
    total: Activity,
}

/// The tenant with the largest share of the input tokens or of the output tokens.
struct Largest<'a> {
    /// An index into the labels.
    label: usize,
    value: &'a str,
    tokens: &'static Ranking,
    share: f64,
}

/// One way to rank tenants.
struct Ranking {
    title: &'static str,
    unit: &'static str,
    amount: fn(&Activity) -> u64,
    show: fn(&Period, u64) -> String,
}

impl<'a> Tenants<'a> {
    pub fn new(recent: &'a Period, config: &'a LabelConfig, is_missed: bool) -> Self {
        let mut labels = Vec::new();
        for (index, name) in config.names().enumerate() {
            let mut tenants = BTreeMap::<_, Activity>::new();
            for (values, activity) in &recent.label_sets {
                *tenants.entry(values[index].as_str()).or_default() += activity;
            }
            labels.push(Label { name, total: tenants.values().sum(), tenants });
        }
        let largest = if is_missed { Largest::find(&labels) } else { None };
        Self { recent, labels, largest }
    }

    pub fn label_names(&self) -> Vec<&str> {
        self.labels.iter().map(|label| label.name).collect()
    }

    /// The values of a request's labels.
    pub fn of(&self, row: &Row<'_>) -> Markup {
        html! {
            @for (index, label) in self.labels.iter().enumerate() {
                @let value = row.labels.and_then(|labels| labels.get(label.name)?.as_deref());
                @if index > 0 { ", " }
                (self.name(index, value.unwrap_or(ABSENT)))
            }
        }
    }

    /// A card that names the largest tenant, and compares it with the others.
    pub fn card(&self) -> Option<Markup> {
        let Largest { label: index, value, tokens, share } = *self.largest.as_ref()?;
        let Label { name, tenants, total } = &self.labels[index];
        let own = &tenants[value];
        let (own_tokens, all_tokens) = ((tokens.amount)(own), (tokens.amount)(total));
        let each = |tokens: u64, requests: u64| count(tokens / requests.max(1));
        let tokens = tokens.title.to_lowercase();
        let requests = own.ended as f64 / total.ended.max(1) as f64;
        Some(html! {
            section {
                h4 { "Which " (name) " brings the most load" }
                p.headline { (self.name(index, value)) " has " (percent(share)) " of the " (tokens) }
                @if own.ended > 0 && own.ended < total.ended {
                    p {
                        "Its requests average " strong { (each(own_tokens, own.ended)) " " (tokens) }
                        ", against " (each(all_tokens - own_tokens, total.ended - own.ended))
                        " for all the others."
                    }
                }
                ol.shares {
                    @for (what, share) in [("requests", requests), (&tokens, share)] {
                        li { span { "Its share of the " (what) } small { (percent(share)) } (bar(share, true)) }
                    }
                }
            }
        })
    }

    /// The four rankings of each label.
    pub fn rankings(&self) -> Markup {
        html! {
            @for (index, label) in self.labels.iter().enumerate() {
                h3 {
                    "By " (label.name)
                    @if label.tenants.len() > MAX_RANKS {
                        small { " the top " (MAX_RANKS) " of " (count(label.tenants.len() as u64)) }
                    }
                }
                div.rankings {
                    @for ranking in [&INPUT, &OUTPUT, &CONCURRENCY, &MISSES] { (self.ranking(index, ranking)) }
                }
            }
        }
    }

    fn ranking(&self, index: usize, ranking: &Ranking) -> Markup {
        let label = &self.labels[index];
        let total = (ranking.amount)(&label.total);
        let ranks = label.top(ranking);
        html! {
            figure {
                figcaption { h4 { (ranking.title) } span { (ranking.unit) } }
                @if ranks.is_empty() { p.note { "None in this time." } }
                ol.shares {
                    @for (value, amount) in ranks {
                        @let share = amount as f64 / total as f64;
                        li {
                            span { (self.name(index, value)) }
                            span { ((ranking.show)(self.recent, amount)) }
                            small { (percent(share)) }
                            (bar(share, self.is_largest(index, value)))
                        }
                    }
                }
            }
        }
    }

    fn name(&self, label: usize, value: &str) -> Markup {
        let name = clipped(value, MAX_NAME);
        html! {
            @if self.is_largest(label, value) { mark { (Printable(&name)) } } @else { (Printable(&name)) }
        }
    }

    fn is_largest(&self, label: usize, value: &str) -> bool {
        self.largest.as_ref().is_some_and(|it| (it.label, it.value) == (label, value))
    }
}

impl<'a> Label<'a> {
    /// The first tenants of a ranking, with their amounts. Equal ones are in the order of their names.
    fn top(&self, ranking: &Ranking) -> Vec<(&'a str, u64)> {
        let ranks =
            self.tenants.iter().map(|(&value, activity)| (value, (ranking.amount)(activity)));
        let mut ranks: Vec<_> = ranks.filter(|&(_, amount)| amount > 0).collect();
        ranks.sort_by_key(|&(_, amount)| Reverse(amount));
        ranks.truncate(MAX_RANKS);
        ranks
    }
}

impl<'a> Largest<'a> {
    fn find(labels: &[Label<'a>]) -> Option<Self> {
        let mut largest: Option<Self> = None;
        // A label with one value tells no tenants apart.
        for (index, label) in labels.iter().enumerate().filter(|(_, it)| it.tenants.len() > 1) {
            for tokens in [&INPUT, &OUTPUT] {
                let Some(&(value, amount)) = label.top(tokens).first() else { continue };
                let share = amount as f64 / (tokens.amount)(&label.total) as f64;
                // These two values stand for many tenants.
                let is_one = !matches!(value, "unknown" | "other");
                if is_one && largest.as_ref().is_none_or(|largest| share > largest.share) {
                    largest = Some(Self { label: index, value, tokens, share });
                }
            }
        }
        largest
    }
}

fn bar(share: f64, is_marked: bool) -> Markup {
    html! {
        svg.bar height="5" aria-hidden="true" {
            rect.missed[is_marked] width=(format!("{:.1}%", share * 100.0)) height="100%" {}
        }
    }
}

static INPUT: Ranking = Ranking {
    title: "Input tokens",
    unit: "a second",
    amount: |activity| activity.input_tokens,
    show: |period, tokens| number(period.per_second(tokens)),
};
static OUTPUT: Ranking = Ranking {
    title: "Output tokens",
    unit: "a second",
    amount: |activity| activity.output_tokens,
    show: |period, tokens| number(period.per_second(tokens)),
};
static CONCURRENCY: Ranking = Ranking {
    title: "Concurrency",
    unit: "mean open requests",
    amount: |activity| activity.occupancy.as_micros() as u64,
    show: |period, micros| number(period.per_second(micros) / 1e6),
};
static MISSES: Ranking = Ranking {
    title: "Misses",
    unit: "requests",
    amount: Activity::missed,
    show: |_, misses| count(misses),
};

const MAX_RANKS: usize = 5;
const MAX_NAME: usize = 48;
