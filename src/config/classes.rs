//! Reads `[[slo]]`, and applies the `--slo-*` flags to the default class.

mod shadowing;

use std::sync::Arc;

use super::error::{Error, Location};
use super::flags::SloFlags;
use super::labels::{self, LabelConfig};
use super::section::Section;
use super::upstream::Upstream;
use super::values::{self, Objective};
use super::{shadow, slips};
use crate::meter::slo::{Class, Classes, Match, Objectives, Patterns, Preset};

/// This is what the rest of the file defines, and a class may therefore name.
#[derive(Clone, Copy)]
pub(super) struct Defined<'a> {
    pub(super) upstreams: &'a [Upstream],
    pub(super) labels: &'a LabelConfig,
}

/// Without `defined`, a class may name any upstream and any label.
pub(super) fn read_all(
    top: &Section<'_>,
    flags: &SloFlags,
    defined: Option<Defined<'_>>,
    warnings: &mut Vec<String>,
) -> Result<Classes, Error> {
    let mut default =
        ClassSettings { preset: Some(Preset::MlperfServer), ..ClassSettings::default() };
    let mut default_location = None;
    let mut listed = Vec::new();
    let mut names = Vec::new();
    for table in top.tables("slo")? {
        let name = table.required("name", "\"chat\"", values::name)?;
        let location = table.location("name");
        if names.contains(&name) {
            return Err(location.error(format!("{name:?} is taken; choose another name")));
        }
        names.push(name.clone());
        let settings = ClassSettings::read(&table, warnings)?;
        if name == Class::DEFAULT_NAME {
            if table.has("match") {
                let problem = "the default class takes what matches no other; \
                               remove this line, or give the class another name";
                return Err(table.location("match").error(problem));
            }
            (default, default_location) = (settings, Some(location));
            continue;
        }
        let class = settings.class(name.into(), read_match(&table.table("match")?, defined)?);
        let doubts = doubts(&class, &settings, &listed, defined);
        warnings.extend(doubts.iter().map(|doubt| location.error(doubt).into()));
        listed.push(class);
    }
    let settings = default.with_flags(flags, warnings);
    let default = settings.class(Class::DEFAULT_NAME.into(), Match::default());
    if let Some(location) = default_location {
        let doubts = doubts(&default, &settings, &listed, defined);
        warnings.extend(doubts.iter().map(|doubt| location.error(doubt).into()));
    }
    Ok(Classes::new(listed, default))
}

/// Says what is valid about a class, but surely not meant. The classes `earlier` are tried first.
fn doubts(
    class: &Class,
    settings: &ClassSettings,
    earlier: &[Class],
    defined: Option<Defined<'_>>,
) -> Vec<String> {
    let mut doubts = Vec::new();
    if let Some(Defined { upstreams, labels }) = defined
        && let Some(takers) = shadowing::takers(&class.matches, earlier, upstreams, labels)
    {
        doubts.push(shadow::warning(&class.name, takers.iter().map(|taker| &*taker.name)));
    }
    for label in defined.iter().flat_map(|defined| &defined.labels.custom) {
        let conditions = class.matches.labels.iter().filter(|(name, _)| **name == *label.name);
        let mut values = conditions.flat_map(|(_, patterns)| &patterns.0).map(ToString::to_string);
        if values.any(|value| !value.contains(['*', '?']) && !label.form.can_show(&value)) {
            // The warning leaves the value out, since it may be the credential itself.
            doubts.push(format!(
                "{:?} matches a value that the label {} never shows; write the name that \
                 `names` gives, or else the 12 hex digits of the hash",
                class.name, label.name
            ));
        }
    }
    if settings.preset.is_none() && class.objectives == Objectives::default() {
        doubts.push(format!(
            "{:?} has no objective, so every request that completes is good; \
             add one such as ttft = \"2s\", or preset = \"offline\" if that is meant",
            class.name
        ));
    }
    doubts
}

/// Warns of an objective in minutes that nobody would wait for, such as "500m".
fn doubt_unit(key: &str, objective: Option<Objective>, at: &Location) -> Option<String> {
    let most_minutes = match key {
        "tpot" => 0.0,
        "ttft_per_1k_input_tokens" => 4.0,
        "ttft" | "max_gap" => 30.0,
        _ => return None,
    };
    let n = objective?.minutes.filter(|&minutes| minutes > most_minutes)?;
    let doubt = format!("\"{n}m\" is in minutes; write \"{n}ms\", or \"{n}min\" if that is meant");
    Some(at.error(doubt).into())
}

