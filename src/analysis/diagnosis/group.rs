//! Groups of requests that could be to blame.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::AddAssign;

use serde::Serialize;

use super::{Names, Request};
use crate::analysis::row::Profile;
use crate::analysis::statistics::g_statistic;

/// The requests that have one value of a label, of `model` or of `instance`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Culprit {
    pub label: String,
    /// `None` for the requests that lack the label.
    pub value: Option<String>,
}

impl Culprit {
    /// Whether a request with this model and these labels is one of the group's.
    pub(super) fn sends(&self, profile: &Profile) -> bool {
        let own = profile.labels.iter().find(|(name, _)| **name == *self.label);
        let value = if self.label == "model" {
            profile.model.as_ref()
        } else {
            own.map(|(_, value)| value)
        };
        value == self.value.as_ref()
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(out, "{} {value}", self.label),
            None => write!(out, "clients with no {}", self.label),
        }
    }
}

/// The ways in which requests are grouped.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    names: Names<'a>,
    by_instance: bool,
    by_sender: bool,
}

impl<'a> Groups<'a> {
    pub fn all(names: Names<'a>) -> Self {
        Self { names, by_instance: true, by_sender: true }
    }

    pub fn instances(names: Names<'a>) -> Self {
        Self { by_sender: false, ..Self::all(names) }
    }

    /// By the model and by each label.
    pub fn senders(names: Names<'a>) -> Self {
        Self { by_instance: false, ..Self::all(names) }
    }

    /// The smallest group that has nearly all the bad requests, at many times the others' rate.
    pub fn standing_out(
        self,
        requests: &[Request],
        is_bad: impl Fn(&Request) -> bool,
    ) -> Option<Culprit> {
        let counts =
            |request: &Request| Counts { all: 1.0, bad: f64::from(u8::from(is_bad(request))) };
        let (groups, total) = self.sum(requests.iter().map(|request| (request, counts(request))));
        let standing_out = groups.into_iter().filter(|(_, own)| own.stands_out(&total));
        standing_out.min_by(|a, b| a.1.all.total_cmp(&b.1.all)).map(|(group, _)| group)
    }

    /// Sums a figure of each request, for each group and in all.
    pub fn sum<'r, T: Copy + Default + AddAssign>(
        self,
        figures: impl Iterator<Item = (&'r Request, T)>,
    ) -> (BTreeMap<Culprit, T>, T) {
        let (mut instances, mut profiles) = (BTreeMap::<u16, T>::new(), BTreeMap::<u16, T>::new());
        let mut total = T::default();
        for (request, figure) in figures {
            total += figure;
            if self.by_instance {
                *instances.entry(request.ids.instance).or_default() += figure;
            }
            if self.by_sender {
                *profiles.entry(request.ids.profile).or_default() += figure;
            }
        }

        let mut groups = BTreeMap::<Culprit, T>::new();
        let mut add = |label: &str, value: Option<&String>, figure| {
            let group = Culprit { label: label.into(), value: value.cloned() };
            *groups.entry(group).or_default() += figure;
        };
        for (id, figure) in instances {
            add("instance", Some(&self.names.instances[usize::from(id)]), figure);
        }
        // A profile without a model also stands for those that a full table had no room for.
        let profiles =
            profiles.iter().map(|(&id, &figure)| (&self.names.profiles[usize::from(id)], figure));
        let profiles = profiles.filter(|(it, _)| it.model.is_some() || !it.labels.is_empty());
        let labels = profiles.clone().flat_map(|(profile, _)| &profile.labels);
        let labels = BTreeSet::from_iter(labels.map(|(label, _)| &**label));
        for (profile, figure) in profiles {
            if profile.model.is_some() {
                add("model", profile.model.as_ref(), figure);
            }
            for &label in &labels {
                let own = profile.labels.iter().find(|(name, _)| **name == *label);
                add(label, own.map(|(_, value)| value), figure);
            }
        }
        (groups, total)
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    all: f64,
    bad: f64,
}

impl Counts {
    fn stands_out(&self, total: &Self) -> bool {
        let others = Self { all: total.all - self.all, bad: total.bad - self.bad };
        if others.all < 10.0 || self.bad < 0.8 * total.bad {
            return false;
        }
        // Chance reaches 16 in one of 15,000 cases.
        let surprise = g_statistic([(self.bad, self.all), (others.bad, others.all)]);
        self.bad / self.all >= 5.0 * others.bad / others.all && surprise >= 16.0
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.all += other.all;
        self.bad += other.bad;
    }
}
