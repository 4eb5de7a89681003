//! Splits an upstream's requests: by the `--by` key, by prompt length and by load.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::forecast::WorkModel;
use crate::analysis::row::{Row, Table};
use crate::analysis::statistics::{Quantity, Statistics, Summary, Tally, mean, ratio};

/// All groups, and the few of them that a reader should see.
#[derive(Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Groups {
    /// With the most requests first.
    all: Vec<Group>,
    /// Indices into `all`, with the greatest share of the work or of the misses first.
    #[serde(skip)]
    leading: Vec<usize>,
    #[serde(skip)]
    rest: Option<Group>,
}

impl Groups {
    /// Shares out `cost`, which is that of all replicas over the interval of `seconds`.
    pub(super) fn new(
        rows: &[Row],
        names: &Table<String>,
        seconds: f64,
        model: Option<&WorkModel>,
        cost: Option<f64>,
    ) -> Self {
        let work = model.map(|model| work_of(rows, model));
        let whole_work: f64 = work.iter().flat_map(|work| rows.iter().map(work)).sum();
        let whole = Share::totals(rows.iter());
        let group = |name: &str, rows: &[&Row]| {
            let rows = rows.iter().copied();
            let share = Share::new(Share::totals(rows.clone()), whole);
            let work_share =
                work.as_ref().and_then(|it| ratio(rows.clone().map(it).sum(), whole_work));
            Group {
                name: (!name.is_empty()).then(|| name.into()),
                statistics: Statistics::new(rows, seconds),
                cost: cost.zip(work_share.or(share.seconds)).map(|(cost, share)| cost * share),
                share,
                work_share,
            }
        };
        let mut members = BTreeMap::<u16, Vec<&Row>>::new();
        for row in rows {
            members.entry(row.ids.group).or_default().push(row);
        }
        let mut members = Vec::from_iter(members);
        members.sort_by_key(|(number, rows)| (Reverse(rows.len()), &names[*number]));
        let all: Vec<_> =
            members.iter().map(|(number, rows)| group(&names[*number], rows)).collect();

        let misses = all.iter().map(|group| group.statistics.misses()).sum::<u64>();
        let weight = |index: usize| {
            let Group { statistics, share, work_share, .. } = &all[index];
            let of_misses = ratio(statistics.misses() as f64, misses.max(FEW_MISSES) as f64);
            work_share.or(share.seconds).unwrap_or_default().max(of_misses.unwrap_or_default())
        };
        let mut leading = Vec::from_iter(0..all.len());
        leading.sort_by(|&a, &b| weight(b).total_cmp(&weight(a)));
        let rest = (all.len() > MAX_SHOWN).then(|| {
            let rest = leading.split_off(MAX_SHOWN - 1);
            group("", &Vec::from_iter(rest.into_iter().flat_map(|it| &members[it].1).copied()))
        });
        Self { all, leading, rest }
    }

    pub fn leading(&self) -> impl Iterator<Item = &Group> + Clone {
        self.leading.iter().map(|&index| &self.all[index])
    }

    /// How many groups are not among the leading ones, and their sum.
    pub fn rest(&self) -> Option<(usize, &Group)> {
        Some((self.all.len() - self.leading.len(), self.rest.as_ref()?))
    }
}

/// An answer without token counts is given the mean work, and any other request without them none.
fn work_of<'a>(rows: &[Row], model: &'a WorkModel) -> impl Fn(&Row) -> f64 + use<'a> {
    let known = rows.iter().filter(|row| row.is_completed()).filter_map(|row| model.seconds(row));
    let mean = mean(known);
    move |row| model.seconds(row).or(mean.filter(|_| row.is_completed())).unwrap_or_default()
}

/// Its rates are over the upstream's whole interval, so that the groups add up to the upstream.
#[derive(Debug, Serialize)]
pub struct Group {
    /// `None` for the requests that have no value.
    pub name: Option<String>,
    #[serde(flatten)]
    pub statistics: Statistics,
    pub share: Share,
    /// It needs the forecast's model of the server.
    pub work_share: Option<f64>,
    /// It goes by `work_share`, or else by `share.seconds`.
    pub cost: Option<f64>,
}

