//! Who sends the load. A tenant is one value of a label that clients choose.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::analysis::diagnosis::Culprit;
use crate::base::text::{ShortNames, count, number, percent};
use crate::config::LabelConfig;
use crate::export::metrics::{Activity, Period};
use crate::view::admin::diagnosis::Diagnosis;
use crate::view::page::Printable;

/// The recent activity of every tenant.
pub struct Tenants<'a> {
    recent: &'a Period,
    labels: Vec<Label<'a>>,
    /// They are marked wherever they appear.
    culprits: Vec<&'a Culprit>,
}

struct Label<'a> {
    name: &'a str,
    tenants: BTreeMap<&'a str, Activity>,
    total: Activity,
}

/// One way to rank tenants.
struct Ranking {
    title: &'static str,
    unit: &'static str,
    amount: fn(&Activity) -> u64,
    show: fn(&Period, u64) -> String,
}

impl<'a> Tenants<'a> {
    pub fn new(recent: &'a Period, config: &'a LabelConfig, diagnosis: &'a Diagnosis) -> Self {
        let mut labels = Vec::new();
        for (index, name) in config.names().enumerate() {
            let mut tenants = BTreeMap::<_, Activity>::new();
            for (values, activity) in &recent.label_sets {
                *tenants.entry(values[index].as_str()).or_default() += activity;
            }
            labels.push(Label { name, total: tenants.values().sum(), tenants });
        }
        let incidents = diagnosis.upstreams.iter().filter_map(|it| it.incident.as_ref());
        Self { recent, labels, culprits: incidents.filter_map(|it| it.culprit.as_ref()).collect() }
    }

    pub fn label_names(&self) -> Vec<&str> {
        self.labels.iter().map(|label| label.name).collect()
    }

    /// The four rankings of each label.
    pub fn rankings(&self) -> Markup {
        html! {
            @for label in &self.labels {
                h3 {
                    "By " (label.name)
                    @if label.tenants.len() > MAX_RANKS {
                        small { " the top " (MAX_RANKS) " of " (count(label.tenants.len() as u64)) }
                    }
                }
                div.rankings {
                    @for ranking in [&INPUT, &OUTPUT, &CONCURRENCY, &MISSES] { (self.ranking(label, ranking)) }
                }
                @if label.tenants.contains_key("unknown") {
                    p.note { "“unknown” stands for the requests that have no " (label.name) "." }
                }
                @if label.tenants.contains_key("other") {
                    p.note { (OTHER) }
                }
            }
        }
    }

    fn ranking(&self, label: &Label<'_>, ranking: &Ranking) -> Markup {
        let names = ShortNames::new(label.tenants.keys().copied(), MAX_NAME);
        let total = (ranking.amount)(&label.total);
        let ranks = label.top(ranking);
        html! {
            figure {
                figcaption { h4 { (ranking.title) } span { (ranking.unit) } }
                @if ranks.is_empty() { p.note { "None in this time." } }
                ol.shares {
                    @for (value, amount) in ranks {
                        @let share = amount as f64 / total as f64;
                        @let given = Some(value).filter(|&value| value != "unknown");
                        li {
                            span { (self.name(label.name, given, names.of(value))) }
                            span { ((ranking.show)(self.recent, amount)) }
                            small { (percent(share)) }
                            (bar(share, self.is_culprit(label.name, given)))
                        }
                    }
                }
            }
        }
    }

    /// Shows a label's value as `text`.
    pub fn name(&self, label: &str, value: Option<&str>, text: &str) -> Markup {
        html! { @if self.is_culprit(label, value) { mark { (Printable(text)) } } @else { (Printable(text)) } }
    }

    fn is_culprit(&self, label: &str, value: Option<&str>) -> bool {
        self.culprits.iter().any(|it| it.label == label && it.value.as_deref() == value)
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

const OTHER: &str = "“other” stands for the values that the server has not accepted a request from, \
                     and for those beyond max_header_sets. The request log has each by name.";
const MAX_RANKS: usize = 5;
const MAX_NAME: usize = 48;
