//! Finds a hang: a time in which a replica had work, and none of it moved.

use std::collections::BTreeSet;

use super::request::{Request, fill_in_lengths};
use crate::analysis::statistics::{median, percentile};
use crate::meter::record::{Outcome, Verdict};

/// A time in which a replica gave no output and finished nothing.
#[derive(Clone, Copy, Debug)]
pub struct Silence {
    pub start: f64,
    pub seconds: f64,
    /// The requests that sat through it.
    pub open: u64,
    /// It is not certain if unstreamed answers, whose progress cannot be seen, may have filled it.
    pub is_certain: bool,
    /// Whether several streams stopped in it, all the same.
    pub is_likely: bool,
}

impl Silence {
    /// The silence that caught most of an incident's first misses.
    pub fn find(before: &[Request], window: &[Request], misses: &[&Request]) -> Option<Self> {
        let usual = Usual::new(before.iter());
        let mut caught = vec![false; misses.len()];
        let mut longest: Option<Self> = None;
        for instance in BTreeSet::from_iter(misses.iter().map(|miss| miss.ids.instance)) {
            let requests = Vec::from_iter(window.iter().filter(|it| it.ids.instance == instance));
            let mut signs = Vec::from_iter(requests.iter().flat_map(|it| signs_of_life(it)));
            signs.sort_by(f64::total_cmp);
            let starts = [f64::MIN].into_iter().chain(signs.iter().copied());
            let ends = signs.iter().copied().chain([f64::MAX]);
            let own = || misses.iter().enumerate().filter(|(_, it)| it.ids.instance == instance);
            for gap in starts.zip(ends).filter(|(from, until)| until - from >= MIN_SILENCE) {
                if own().filter(|(_, miss)| miss.end() < gap.0).count() >= 10 {
                    // A silence that came after the trouble did not cause it.
                    break;
                }
                let is_caught = |miss: &Request| miss.arrival < gap.1 && miss.end() > gap.0;
                if own().any(|(_, miss)| is_caught(miss))
                    && let Some(silence) = Self::within(gap, &requests, &usual)
                {
                    own().for_each(|(place, miss)| caught[place] |= is_caught(miss));
                    longest = longest.filter(|it| it.seconds > silence.seconds).or(Some(silence));
                }
            }
        }
        longest.filter(|_| 2 * caught.iter().filter(|&&is_caught| is_caught).count() > misses.len())
    }

    /// A certain silence that has yet to end, among the requests of one replica.
    pub fn ongoing(requests: &[Request]) -> Option<Self> {
        let last_sign = requests.iter().flat_map(signs_of_life).fold(f64::MIN, f64::max);
        // A server that refuses connections is down, and one that nobody waits for may be well.
        let last_refusal = requests.iter().filter(|it| it.is_unreachable()).map(Request::end);
        let since = last_refusal.fold(last_sign, f64::max);
        requests.iter().find(|it| it.outcome.is_none() && it.end() >= since + MIN_SILENCE)?;

        let mut waiting = Vec::from_iter(requests.iter().filter(|it| it.end() > since).copied());
        let mut good =
            Vec::from_iter(requests.iter().filter(|it| it.verdict == Verdict::Good).copied());
        fill_in_lengths(&mut good, &mut waiting, 0);
        let silence =
            Self::within((since, f64::MAX), &Vec::from_iter(&waiting), &Usual::new(good.iter()));
        silence.filter(|silence| silence.is_certain)
    }