fn read_match(table: &Section<'_>, defined: Option<Defined<'_>>) -> Result<Match, Error> {
    let upstream = |name: &str| match defined {
        Some(Defined { upstreams, .. }) => {
            let names: Vec<&str> = upstreams.iter().map(|upstream| &*upstream.name).collect();
            values::one_of(name, &names).map(String::from)
        }
        None => values::name(name),
    };
    Ok(Match {
        model: table.patterns("model")?,
        operations: table.one_or_more("operation", values::variant)?,
        upstreams: table.one_or_more("upstream", upstream)?,
        headers: read_headers(&table.table("header")?)?,
        labels: read_labels(&table.table("label")?, defined.map(|defined| defined.labels))?,
        stream: table.optional_boolean("stream")?,
        min_body_size: table.text("min_body_size", values::size)?.unwrap_or(0),
    })
}

fn read_headers(table: &Section<'_>) -> Result<Vec<(String, Patterns)>, Error> {
    let mut headers = Vec::new();
    for key in table.keys() {
        let name = values::header_name(key).map_err(|problem| table.line_of(key).error(problem))?;
        let location = table.location(key);
        let patterns = match table.patterns(key) {
            // The usual error may quote the value.
            Err(_) if labels::is_credential(key) => {
                return Err(location.error("write text in quotes, on one line, or a list of such"));
            }
            patterns => patterns?,
        };
        headers.extend(patterns.map(|patterns| (name.to_string(), patterns)));
    }
    Ok(headers)
}

fn read_labels(
    table: &Section<'_>,
    defined: Option<&LabelConfig>,
) -> Result<Vec<(String, Patterns)>, Error> {
    let mut labels = Vec::new();
    for name in table.keys() {
        if let Some(defined) = defined {
            let location = table.location(name);
            let names: Vec<&str> = defined.names().map(|name| &**name).collect();
            if names.is_empty() {
                return Err(location.error("no label has this name; define it in [labels]"));
            }
            values::one_of(name, &names).map_err(|problem| location.error(problem))?;
        }
        labels.extend(table.patterns(name)?.map(|patterns| (name.into(), patterns)));
    }
    Ok(labels)
}

/// These are the settings that a class states itself. Its preset fills in those that are `None`.
#[derive(Default)]
struct ClassSettings {
    preset: Option<Preset>,
    ttft: Option<Objective>,
    ttft_per_1k_input_tokens: Option<Objective>,
    tpot: Option<Objective>,
    max_gap: Option<Objective>,
    e2e: Option<Objective>,
    target: Option<f64>,
}

impl ClassSettings {
    fn read(table: &Section<'_>, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let mut read = |key| -> Result<_, Error> {
            let objective = table.text(key, values::objective)?;
            warnings.extend(doubt_unit(key, objective, &table.location(key)));
            Ok(objective)
        };
        Ok(Self {
            preset: table.text("preset", values::variant)?,
            ttft: read("ttft")?,
            ttft_per_1k_input_tokens: read("ttft_per_1k_input_tokens")?,
            tpot: read("tpot")?,
            max_gap: read("max_gap")?,
            e2e: read("e2e")?,
            target: table.number("target", values::target)?,
        })
    }

    /// Applies the flags. `--slo-preset` replaces all of the file's objectives, but not its target.
    fn with_flags(self, flags: &SloFlags, warnings: &mut Vec<String>) -> Self {
        for (key, objective) in [("ttft", flags.slo_ttft), ("tpot", flags.slo_tpot)] {
            let flag = Location::flag(&format!("--slo-{key}"));
            warnings.extend(doubt_unit(key, objective, &flag));
            if objective.is_some_and(|objective| objective.has_thousands_comma) {
                warnings.push(flag.error(slips::THOUSANDS_COMMA).into());
            }
        }
        let settings = match flags.slo_preset {
            Some(preset) => Self { preset: Some(preset), target: self.target, ..Self::default() },
            None => self,
        };
        Self {
            ttft: flags.slo_ttft.or(settings.ttft),
            tpot: flags.slo_tpot.or(settings.tpot),
            target: flags.slo_target.or(settings.target),
            ..settings
        }
    }

    fn class(&self, name: Arc<str>, matches: Match) -> Class {
        let preset = self.preset.map(Preset::objectives).unwrap_or_default();
        let limit = |set: Option<Objective>, default| set.map_or(default, |set| set.limit);
        let tpot = limit(self.tpot, preset.tpot);
        let objectives = Objectives {
            ttft: limit(self.ttft, preset.ttft),
            ttft_per_1k_input_tokens: limit(self.ttft_per_1k_input_tokens, None),
            tpot,
            max_gap: limit(self.max_gap, tpot.map(|_| Objectives::DEFAULT_MAX_GAP)),
            e2e: limit(self.e2e, None),
        };
        Class { name, matches, objectives, target: self.target.unwrap_or(Class::DEFAULT_TARGET) }
    }
}
