//! The causes of an incident, and their words.

use serde::Serialize;
use strum::IntoStaticStr;

use super::Culprit;
use super::silence::Silence;
use crate::base::text::{count, duration, number, percent};

/// Why an upstream missed its targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Down,
    Errors,
    ClientErrors,
    Hang,
    SlowerServer,
    MoreRequests,
    LongerPrompts,
    LongerAnswers,
    CacheMisses,
    Imbalance,
    NeverHeld,
    Unknown,
}

impl Cause {
    pub fn headline(self) -> &'static str {
        match self {
            Self::Down => "The server is down",
            Self::Errors => "The server fails requests",
            Self::ClientErrors => "Clients' requests are turned away",
            Self::Hang => "The server hangs",
            Self::SlowerServer => "The server is slower",
            Self::MoreRequests => "More requests",
            Self::LongerPrompts => "Longer prompts",
            Self::LongerAnswers => "Longer answers",
            Self::CacheMisses => "The prefix cache misses",
            Self::Imbalance => "One replica gets too much",
            Self::NeverHeld => "The target never held",
            Self::Unknown => "The cause is not known",
        }
    }

    /// What the operator can do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Down => "Check that the server runs, and that the tap has its address.",
            Self::Errors => "Read the server's log. If a release came just before, roll it back.",
            Self::ClientErrors => {
                "Look at their statuses: an expired key gives 401, and a renamed model 404."
            }
            Self::Hang => "Restart the engine. More replicas or other objectives will not help.",
            Self::SlowerServer => {
                "Roll back what changed on the server, or look for a throttled or shared GPU."
            }
            Self::MoreRequests => "Limit the sender's rate at the gateway, or add replicas.",
            Self::LongerPrompts => {
                "Limit the prompts' length, give long ones their own replicas, or add replicas."
            }
            Self::LongerAnswers => "Limit the answers with max_tokens, or add replicas.",
            Self::CacheMisses => {
                "Look for a changed start of the prompts, or for routing that ignores the prefix."
            }
            Self::Imbalance => "Look at the load balancer, its weights and its sticky sessions.",
            Self::NeverHeld => {
                "If requests miss at a low load too, the objectives are too tight for this server. \
                 Otherwise add replicas."
            }
            Self::Unknown => "Start from the missed requests, and from what changed at that time.",
        }
    }

    /// Whether the server was at fault, so that these requests say nothing of what it can do.
    pub fn is_outage(self) -> bool {
        matches!(self, Self::Down | Self::Errors | Self::Hang)
    }
}

/// A cause, with the figures that show it.
#[derive(Debug)]
pub enum Evidence {
    Down(Change),
    Errors(Change),
    ClientErrors(Change),
    Shutdown(Change),
    Hang(Silence),
    SlowerServer {
        factor: f64,
        tpot: Change,
        is_cache_reported: bool,
    },
    GiantPrompts {
        start: f64,
        count: u64,
        tokens: Change,
    },
    /// With a `rival`, two things grew about alike, and neither is the cause.
    Load {
        main: (Factor, Change),
        rival: Option<(Factor, Change)>,
    },
    Imbalance(Change),
    NeverHeld,
    Unknown {
        is_refused: bool,
        replicas: Change,
    },
}

/// A way in which load can grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Rate,
    Prompt,
    Cache,
    Answer,
}

/// A figure in the healthy time, if there was one, and during the incident.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub before: Option<f64>,
    pub during: f64,
}

impl Change {
    pub fn to(self, during: f64) -> Self {
        Self { during, ..self }
    }

    pub fn ratio(self) -> f64 {
        self.during / self.before.unwrap_or_default()
    }
}

/// Which healthy requests an incident is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Baseline {
    Before,
    After,
    OtherReplicas,
}

/// What an explanation says beside its evidence.
pub struct Context<'a> {
    pub culprit: Option<&'a Culprit>,
    pub missed: Change,
    pub baseline: Baseline,
    /// The engine's earlier and later version.
    pub versions: Option<[&'a str; 2]>,
}

