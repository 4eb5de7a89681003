//! Finds the earlier classes that shadow a class.

use std::collections::BTreeSet;

use strum::VariantArray;

use crate::config::labels::{LabelConfig, LabelForm, LabelSource};
use crate::config::shadow::Cases;
use crate::config::upstream::Upstream;
use crate::meter::record::Operation;
use crate::meter::slo::{Class, Match, Patterns};

/// The classes among `earlier` that together take all that `later` matches, if they do.
pub(super) fn takers<'a>(
    later: &Match,
    earlier: &'a [Class],
    upstreams: &[Upstream],
    labels: &LabelConfig,
) -> Option<Vec<&'a Class>> {
    let mut cases = Cases::new(earlier);
    let names = upstreams.iter().map(|it| &*it.name).filter(|name| later.allows_upstream(name));
    cases.split(names, |class, name| class.matches.allows_upstream(name))?;
    let operations = Operation::VARIANTS.iter().filter(|&&it| later.allows_operation(it));
    cases.split(operations, |class, &&operation| class.matches.allows_operation(operation))?;
    let streams = [true, false].into_iter().filter(|&stream| later.allows_stream(stream));
    cases.split(streams, |class, &stream| class.matches.allows_stream(stream))?;
    cases.split([later.min_body_size], |class, &size| class.matches.min_body_size <= size)?;
    cases.split_by_text(later.model.as_ref(), |class| class.matches.model.as_ref())?;

    for name in labels.names() {
        cases
            .split_by_text(find(&later.labels, name), |class| find(&class.matches.labels, name))?;
    }
    let headers = earlier.iter().flat_map(|class| &class.matches.headers);
    for name in headers.map(|(name, _)| name).collect::<BTreeSet<_>>() {
        let own = find(&later.headers, name).or_else(|| through_label(later, name, labels));
        // A file may spell one header twice, in two cases, and then both conditions must hold.
        for nth in 0..earlier.iter().map(|it| all(&it.matches.headers, name).count()).max()? {
            cases.split_by_text(own, |class| all(&class.matches.headers, name).nth(nth))?;
        }
    }
    Some(cases.takers())
}

/// The condition that `class` puts on a header by way of a label that shows the header as it is.
fn through_label<'a>(class: &'a Match, header: &str, labels: &LabelConfig) -> Option<&'a Patterns> {
    let mut plain = labels.custom.iter().filter(|label| label.form == LabelForm::Plain);
    plain.find_map(|label| match &label.source {
        LabelSource::Header(name) if name == header => find(&class.labels, &label.name),
        _ => None,
    })
}

fn find<'a>(conditions: &'a [(String, Patterns)], name: &str) -> Option<&'a Patterns> {
    all(conditions, name).next()
}

fn all<'a>(conditions: &'a [(String, Patterns)], name: &str) -> impl Iterator<Item = &'a Patterns> {
    conditions.iter().filter(move |(key, _)| key == name).map(|(_, patterns)| patterns)
}
