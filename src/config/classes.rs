//! Reads `[[slo]]`, and applies the `--slo-*` flags to the default class.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::flags::SloFlags;
use super::labels::LabelConfig;
use super::source::{Document, Error, Location};
use super::upstream::Upstream;
use super::values::{self, Header, Limit, List, Name, Pattern, Size, Word, from_text};
use crate::meter::record::Operation;
use crate::meter::slo::{Class, Classes, Match, Objectives, Patterns, Preset};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClassTable {
    name: Spanned<Name>,
    r#match: Option<Spanned<MatchTable>>,
    preset: Option<Word<Preset>>,
    ttft: Option<Spanned<Objective>>,
    ttft_per_1k_input_tokens: Option<Spanned<Objective>>,
    tpot: Option<Spanned<Objective>>,
    max_gap: Option<Spanned<Objective>>,
    e2e: Option<Spanned<Objective>>,
    target: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MatchTable {
    model: Option<List<Pattern>>,
    operation: Option<List<Word<Operation>>>,
    upstream: Option<Spanned<List<Name>>>,
    header: BTreeMap<Spanned<String>, List<Name>>,
    label: BTreeMap<Spanned<String>, List<Name>>,
    stream: Option<bool>,
    min_body_size: Option<Size>,
}

/// What the rest of the file defines, and a class may therefore name.
#[derive(Clone, Copy)]
pub(super) struct Defined<'a> {
    pub(super) upstreams: &'a [Upstream],
    pub(super) labels: &'a LabelConfig,
}

/// Without `defined`, a class may name any upstream and any label.
pub(super) fn read_all(
    tables: Vec<ClassTable>,
    flags: &SloFlags,
    defined: Option<Defined<'_>>,
    document: &Document<'_>,
    warnings: &mut Vec<Error>,
) -> Result<Classes, Error> {
    let mut default = (Stated { preset: Some(Preset::MlperfServer), ..Stated::default() }, None);
    let mut listed: Vec<Class> = Vec::new();
    for table in tables {
        let location = document.locate(&table.name);
        let stated = Stated::read(&table, document, warnings);
        let Name(name) = table.name.into_inner();
        let is_default = name == Class::DEFAULT_NAME;
        if listed.iter().any(|class| *class.name == name) || (is_default && default.1.is_some()) {
            return Err(location.error(format!("{name:?} is taken; choose another name")));
        }
        if is_default {
            if let Some(conditions) = &table.r#match {
                let problem = "the default class takes what matches no other; \
                               remove this line, or give the class another name";
                return Err(document.locate(conditions).error(problem));
            }
            default = (stated, Some(location));
            continue;
        }
        let conditions = table.r#match.map(Spanned::into_inner).unwrap_or_default();
        let class = stated.class(&name, conditions.read(defined, document)?);
        warnings.extend(doubts(&class, &stated, &listed).map(|doubt| location.error(doubt)));
        listed.push(class);
    }
    let stated = default.0.with_flags(flags, warnings);
    let class = stated.class(Class::DEFAULT_NAME, Match::default());
    if let Some(location) = default.1 {
        warnings.extend(doubts(&class, &stated, &listed).map(|doubt| location.error(doubt)));
    }
    Ok(Classes::new(listed, class))
}

/// What is valid about a class, but hardly meant. The classes `earlier` are tried first.
fn doubts(class: &Class, stated: &Stated, earlier: &[Class]) -> impl Iterator<Item = String> {
    let shadow = earlier.iter().find(|earlier| covers(&earlier.matches, &class.matches));
    let is_idle = stated.preset.is_none() && class.objectives == Objectives::default();
    let idle = is_idle.then(|| {
        format!(
            "{:?} has no objective, so every request that completes is good; \
             add one such as ttft = \"2s\", or preset = \"offline\" if that is meant",
            class.name
        )
    });
    shadow.map(|earlier| values::shadowed(&class.name, &earlier.name)).into_iter().chain(idle)
}