impl Evidence {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Down(_) => Cause::Down,
            Self::Errors(_) => Cause::Errors,
            Self::ClientErrors(_) => Cause::ClientErrors,
            Self::Hang(_) => Cause::Hang,
            Self::SlowerServer { .. } => Cause::SlowerServer,
            Self::GiantPrompts { .. } => Cause::LongerPrompts,
            Self::Load { main: (factor, _), rival: None } => match factor {
                Factor::Rate => Cause::MoreRequests,
                Factor::Prompt => Cause::LongerPrompts,
                Factor::Cache => Cause::CacheMisses,
                Factor::Answer => Cause::LongerAnswers,
            },
            Self::Imbalance(_) => Cause::Imbalance,
            Self::NeverHeld => Cause::NeverHeld,
            Self::Shutdown(_) | Self::Load { .. } | Self::Unknown { .. } => Cause::Unknown,
        }
    }

    /// One sentence.
    pub fn explanation(&self, context: &Context<'_>) -> String {
        let when = match context.baseline {
            Baseline::Before => "before",
            Baseline::After => "afterwards",
            Baseline::OtherReplicas => "on the other replicas",
        };
        let against = |change: &Change, show: fn(f64) -> String| match change.before {
            Some(before) => format!(", against {} {when}", show(before)),
            None => String::new(),
        };
        let of_all = |share: &Change, what: &str| {
            let whose = context.culprit.map(|it| format!(", nearly all of them {}", whose(it)));
            let (during, usual) = (percent(share.during), against(share, percent));
            format!("{during} of the requests {what}{usual}{}", whose.unwrap_or_default())
        };
        let culprit_or = |others: &str| context.culprit.map_or(others.into(), Culprit::to_string);
        let grew = |(factor, change): &(Factor, Change)| match factor {
            Factor::Rate => {
                format!("{} requests/s{}", number(change.during), against(change, number))
            }
            Factor::Prompt => {
                format!("prompts of {} tokens{}", tokens(change.during), against(change, tokens))
            }
            Factor::Cache => format!(
                "{} of the prompts cached{}",
                percent(change.during),
                against(change, percent)
            ),
            Factor::Answer => {
                format!("answers of {} tokens{}", tokens(change.during), against(change, tokens))
            }
        };
        let missed = |what: &str| {
            let Context { missed, .. } = context;
            format!("{} of the requests {what}{}", percent(missed.during), against(missed, percent))
        };

        let mut sentence = match self {
            Self::Down(share) => of_all(share, "could not reach the server"),
            Self::Errors(share) => of_all(share, "failed or broke off"),
            Self::ClientErrors(share) => of_all(share, "were turned away as the client's error"),
            Self::Shutdown(share) => of_all(share, "were cut by the tap's own shutdown"),
            Self::Hang(Silence { seconds, open, .. }) => format!(
                "Nothing came from {} for {} while {} requests were open, and {}",
                culprit_or("the server"),
                duration(*seconds),
                count(*open),
                missed("missed"),
            ),
            Self::SlowerServer { factor, tpot, is_cache_reported } => format!(
                "At equal load, {} took {} times as long for a token, and the median TPOT was {}{}{}",
                culprit_or("the server"),
                number(*factor),
                duration(tpot.during),
                against(tpot, duration),
                if *is_cache_reported { "" } else { NO_CACHED_COUNTS },
            ),
            Self::GiantPrompts { count: giants, tokens: change, .. } => format!(
                "Giant prompts from {} held up the other requests: {} of about {} tokens{}",
                culprit_or("clients"),
                count(*giants),
                tokens(change.during),
                against(change, |longest| format!("{} at most", tokens(longest))),
            ),
            Self::Load { main, rival } => format!(
                "The load from {} grew, with {}{}",
                culprit_or("all clients together"),
                grew(main),
                rival.as_ref().map(|rival| format!(", and {}", grew(rival))).unwrap_or_default(),
            ),
            Self::Imbalance(share) => format!(
                "The balancer gave {} {} of the requests{}",
                culprit_or("one replica"),
                percent(share.during),
                against(share, percent),
            ),
            Self::NeverHeld => format!(
                "{} of the requests missed, and the target never held for long",
                percent(context.missed.during)
            ),
            Self::Unknown { is_refused, replicas } => {
                let missed = of_all(
                    &context.missed,
                    if *is_refused { "missed, mostly as refusals" } else { "missed" },
                );
                match replicas.before.filter(|&before| before > replicas.during) {
                    Some(before) => {
                        format!("{missed}, with {} of {before} replicas at work", replicas.during)
                    }
                    None => format!("{missed}, and no change that the tap can see explains it"),
                }
            }
        };
        if let Some([old, new]) = context.versions {
            sentence += &format!("; the engine went from version {old} to {new}");
        }
        sentence + "."
    }
}

fn whose(culprit: &Culprit) -> String {
    match culprit.label.as_str() {
        "instance" => format!("on {culprit}"),
        "model" => format!("for {culprit}"),
        _ => format!("from {culprit}"),
    }
}

fn tokens(mean: f64) -> String {
    count(mean.round() as u64)
}

const NO_CACHED_COUNTS: &str = " (without cached counts, a lost prefix cache would look alike)";
