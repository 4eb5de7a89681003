//! Follows one upstream as its requests end, in bounded memory, to give its present incident.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;

use super::cause::Evidence;
use super::request::find_senders;
use super::runs::{self, JOIN_SECONDS};
use super::scene::{BEFORE, Scene, count};
use super::silence::Silence;
use super::{Cause, Incident, Names, Request};
use crate::analysis::row::{Micros, NameIds, Profile, Table};

/// Its times are seconds on any steady clock.
pub struct Watch {
    /// In the order in which they ended.
    recent: VecDeque<Request>,
    /// The healthy requests that last left `recent`. They stay while an incident's own leave.
    healthy: VecDeque<Request>,
    classes: Table<Arc<str>>,
    profiles: Table<Profile>,
    last: Option<Latest>,
    is_hung: bool,
}

/// The latest incident, with what `recent` may no longer show of it.
struct Latest {
    incident: Incident,
    from: f64,
    until: f64,
    is_present: bool,
    /// The misses that have left `recent`.
    forgotten: u64,
}

impl Default for Watch {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            healthy: VecDeque::new(),
            classes: Table::new(u16::MAX - 1),
            profiles: Table::new(2 * PROFILES as u16),
            last: None,
            is_hung: false,
        }
    }
}

impl Watch {
    pub fn incident(&self) -> Option<&Incident> {
        self.last.as_ref().filter(|known| known.is_present).map(|known| &known.incident)
    }

    /// Whether the upstream hung at the last look, even if no request had missed yet.
    pub fn is_hung(&self) -> bool {
        self.is_hung
    }

    /// Takes a request that has ended.
    pub fn add(&mut self, request: Request, class: &Arc<str>, profile: &Profile) {
        if self.profiles.values().len() >= PROFILES {
            self.forget_rare_profiles();
        }
        if self.recent.len() == RECENT {
            self.retire_oldest();
        }
        let request = self.named(request, class, profile);
        self.recent.push_back(request);
    }

    /// Diagnoses anew. `now` is the same moment on both clocks, and `target` gives a class's.
    pub fn look<'a>(
        &mut self,
        open: impl Iterator<Item = (Request, &'a Arc<str>, Profile)>,
        target: impl Fn(&str) -> f64,
        now: (f64, Timestamp),
    ) {
        let open = open.map(|(request, class, profile)| self.named(request, class, &profile));
        let mut requests = Vec::from_iter(open);
        requests.extend(self.healthy.iter().chain(&self.recent));
        find_senders(requests.iter_mut(), self.profiles.values());
        requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
        let classes = Vec::from_iter(self.classes.values().iter().map(|it| (&**it, target(it))));
        let names = Names {
            classes: &classes,
            instances: &[String::new()],
            profiles: self.profiles.values(),
        };

        let silence = Silence::ongoing(&requests);
        self.is_hung = silence.is_some();
        match (present(&requests, names, silence, now.0), &mut self.last) {
            (Some(incident), Some(known)) if known.is_present => known.update(incident, now),
            (Some(incident), _) => self.last = Some(Latest::new(incident, now)),
            (None, Some(known)) => known.is_present = false,
            (None, None) => {}
        }
    }

    /// Takes the place of a look while nothing is amiss.
    pub fn rest(&mut self) {
        self.is_hung = false;
        self.last.iter_mut().for_each(|known| known.is_present = false);
    }

    fn named(&mut self, mut request: Request, class: &Arc<str>, profile: &Profile) -> Request {
        let is_same = |ids: &NameIds| {
            self.classes[ids.class] == *class && self.profiles[ids.profile] == *profile
        };
        request.ids =
            self.recent.back().map(|last| last.ids).filter(is_same).unwrap_or_else(|| NameIds {
                class: self.classes.number(class.clone(), || "other".into()),
                profile: self.profiles.number(profile.clone(), Profile::default),
                ..NameIds::default()
            });
        request
    }

    fn retire_oldest(&mut self) {
        let Some(oldest) = self.recent.pop_front() else { return };
        if let Some(known) = self.last.as_mut().filter(|known| oldest.arrival >= known.from) {
            if known.is_present || oldest.arrival <= known.until {
                return known.forgotten += u64::from(oldest.is_miss());
            }
            // The healthy requests must be one unbroken stretch.
            self.healthy.clear();
            self.last = None;
        }
        if self.healthy.len() == BEFORE {
            self.healthy.pop_front();
        }
        self.healthy.push_back(oldest);
    }