    /// Looks between two signs of life.
    fn within((from, until): (f64, f64), requests: &[&Request], usual: &Usual) -> Option<Self> {
        // Impatient clients leave before the silence is long, so several of them count as one.
        let overlap = |it: &Request| it.end().min(until) - it.arrival.max(from);
        let patience = (4.0 * usual.wait).clamp(2.0, MIN_SILENCE);
        // One that ended and is no miss may have waited for its own client.
        let has_waited = |it: &&Request| it.outcome.is_none() || it.is_miss() || it.is_completed();
        let open = requests.iter().copied().filter(|it| has_waited(it) && !it.is_excused);
        let open = Vec::from_iter(open.filter(|it| overlap(it) >= patience));
        if open.iter().map(|it| overlap(it).min(MIN_SILENCE)).sum::<f64>() < 3.0 * MIN_SILENCE {
            return None;
        }
        let end = open.iter().map(|request| request.end()).fold(from, f64::max).min(until);
        let start = open.first()?.arrival.max(from);

        // A stream that flowed for a part of the time shows that the silence was shorter.
        let has_begun = |request: &&&Request| request.first_output().is_some_and(|at| at <= from);
        let stops =
            open.iter().filter(has_begun).map(|it| it.end().min(end) - f64::from(it.max_gap));
        let start = stops.clone().fold(start, f64::max);
        let seconds = end - start;
        // Those that were there at its start may have been at work in it.
        let first =
            || open.iter().enumerate().filter(|&(place, it)| place < 3 || it.arrival < start + 1.0);
        let first = || first().map(|(_, request)| *request);
        let prefill =
            first().filter(|it| !has_begun(&it)).map(|it| usual.prefill(it)).fold(0.0, f64::max);
        if seconds < MIN_SILENCE.max(4.0 * prefill).max(4.0 * usual.wait) {
            return None;
        }
        let unseen = first().filter(|it| !it.streamed && usual.longest_run(it) > seconds / 2.0);
        // A hang stops all streams at once, where a full cache puts them aside one by one.
        let last_stop = stops.clone().fold(f64::MIN, f64::max);
        let (unseen, stopped) = (unseen.count(), stops.filter(|&at| at > last_stop - 0.25).count());
        // An overloaded server can spend all its time on requests whose clients are about to leave.
        // So one of them must have been first in line for longer than it needed.
        let mut turn = start;
        let was_passed_over = requests.iter().filter(|it| overlap(it) > 0.0).any(|request| {
            let needed = if request.streamed {
                4.0 * usual.prefill(request)
            } else {
                usual.longest_run(request)
            };
            let first_in_line = request.end().min(end) - turn.max(request.arrival);
            turn = turn.max(request.end());
            first_in_line >= needed.max(patience)
        });
        Some(Self {
            start,
            seconds,
            open: open.len() as u64,
            is_certain: stopped > unseen || unseen == 0 && was_passed_over,
            is_likely: stopped >= 2 && until < f64::MAX,
        })
    }
}

/// The moments at which the request shows that its server was at work.
fn signs_of_life(request: &Request) -> impl Iterator<Item = f64> {
    let flowed_to_its_end =
        request.ttft.is_some() && f64::from(request.max_gap) < MIN_SILENCE / 2.0;
    let has_finished = matches!(request.outcome, Some(Outcome::Completed | Outcome::Unreadable));
    let quiet = request.silence.or((has_finished || flowed_to_its_end).then_some(0.0));
    request
        .first_output()
        .into_iter()
        .chain(quiet.map(|seconds| request.end() - f64::from(seconds)))
}

/// How long the healthy server took.
struct Usual {
    /// A long wait for an output, such as that of a model that thinks in silence.
    wait: f64,
    per_prompt_token: f64,
    per_output_token: f64,
}

impl Usual {
    fn new<'a>(healthy: impl Iterator<Item = &'a Request> + Clone) -> Self {
        let done = || healthy.clone().filter(|request| request.is_completed());
        let wait = |it: &Request| match it.ttft {
            Some(ttft) => Some(ttft.max(it.max_gap).into()),
            None => (it.output == 0.0).then_some(it.elapsed.into()),
        };
        let long = percentile(90.0, done().map(Request::fresh)).unwrap_or_default().max(1.0);
        let prefills = done().filter(|request| request.fresh() >= long);
        let prefills = prefills.filter_map(|it| {
            Some(f64::from(it.ttft.or((it.output == 0.0).then_some(it.elapsed))?) / it.fresh())
        });
        let steps = done().filter(|request| request.output > 0.0);
        let unknown = if done().next().is_none() { UNKNOWN_WAIT } else { 0.0 };
        Self {
            wait: percentile(95.0, done().filter_map(wait)).unwrap_or(unknown),
            per_prompt_token: median(prefills).unwrap_or_default(),
            per_output_token: median(steps.map(|it| f64::from(it.elapsed / it.output)))
                .unwrap_or(1.0),
        }
    }

    fn prefill(&self, request: &Request) -> f64 {
        self.per_prompt_token * request.fresh()
    }

    /// The time in which a working server would surely finish this request, once it had begun.
    fn longest_run(&self, request: &Request) -> f64 {
        let decode =
            request.max_output.map_or(f64::MAX, |it| f64::from(it) * self.per_output_token);
        3.0 * (self.prefill(request) + decode)
    }
}

/// The shortest silence that can be a hang, in seconds.
pub const MIN_SILENCE: f64 = 8.0;
/// A server that was never seen healthy may be loading its model.
const UNKNOWN_WAIT: f64 = 15.0;