/// Whether each condition of `earlier` follows from one of `later`.
fn covers(earlier: &Match, later: &Match) -> bool {
    fn includes<T: PartialEq>(wide: &Option<Vec<T>>, narrow: &Option<Vec<T>>) -> bool {
        let Some(wide) = wide else { return true };
        narrow.as_ref().is_some_and(|narrow| narrow.iter().all(|item| wide.contains(item)))
    }
    let each_covers = |wide: &[(String, Patterns)], narrow: &[(String, Patterns)]| {
        wide.iter().all(|(name, wide)| {
            narrow.iter().any(|(key, it)| key == name && values::covers(Some(wide), Some(it)))
        })
    };
    values::covers(earlier.model.as_ref(), later.model.as_ref())
        && includes(&earlier.operations, &later.operations)
        && includes(&earlier.upstreams, &later.upstreams)
        && each_covers(&earlier.headers, &later.headers)
        && each_covers(&earlier.labels, &later.labels)
        && earlier.stream.is_none_or(|stream| later.stream == Some(stream))
        && earlier.min_body_size <= later.min_body_size
}

impl MatchTable {
    fn read(self, defined: Option<Defined<'_>>, document: &Document<'_>) -> Result<Match, Error> {
        if let Some(defined) = defined {
            self.check_names(defined, document)?;
        }
        let mut headers = Vec::new();
        for (name, patterns) in self.header {
            let invalid = |problem| document.locate(&name).error(problem);
            let Header(name) = name.get_ref().parse().map_err(invalid)?;
            headers.push((name.to_string(), patterns.into()));
        }
        let upstreams = self.upstream.map(Spanned::into_inner);
        Ok(Match {
            model: self.model.map(Patterns::from),
            operations: self.operation.map(|List(all)| all.iter().map(|word| word.0).collect()),
            upstreams: upstreams.map(|List(all)| all.into_iter().map(|name| name.0).collect()),
            headers,
            labels: self.label.into_iter().map(|(key, it)| (key.into_inner(), it.into())).collect(),
            stream: self.stream,
            min_body_size: self.min_body_size.map_or(0, |Size(size)| size),
        })
    }

    fn check_names(&self, defined: Defined<'_>, document: &Document<'_>) -> Result<(), Error> {
        if let Some(list) = &self.upstream {
            let names: Vec<&str> = defined.upstreams.iter().map(|it| &*it.name).collect();
            for Name(name) in &list.get_ref().0 {
                values::one_of(name, &names).map_err(|it| document.locate(list).error(it))?;
            }
        }
        let names: Vec<&str> = defined.labels.names().map(|name| &**name).collect();
        for (name, List(patterns)) in &self.label {
            let error = |problem: &str| document.locate(name).error(problem);
            if names.is_empty() {
                return Err(error("no label has this name; define it in [labels]"));
            }
            let index = values::one_of(name.get_ref(), &names).map_err(|it| error(&it))?;
            let form = &defined.labels.custom[index].form;
            if patterns.iter().any(|Name(it)| !it.contains(['*', '?']) && !form.can_show(it)) {
                return Err(error(
                    "this label is hashed, so it never has this value; write the name that \
                     `names` gives, or the 12 hex digits of the hash, or give the label \
                     `plain = true` if it is no secret",
                ));
            }
        }
        Ok(())
    }
}

/// What a class states itself. Its preset fills in the objectives that are `None`.
#[derive(Default)]
struct Stated {
    preset: Option<Preset>,
    ttft: Option<Objective>,
    ttft_per_1k_input_tokens: Option<Objective>,
    tpot: Option<Objective>,
    max_gap: Option<Objective>,
    e2e: Option<Objective>,
    target: Option<f64>,
}

