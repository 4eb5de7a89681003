//! Works out how many series a configuration allows, for `tokentap check`.

use std::time::Instant;

use strum::VariantArray;
use wildmatch::WildMatch;

use super::Metrics;
use super::collect::{ConnectionCounts, Samples, Scrape, Source};
use super::families::FAMILIES;
use super::series::{Counters, GroupTotals};
use super::snapshot::Rates;
use super::upstream::{Findings, IncidentLabels};
use crate::analysis::forecast::Forecast;
use crate::config::{Config, LabelConfig};
use crate::meter::record::{Operation, ServerFacts};

/// The most series that any traffic can cause. It leaves out those of `http_responses_total`, which
/// has one for each upstream and status.
pub fn max_series(config: &Config, now: Instant) -> usize {
    // One upstream with every gauge stands for all, so that a huge configuration takes no memory.
    let mut single = config.clone();
    single.upstreams.truncate(1);
    let metrics = Metrics::new(&single, now);
    for upstream in &single.upstreams {
        let [low, requests_per_second, high] = [Some(1.0); 3];
        let forecast = Forecast { low, requests_per_second, high, ..Forecast::default() };
        let facts = ServerFacts { slots: Some(1), kv_tokens: Some(1), ..ServerFacts::default() };
        *metrics.store().upstream(&upstream.name).findings() = Findings {
            facts: facts.into(),
            forecast: Some(forecast.into()),
            utilization: Some(1.0),
            headroom: Some(1.0),
            incident: Some(IncidentLabels { cause: "", culprit: None }),
        };
    }
    let snapshot = metrics.snapshot(now);
    let scrape = Scrape { snapshot: &snapshot, config, connections: ConnectionCounts::default() };

    let groups = groups_per_model(config) * (most_models(&config.labels) + PLACEHOLDERS);
    let label_sets = if config.labels.custom.is_empty() {
        groups
    } else {
        PLACEHOLDERS * groups + config.labels.max_header_sets
    };
    // A window has an attainment only if a request was judged in it.
    let busy_window = Rates { good: 1.0, ..Rates::default() };

    let series = FAMILIES.iter().map(|family| match family.source {
        Source::Global(_) => family.collect(&scrape).samples.len(),
        Source::PerUpstream(_) => config.upstreams.len() * family.collect(&scrape).samples.len(),
        Source::PerConfiguredUpstream(read) => {
            let mut samples = Samples::default();
            for configured in &config.upstreams {
                read(configured, &snapshot.upstreams[0], &mut samples);
            }
            samples.count()
        }
        Source::PerGroup(read) => groups * count_samples(read, &GroupTotals::default()),
        Source::PerWindow(read) => {
            groups * config.windows.len() * count_samples(read, &busy_window)
        }
        Source::PerLabelSet(read) => label_sets * count_samples(read, &Counters::default()),
        // Besides its edges, a histogram has `+Inf`, a sum and a count. Its native form is one more.
        Source::Histogram(measure) => {
            let classic = snapshot.layout.edges(measure).len() + 3;
            groups * (classic + usize::from(config.native_histograms))
        }
    });
    series.sum()
}

/// How many combinations of an upstream, a class and an operation a request can have.
fn groups_per_model(config: &Config) -> usize {
    let mut groups = 0;
    for upstream in &config.upstreams {
        for class in config.classes.iter() {
            if class.matches.allows_upstream(&upstream.name) {
                let operations = Operation::VARIANTS.iter();
                groups += operations.filter(|&&it| class.matches.allows_operation(it)).count();
            }
        }
    }
    groups
}

/// How many models can have a label of their own.
fn most_models(labels: &LabelConfig) -> usize {
    let is_named = |pattern: &WildMatch| labels.named_models.contains(&*pattern.pattern());
    let has_wildcard = labels.models.as_ref().is_none_or(|models| !models.iter().all(is_named));
    labels.named_models.len() + if has_wildcard { labels.max_models } else { 0 }
}

fn count_samples<T>(read: fn(&T, &mut Samples<'_>), part: &T) -> usize {
    let mut samples = Samples::default();
    read(part, &mut samples);
    samples.count()
}

/// The values `unknown` and `other` count against no cap, for a model or for the custom labels.
const PLACEHOLDERS: usize = 2;