    /// Makes room for new senders. The requests of those that go can no longer be blamed.
    fn forget_rare_profiles(&mut self) {
        let mut uses = vec![0; self.profiles.values().len()];
        for request in self.healthy.iter().chain(&self.recent) {
            uses[usize::from(request.ids.profile)] += 1;
        }
        let mut ids = Vec::from_iter(0..uses.len());
        ids.sort_by_key(|&id| Reverse((uses[id], id)));

        let mut profiles = Self::default().profiles;
        let mut renumbered = vec![profiles.number(Profile::default(), Profile::default); ids.len()];
        for &id in &ids[..PROFILES / 2] {
            renumbered[id] = profiles.number(self.profiles.values()[id].clone(), Profile::default);
        }
        for request in self.healthy.iter_mut().chain(&mut self.recent) {
            request.ids.profile = renumbered[usize::from(request.ids.profile)];
        }
        self.profiles = profiles;
    }
}

impl Latest {
    fn new(mut incident: Incident, (steady, wall): (f64, Timestamp)) -> Self {
        let seconds = |time: Timestamp| Micros::from(time).seconds_since(Micros(0));
        let [from, until] = [incident.from, incident.until].map(seconds);
        [incident.from, incident.until] = [from, until].map(|time| {
            let age = ((steady - time) * 1e3) as i64;
            Timestamp::from_millisecond(wall.as_millisecond() - age).unwrap_or(wall)
        });
        Self { incident, from, until, is_present: true, forgotten: 0 }
    }

    fn update(&mut self, incident: Incident, now: (f64, Timestamp)) {
        let Self { incident: new, from, until, .. } = Self::new(incident, now);
        // What showed the cause may have left the memory, and the cause has not gone with it.
        let is_vague =
            |incident: &Incident| matches!(incident.cause, Cause::Unknown | Cause::NeverHeld);
        let known = &mut self.incident;
        if !is_vague(&new) || is_vague(known) || known.cause.is_outage() {
            (known.cause, known.culprit, known.explanation) =
                (new.cause, new.culprit, new.explanation);
        }
        if from < self.from - 1.0 {
            (self.from, known.from) = (from, new.from);
        }
        (self.until, known.until) = (until, new.until);
        known.misses = self.forgotten + new.misses;
        known.classes.extend(new.classes);
    }
}

/// The incident that has yet to end.
fn present(
    requests: &[Request],
    names: Names<'_>,
    silence: Option<Silence>,
    now: f64,
) -> Option<Incident> {
    let runs = runs::find(requests.iter().copied(), names);
    let run = runs.last().filter(|run| run.is_ongoing)?;
    let is_bad = |it: &Request| it.is_miss() || run.has_client_errors && it.is_client_error();
    let newest = |seconds: f64| requests.iter().filter(move |it| it.end() > now - seconds);
    newest(JOIN_SECONDS).find(|request| is_bad(request))?;

    // An overload often ends in a hang or a crash, and that is then what matters.
    let scene = Scene::new(requests, run, &runs, names);
    let ended =
        Vec::from_iter(newest(10.0).filter(|it| it.outcome.is_some() && it.is_load()).copied());
    let unreachable = count(&ended, Request::is_unreachable);
    let (evidence, culprit) = match silence {
        Some(silence) => (Evidence::Hang(silence), None),
        None if unreachable >= 3 && 2 * unreachable > ended.len() => {
            let share =
                scene.share(Request::is_unreachable).to(unreachable as f64 / ended.len() as f64);
            (Evidence::Down(share), None)
        }
        None => match scene.diagnose(run) {
            // The failures are over, so they do not explain the misses that go on.
            (Evidence::Down(_) | Evidence::Errors(_), _)
                if !newest(JOIN_SECONDS).any(|it| it.is_unreachable() || it.is_error()) =>
            {
                (scene.unknown(), None)
            }
            found => found,
        },
    };
    scene.incident(run, &evidence, culprit)
}

/// An incident needs misses in eight seconds, so this is enough for 2,000 requests a second.
const RECENT: usize = 16_384;
const PROFILES: usize = 1024;
