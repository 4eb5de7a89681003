//! Runs the diagnosis of each upstream, from the requests that ended and those that are open.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::Serialize;

use crate::analysis::diagnosis::{Incident, Request, Watch};
use crate::analysis::row::{NameIds, Profile};
use crate::config::Config;
use crate::export::Brief;
use crate::export::metrics::{IncidentLabels, Metrics};
use crate::meter::record::{Phase, Seconds, Verdict};
use crate::meter::slo::Class;
use crate::proxy::observe::OpenRequest;

/// Keeps a [`Watch`] for each upstream that has had a request.
pub struct Diagnoser {
    origin: Instant,
    upstreams: BTreeMap<Arc<str>, Upstream>,
}

#[derive(Default)]
struct Upstream {
    watch: Watch,
    last_trouble: Option<Instant>,
    last_refusal: Option<(Instant, u16)>,
    last_estimate: Option<Instant>,
    last_completion: Option<Instant>,
    last_cached_count: Option<Instant>,
}

/// What is the matter with each upstream. Serialized, it is `/api/diagnosis`.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub upstreams: Vec<Health>,
}

#[derive(Debug, Default, Serialize)]
pub struct Health {
    pub name: Arc<str>,
    pub incident: Option<Incident>,
    #[serde(skip)]
    pub is_hung: bool,
    /// The status of the latest client's error, within the last minute.
    #[serde(skip)]
    pub refusal: Option<u16>,
    #[serde(skip)]
    pub has_estimates: bool,
    #[serde(skip)]
    pub lacks_cached_counts: bool,
}

impl Diagnoser {
    pub fn new(origin: Instant) -> Self {
        Self { origin, upstreams: BTreeMap::new() }
    }

    pub fn add(&mut self, ended: Vec<Brief>, now: Instant) {
        let default = Arc::from(Class::DEFAULT_NAME);
        for Brief { sender, arrival, request, refusal, is_estimated } in ended {
            let arrival = self.seconds(arrival);
            let upstream = self.upstreams.entry(sender.upstream.clone()).or_default();
            let class = sender.class.as_ref().unwrap_or(&default);
            upstream.watch.add(Request { arrival, ..request }, class, &sender.profile);
            for (last, has_happened) in [
                (&mut upstream.last_trouble, request.verdict.is_miss() || refusal.is_some()),
                (&mut upstream.last_estimate, is_estimated),
                (&mut upstream.last_completion, request.is_completed() && request.output > 0.0),
                (&mut upstream.last_cached_count, request.cached.is_some()),
            ] {
                *last = has_happened.then_some(now).or(*last);
            }
            upstream.last_refusal = refusal.map(|status| (now, status)).or(upstream.last_refusal);
        }
    }

    /// Whether any upstream is worth a look. Only then are the open requests needed.
    ///
    /// `troubled` has those whose open requests have missed, or are silent.
    pub fn is_needed(&mut self, troubled: Vec<Arc<str>>, now: Instant) -> bool {
        for name in troubled {
            self.upstreams.entry(name).or_default().last_trouble = Some(now);
        }
        self.upstreams.values().any(|upstream| is_within(MINUTE, upstream.last_trouble, now))
    }