impl Stated {
    fn read(table: &ClassTable, document: &Document<'_>, warnings: &mut Vec<Error>) -> Self {
        let mut read = |objective: &Option<Spanned<Objective>>, most_minutes| {
            let objective = objective.as_ref()?;
            let doubt = objective.get_ref().doubt(most_minutes);
            warnings.extend(doubt.map(|doubt| document.locate(objective).error(doubt)));
            Some(*objective.get_ref())
        };
        Self {
            preset: table.preset.map(|Word(preset)| preset),
            ttft: read(&table.ttft, MOST_MINUTES_OF_SILENCE),
            ttft_per_1k_input_tokens: read(&table.ttft_per_1k_input_tokens, 4.0),
            tpot: read(&table.tpot, 0.0),
            max_gap: read(&table.max_gap, MOST_MINUTES_OF_SILENCE),
            e2e: read(&table.e2e, f64::INFINITY),
            target: table.target.map(|Target(share)| share),
        }
    }

    /// `--slo-preset` replaces all of the file's objectives, but not its target.
    fn with_flags(self, flags: &SloFlags, warnings: &mut Vec<Error>) -> Self {
        for (flag, objective, most_minutes) in [
            ("--slo-ttft", flags.slo_ttft, MOST_MINUTES_OF_SILENCE),
            ("--slo-tpot", flags.slo_tpot, 0.0),
        ] {
            let doubt = objective.and_then(|objective| objective.doubt(most_minutes));
            warnings.extend(doubt.map(|doubt| Location::flag(flag).error(doubt)));
        }
        let stated = match flags.slo_preset {
            Some(preset) => Self { preset: Some(preset), target: self.target, ..Self::default() },
            None => self,
        };
        Self {
            ttft: flags.slo_ttft.or(stated.ttft),
            tpot: flags.slo_tpot.or(stated.tpot),
            target: flags.slo_target.or(stated.target),
            ..stated
        }
    }

    fn class(&self, name: &str, matches: Match) -> Class {
        let preset = self.preset.map(Preset::objectives).unwrap_or_default();
        let tpot = Objective::over(self.tpot, preset.tpot);
        let objectives = Objectives {
            ttft: Objective::over(self.ttft, preset.ttft),
            ttft_per_1k_input_tokens: Objective::over(self.ttft_per_1k_input_tokens, None),
            tpot,
            max_gap: Objective::over(self.max_gap, tpot.map(|_| Objectives::DEFAULT_MAX_GAP)),
            e2e: Objective::over(self.e2e, None),
        };
        let target = self.target.unwrap_or(Class::DEFAULT_TARGET);
        Class { name: name.into(), matches, objectives, target }
    }
}

/// An objective's limit as it was written.
#[derive(Clone, Copy, Debug)]
pub struct Objective {
    limit: Limit,
    /// Its number, if its unit is a bare `m`. That means minutes, but may be a slip for `ms`.
    minutes: Option<f64>,
}

impl Objective {
    pub(super) fn over(stated: Option<Self>, other: Option<Duration>) -> Option<Duration> {
        stated.map_or(other, |stated| stated.limit.into())
    }

    fn doubt(self, most_minutes: f64) -> Option<String> {
        let n = self.minutes.filter(|&minutes| minutes > most_minutes)?;
        Some(format!("\"{n}m\" is in minutes; write \"{n}ms\", or \"{n}min\" if that is meant"))
    }
}

impl FromStr for Objective {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().strip_suffix(['m', 'M']);
        Ok(Self { limit: text.parse()?, minutes: number.and_then(|it| it.trim().parse().ok()) })
    }
}

from_text!(Objective);

/// The share of requests that should be good.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Target(pub(super) f64);

impl TryFrom<f64> for Target {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        if share > 0.0 && share < 1.0 {
            Ok(Self(share))
        } else if share == 1.0 {
            Err("a target of 1 leaves no error budget; write one such as 0.999".into())
        } else {
            Err(format!("{share} is not between 0 and 1; write 99% as 0.99"))
        }
    }
}

const MOST_MINUTES_OF_SILENCE: f64 = 30.0;