/// A group's part of its upstream's totals. A part of nothing is `None`.
#[derive(Debug, Serialize)]
pub struct Share {
    pub requests: Option<f64>,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    /// Of the time that requests were open.
    pub seconds: Option<f64>,
}

impl Share {
    fn new(part: [f64; 4], whole: [f64; 4]) -> Self {
        let [requests, input_tokens, output_tokens, seconds] =
            std::array::from_fn(|index| ratio(part[index], whole[index]));
        Self { requests, input_tokens, output_tokens, seconds }
    }

    /// The sums over the rows, in the order of the fields.
    fn totals<'a>(rows: impl Iterator<Item = &'a Row>) -> [f64; 4] {
        let mut totals = [0.0; 4];
        for row in rows {
            let amounts = [1.0, row.input.or_zero(), row.output.or_zero(), row.elapsed.into()];
            totals = std::array::from_fn(|index| totals[index] + amounts[index]);
        }
        totals
    }
}

/// Sums up the requests whose value is at least `from`, and less than `until`.
#[derive(Debug, Serialize)]
pub struct Band {
    pub from: u64,
    pub until: u64,
    pub requests: u64,
    pub misses: u64,
    pub attainment: Option<f64>,
    pub ttft_seconds: Summary,
    pub tpot_seconds: Summary,
}

impl Band {
    pub(super) fn by_input_tokens(rows: &[Row]) -> Vec<Self> {
        Self::doubling(rows, 256, |row| Some(row.input.get()? as u32))
    }

    /// Splits by how many other requests were open when each arrived.
    pub(super) fn by_in_flight(rows: &[Row]) -> Vec<Self> {
        Self::doubling(rows, 1, |row| row.in_flight_at_start().map(u32::from))
    }

    /// The first band ends at `width`, and each other at twice its start. Empty bands, and requests
    /// with no value, are left out.
    fn doubling(rows: &[Row], width: u32, value: impl Fn(&Row) -> Option<u32>) -> Vec<Self> {
        let banded = rows.iter().filter_map(|row| {
            let band = u32::BITS - (value(row)? / width).leading_zeros();
            Some((band as usize, row))
        });
        let mut counts = [(0, Tally::default()); BANDS];
        for (band, row) in banded.clone() {
            counts[band].0 += 1;
            counts[band].1.add(row.verdict);
        }
        // Taking one quantity at a time needs no more memory than any other summary.
        let [ttft, tpot] = [Quantity::Ttft, Quantity::Tpot].map(|quantity| {
            let mut values = counts.map(|(requests, _)| Vec::with_capacity(requests as usize));
            for (band, row) in banded.clone() {
                values[band].extend(quantity.of(row));
            }
            values.map(Summary::of_values)
        });
        let band = |band: usize| {
            let (requests, tally) = counts[band];
            let until = u64::from(width) << band;
            Self {
                from: if band == 0 { 0 } else { until / 2 },
                until,
                requests,
                misses: tally.misses,
                attainment: tally.attainment(),
                ttft_seconds: ttft[band],
                tpot_seconds: tpot[band],
            }
        };
        (0..BANDS).map(band).filter(|band| band.requests > 0).collect()
    }
}

const BANDS: usize = u32::BITS as usize + 1;
/// A table of groups has at most this many rows.
const MAX_SHOWN: usize = 20;
/// A share of fewer misses is taken of this many, so that single ones push out no heavy group.
const FEW_MISSES: u64 = 100;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::analysis::capacity::tests::row;

    #[test]
    fn a_band_ends_where_the_next_begins() {
        let rows =
            [(255, "good"), (256, "good"), (300, "excluded"), (511, "failed"), (2048, "failed")]
                .map(|(input, verdict)| {
                    row(
                        0.0,
                        json!({"input_tokens": input, "verdict": verdict, "ttft_seconds": input}),
                    )
                });
        let figures = |it: &Band| {
            (it.from..it.until, it.requests, it.misses, it.attainment, it.ttft_seconds.max)
        };
        assert_eq!(
            Band::by_input_tokens(&rows).iter().map(figures).collect::<Vec<_>>(),
            [
                (0..256, 1, 0, Some(1.0), Some(255.0)),
                (256..512, 3, 1, Some(0.5), Some(511.0)),
                (2048..4096, 1, 1, Some(0.0), Some(2048.0)),
            ]
        );
    }
}