    pub fn diagnose(
        &mut self,
        open: &[OpenRequest],
        config: &Config,
        now: Instant,
        wall: Timestamp,
    ) -> Diagnosis {
        let seconds = self.seconds(now);
        let target = |name: &str| {
            let class = config.classes.iter().find(|class| *class.name == *name);
            class.map_or(Class::DEFAULT_TARGET, |class| class.target)
        };
        self.upstreams.retain(|name, _| config.upstreams.iter().any(|it| it.name == *name));
        let health = |name: &Arc<str>| {
            let Some(upstream) = self.upstreams.get_mut(name) else {
                return Health { name: name.clone(), ..Health::default() };
            };
            if is_within(MINUTE, upstream.last_trouble, now) {
                let own = open.iter().filter(|request| request.upstream == *name);
                let own = own.map(|it| (ending_now(it, seconds), &it.slo, profile(it)));
                upstream.watch.look(own, target, (seconds, wall));
            } else {
                upstream.watch.rest();
            }
            // These go by the last traffic, so that they do not come and go with it.
            let lately =
                |last| upstream.last_completion.is_some_and(|at| is_within(MINUTE, last, at));
            Health {
                name: name.clone(),
                incident: upstream.watch.incident().cloned(),
                is_hung: upstream.watch.is_hung(),
                refusal: (upstream.last_refusal)
                    .and_then(|(at, status)| is_within(MINUTE, Some(at), now).then_some(status)),
                has_estimates: lately(upstream.last_estimate)
                    || is_within(MINUTE, upstream.last_estimate, now),
                // Some servers give the count only when it is not zero.
                lacks_cached_counts: upstream.last_completion.is_some()
                    && !is_within(
                        60 * MINUTE,
                        upstream.last_cached_count,
                        upstream.last_completion.unwrap_or(now),
                    ),
            }
        };
        Diagnosis { upstreams: config.upstreams.iter().map(|it| &it.name).map(health).collect() }
    }

    fn seconds(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.origin).as_secs_f64()
    }
}

impl Diagnosis {
    pub fn healthy(config: &Config) -> Self {
        let health = |name: &Arc<str>| Health { name: name.clone(), ..Health::default() };
        Self { upstreams: config.upstreams.iter().map(|it| health(&it.name)).collect() }
    }

    pub fn publish(&self, metrics: &Metrics) {
        for Health { name, incident, .. } in &self.upstreams {
            let labels = incident.as_ref().map(|incident| IncidentLabels {
                cause: incident.cause.into(),
                culprit: incident.culprit.as_ref().map(|culprit| {
                    // The other metrics have this word for a label that is absent.
                    let value = culprit.value.as_deref().unwrap_or("unknown");
                    (culprit.label.as_str().into(), value.into())
                }),
            });
            metrics.set_incident(name, labels);
        }
    }
}

fn ending_now(request: &OpenRequest, now: f64) -> Request {
    // Until the first output, the silence is the age less the wait for the upload.
    let Seconds(age) =
        if request.ttft.is_some() { request.age_seconds } else { request.silence_seconds };
    let silence = (request.phase == Phase::Streaming).then_some(request.silence_seconds.0);
    Request {
        arrival: now - age.as_secs_f64(),
        elapsed: age.as_secs_f32(),
        ttft: request.ttft.map(|ttft| ttft.as_secs_f32()),
        max_gap: request.max_gap.max(silence.unwrap_or_default()).as_secs_f32(),
        silence: silence.map(|silence| silence.as_secs_f32()),
        bytes: Some(request.request_bytes as f32),
        in_flight: None,
        input: 0.0,
        cached: None,
        output: request.output_tokens as f32,
        answer: request.output_tokens as f32,
        max_output: match request.operation.generates() {
            true => request.max_output.map(|tokens| tokens as f32),
            false => Some(0.0),
        },
        streamed: request.phase != Phase::Unstreamed,
        is_excused: request.is_excused,
        outcome: None,
        verdict: request.verdict.unwrap_or(Verdict::Excluded),
        ids: NameIds::default(),
        sender: 0,
    }
}

fn profile(request: &OpenRequest) -> Profile {
    let labels =
        request.labels.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
    Profile {
        model: Some(request.model.clone()).filter(|model| model != "unknown"),
        labels: labels.collect(),
        engine_version: None,
    }
}

fn is_within(time: Duration, last: Option<Instant>, now: Instant) -> bool {
    last.is_some_and(|last| now.saturating_duration_since(last) <= time)
}

pub const INTERVAL: Duration = Duration::from_secs(2);
/// A look takes the oldest of the open requests, up to this many.
pub const MAX_OPEN: usize = 4096;
const MINUTE: Duration = Duration::from_secs(60);
