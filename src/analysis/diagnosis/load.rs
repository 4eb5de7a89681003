//! Finds whether the load grew, in which way, and whose it was.
//!
//! Only a figure that changed by more than chance counts. So a burst of arrivals does not hide
//! longer answers, and a tenant is not blamed for what all the others did too.

use std::array;
use std::collections::HashMap;
use std::ops::{AddAssign, Sub};

use super::cause::{Change, Evidence, Factor};
use super::group::{Culprit, Groups};
use super::{Names, Request};

/// The stretch with the most load above the usual.
#[derive(Debug)]
pub struct Surge {
    /// Its load over the usual one.
    pub growth: f64,
    pub evidence: Evidence,
    pub culprit: Option<Culprit>,
}

impl Surge {
    /// `prompt_share` is the prompts' part of the server's time, if that is known.
    pub fn find(
        before: &[Request],
        suspects: Suspects<'_>,
        prompt_share: Option<f64>,
        names: Names<'_>,
    ) -> Option<Self> {
        let mut scale = Scale::new(before, prompt_share)?;
        let surge = scale.heaviest_stretch(suspects)?;
        scale.burstiness = scale.burstiness.max(burstiness(surge).min(4.0));
        let seconds = [scale.seconds, span(surge)];
        let usual = Usual::new(before);
        let before = before.iter().map(|it| (it, Pair([usual.sums(it), Sums::default()])));
        let during = surge.iter().map(|it| (it, Pair([Sums::default(), usual.sums(it)])));
        let requests = before.chain(during).filter(|(request, _)| request.is_load());
        let (groups, all) = Groups::senders(names).sum(requests);

        // To name nearly everyone says nothing, unless there is no other way to tell senders apart.
        let mut labels = Vec::from_iter(
            groups.keys().filter(|it| groups[it].requests() < all.requests()).map(|it| &it.label),
        );
        labels.dedup();
        let is_narrow =
            |own: &Pair| labels.len() == 1 || own.0[0].requests < 0.85 * all.0[0].requests;
        let groups = Vec::from_iter(
            groups.iter().filter(|(_, own)| is_narrow(own) && own.requests() < all.requests()),
        );
        let blame = |shift: &dyn Fn(Pair) -> Shift| {
            let culprits = groups.iter().filter_map(|&(group, &own)| {
                let (own, rest) = (shift(own), shift(all - own));
                let (alone, rise) = (own.beyond(&rest), own.rise() + rest.rise().max(0.0));
                // What all senders share is often the slow rise of the day, so it counts for less.
                let is_main = alone.rise() >= (0.6 * (rise - alone.rise())).max(0.75 * MIN_RISE);
                (is_main && rise >= MIN_RISE).then_some((group, alone, rise))
            });
            let (group, mut alone, rise) =
                culprits.min_by(|a, b| a.1.load().total_cmp(&b.1.load()))?;
            let is_own = |it: &&Request| {
                it.is_load() && group.sends(&names.profiles[usize::from(it.ids.profile)])
            };
            alone.rate = while_raised(alone.rate, surge.iter().filter(is_own));
            Some(Self {
                growth: 1.0 + rise,
                evidence: alone.evidence(),
                culprit: Some(group.clone()),
            })
        };
        // Other load can push prefixes out of the cache, so that loss is the last to be blamed.
        let shift = |sums| Shift::new(sums, seconds, scale);
        blame(&|sums| shift(sums).without_cache_loss()).or_else(|| blame(&shift)).or_else(|| {
            let everyone = shift(all);
            // A short healthy time may well have been a quiet one.
            let is_doubtful = everyone.effects()[0].0 == Factor::Rate && all.0[0].requests < 1000.0;
            let least = if is_doubtful { 1.5 * MIN_RISE } else { MIN_RISE };
            let growth = 1.0 + everyone.rise();
            (growth >= 1.0 + least).then(|| Self {
                growth,
                evidence: everyone.evidence(),
                culprit: None,
            })
        })
    }
}

/// The requests among which a surge is sought. They end with the incident.
#[derive(Clone, Copy)]
pub struct Suspects<'a> {
    pub requests: &'a [Request],
    /// Where the incident begins among them.
    pub first_miss: usize,
    /// Load that begins after the first misses, such as retries, is their effect.
    pub latest_start: f64,
}

/// Weighs requests so that the healthy ones average 1.
#[derive(Clone, Copy)]
struct Scale {
    per_fresh: f64,
    per_answer: f64,
    /// The healthy load in a second.
    rate: f64,
    seconds: f64,
    burstiness: f64,
}

impl Scale {
    fn new(before: &[Request], prompt_share: Option<f64>) -> Option<Self> {
        let mut sums = Sums::default();
        before.iter().filter(|it| it.is_load()).for_each(|request| sums += Sums::of(request));
        let seconds = Some(span(before)).filter(|&seconds| seconds > 0.0 && sums.requests > 0.0)?;
        let [fresh, _, answer] = sums.means();
        // Prompts also delay first tokens and answers also hold slots, so neither is negligible.
        let share = if answer > 0.0 { prompt_share.unwrap_or(0.5).clamp(0.3, 0.7) } else { 1.0 };

        Some(Self {
            per_fresh: share / fresh.max(1.0),
            per_answer: (1.0 - share) / answer.max(1.0),
            rate: sums.requests / seconds,
            seconds,
            burstiness: burstiness(before),
        })
    }

    fn load(&self, fresh: f64, answer: f64) -> f64 {
        self.per_fresh * fresh + self.per_answer * answer
    }

    fn heaviest_stretch<'a>(&self, suspects: Suspects<'a>) -> Option<&'a [Request]> {
        let Suspects { requests, first_miss, latest_start } = suspects;
        let length = requests.len() - first_miss;
        let middle = first_miss + length / 2;

        // The excess of a stretch is the difference of two of these sums.
        let (mut load, mut excess) = (0.0, Vec::with_capacity(requests.len()));
        let (mut lowest, mut best) = (0, None::<(f64, usize, usize)>);
        for (end, request) in requests.iter().enumerate() {
            if request.is_load() {
                load += self.load(request.fresh(), request.answer.into());
            }
            excess.push(
                load - (1.0 + MIN_RISE) * self.rate * (request.arrival - requests[0].arrival),
            );
            let Some(start) = end.checked_sub(MIN_SURGE.max(length / 4)) else { continue };
            if start <= middle
                && requests[start].arrival <= latest_start
                && excess[start] < excess[lowest]
            {
                lowest = start;
            }
            let gain = excess[end] - excess[lowest];
            if end >= first_miss && best.is_none_or(|best| gain > best.0) {
                best = Some((gain, lowest + 1, end));
            }
        }
        best.map(|(_, start, end)| &requests[start..=end]).filter(|surge| span(surge) > 0.0)
    }
}

/// How one group's traffic changed.
#[derive(Clone, Copy)]
struct Shift {
    /// In the order of [`Factor`].
    figures: [Figure; 4],
    rate: Change,
    /// The mean prompts, cached tokens included.
    input: Change,
    cached_share: Change,
    scale: Scale,
}

/// A mean before and during the surge.
#[derive(Clone, Copy, Debug)]
struct Figure {
    before: f64,
    during: f64,
    /// The change on a scale on which a few large requests do not drown it.
    shift: f64,
    /// The standard error of `shift`.
    error: f64,
}

impl Shift {
    fn new(Pair([before, during]): Pair, seconds: [f64; 2], scale: Scale) -> Self {
        let rates = [before.requests / seconds[0], during.requests / seconds[1]];
        let load = |[fresh, _, answer]: [f64; 3]| scale.load(fresh, answer);
        let before_load = load(before.tokens) / seconds[0];
        // A sender that is new has no lengths to have changed from.
        let is_new = before.requests < MIN_REQUESTS;
        let during = if during.requests == 0.0 { before } else { during };
        let usual =
            if is_new { during.tokens } else { during.usual }.map(|sum| sum / during.requests);
        let [fresh, cached, answer] = array::from_fn(|at| Figure {
            before: usual[at],
            during: during.means()[at],
            shift: if is_new { 0.0 } else { during.mean_mark(at) },
            error: (before.variance_of_mean_mark(at) + during.variance_of_mean_mark(at))
                .sqrt()
                .hypot(DRIFT / 4.0),
        });

        // The earlier rate is counted in requests of the present mix, so that many small ones weigh
        // little. The square root of a count has a variance of a quarter, however small the count.
        let equivalent = before_load / load(usual).max(1e-9);
        let root = equivalent.max(0.5 / seconds[0]).sqrt();
        // A short healthy time hides its slower swells, so it counts for less.
        let variance = scale.burstiness * (1.5 / seconds[0] + 1.0 / seconds[1]) / 4.0;
        let rate = Figure {
            before: equivalent,
            during: rates[1],
            shift: rates[1].sqrt() / root - 1.0,
            error: (variance.sqrt() / root).hypot(DRIFT / 2.0),
        };
        // Fresh tokens that were cached before are the cache's loss, and the rest are longer prompts.
        let lost = (cached.before - cached.during).min(fresh.during - fresh.before).max(0.0);
        let prompt = Figure { during: fresh.during - lost, ..fresh };
        let loss = Figure { before: 0.0, during: lost, shift: -cached.shift, error: cached.error };
        let input = [fresh.before + cached.before, fresh.during + cached.during];
        Self {
            figures: [rate, prompt, loss, answer],
            rate: Change { before: Some(rates[0]), during: rates[1] },
            input: Change { before: Some(input[0]), during: input[1] },
            cached_share: Change {
                before: Some(cached.before / input[0]),
                during: cached.during / input[1],
            },
            scale,
        }
    }

    fn without_cache_loss(mut self) -> Self {
        self.figures[Factor::Cache as usize].shift = 0.0;
        self
    }

    /// Keeps only the changes that the rest clearly do not share.
    fn beyond(mut self, rest: &Self) -> Self {
        // One of many groups will have a burst, so a rate that has hardly doubled must be surer.
        let rate = &mut self.figures[Factor::Rate as usize];
        if rate.shift < (4.5 * rate.error).min(0.5) {
            rate.shift = 0.0;
        }
        // Shorter requests stay as they are, so that many cheap ones are not priced as usual ones.
        for (own, others) in self.figures.iter_mut().zip(rest.discounted()) {
            if own.shift > 0.0 && others.shift + 2.0 * others.error >= 0.6 * own.shift {
                own.shift = 0.0;
            }
        }
        self
    }

    /// The figures, with a rate in which requests that became shorter count for less.
    fn discounted(&self) -> [Figure; 4] {
        let mut figures = self.figures;
        let mut as_before = figures.map(|figure| figure.before);
        let rate = &mut figures[Factor::Rate as usize];
        as_before[Factor::Rate as usize] = rate.settled();
        let share = (self.load() / self.load_of(as_before)).min(1.0);
        rate.shift = (1.0 + rate.shift) * share.sqrt() - 1.0;
        figures
    }

    /// The load that the figures which truly changed add, as a share of all the usual load.
    fn rise(&self) -> f64 {
        self.load() - self.load_of(self.figures.map(|figure| figure.before))
    }

    fn load(&self) -> f64 {
        self.load_of(self.figures.map(Figure::settled))
    }

    /// The load that putting each figure back would remove, with the greatest first.
    fn effects(&self) -> [(Factor, f64); 4] {
        let mut effects =
            [Factor::Rate, Factor::Prompt, Factor::Cache, Factor::Answer].map(|factor| {
                let mut figures = self.figures.map(Figure::settled);
                figures[factor as usize] = self.figures[factor as usize].before;
                (factor, self.load() - self.load_of(figures))
            });
        effects.sort_by(|a, b| b.1.total_cmp(&a.1));
        effects
    }

    fn load_of(&self, [rate, prompt, loss, answer]: [f64; 4]) -> f64 {
        rate * self.scale.load(prompt + loss, answer) / self.scale.rate
    }

    fn evidence(&self) -> Evidence {
        let change = |factor| {
            let Figure { before, during, .. } = self.figures[factor as usize];
            match factor {
                Factor::Prompt => (factor, self.input),
                Factor::Cache => (factor, self.cached_share),
                Factor::Rate => (factor, self.rate),
                Factor::Answer => (factor, Change { before: Some(before), during }),
            }
        };
        let [first, second, ..] = self.effects();
        Evidence::Load {
            main: change(first.0),
            rival: (first.1 < 1.3 * second.1).then(|| change(second.0)),
        }
    }
}

impl Figure {
    /// The figure during the surge, unless chance explains the difference.
    fn settled(self) -> f64 {
        if self.shift.abs() > 3.5 * self.error { self.during } else { self.before }
    }
}

/// Each sender's healthy requests. A request is compared with its own sender's, so that another
/// mix of senders is not taken for other lengths.
struct Usual {
    senders: HashMap<u16, Sums>,
    all: Sums,
}

impl Usual {
    fn new(before: &[Request]) -> Self {
        let (mut senders, mut all) = (HashMap::<u16, Sums>::new(), Sums::default());
        for request in before.iter().filter(|request| request.is_load()) {
            *senders.entry(request.sender).or_default() += Sums::of(request);
            all += Sums::of(request);
        }
        senders.retain(|_, sums| sums.requests >= MIN_REQUESTS);
        Self { senders, all }
    }

    /// The sums of one request, whose marks are counted from its sender's mean.
    fn sums(&self, request: &Request) -> Sums {
        let (own, usual) =
            (Sums::of(request), self.senders.get(&request.sender).unwrap_or(&self.all));
        let marks = array::from_fn(|at| own.marks[at] - usual.mean_mark(at));
        Sums { usual: usual.means(), marks, squares: marks.map(|mark: f64| mark * mark), ..own }
    }
}

/// The sums before and during the surge.
#[derive(Clone, Copy, Default)]
struct Pair([Sums; 2]);

impl Pair {
    fn requests(&self) -> f64 {
        self.0[0].requests + self.0[1].requests
    }
}

impl AddAssign for Pair {
    fn add_assign(&mut self, other: Self) {
        self.0[0] += other.0[0];
        self.0[1] += other.0[1];
    }
}

impl Sub for Pair {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|at| self.0[at].plus(-1.0, other.0[at])))
    }
}

/// Sums over requests, of their fresh, cached and answer tokens.
#[derive(Clone, Copy, Default)]
struct Sums {
    requests: f64,
    tokens: [f64; 3],
    /// The tokens that the same senders had on average before.
    usual: [f64; 3],
    /// The logs of the fresh and the answer tokens, and the share that was cached.
    marks: [f64; 3],
    squares: [f64; 3],
}

impl Sums {
    fn of(request: &Request) -> Self {
        let tokens = [request.fresh(), request.input - request.fresh(), request.answer.into()];
        let marks = [tokens[0].ln_1p(), tokens[1] / request.input.max(1.0), tokens[2].ln_1p()];
        Self { requests: 1.0, tokens, usual: tokens, marks, squares: marks.map(|mark| mark * mark) }
    }

    fn plus(self, times: f64, other: Self) -> Self {
        Self {
            requests: self.requests + times * other.requests,
            tokens: array::from_fn(|at| self.tokens[at] + times * other.tokens[at]),
            usual: array::from_fn(|at| self.usual[at] + times * other.usual[at]),
            marks: array::from_fn(|at| self.marks[at] + times * other.marks[at]),
            squares: array::from_fn(|at| self.squares[at] + times * other.squares[at]),
        }
    }

    fn means(&self) -> [f64; 3] {
        self.tokens.map(|tokens| tokens / self.requests.max(1.0))
    }

    fn mean_mark(&self, at: usize) -> f64 {
        self.marks[at] / self.requests.max(1.0)
    }

    fn variance_of_mean_mark(&self, at: usize) -> f64 {
        let requests = self.requests.max(1.0);
        (self.squares[at] / requests - self.mean_mark(at).powi(2)).max(0.0) / requests
    }
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        *self = self.plus(1.0, other);
    }
}

/// Narrows a sender's rate to the time in which it was raised, since a surge may have begun with
/// others' misses. That is the stretch with the most arrivals above the mean of both rates.
fn while_raised<'a>(rate: Change, requests: impl Iterator<Item = &'a Request>) -> Change {
    let middle = rate.during.midpoint(rate.before.unwrap_or_default());
    let (mut first, mut most, mut raised) = (None, 0.0, rate);
    for (place, request) in (0_u32..).zip(requests) {
        let (start, since) = *first.get_or_insert((place, request.arrival));
        let (count, seconds) = (f64::from(place - start), request.arrival - since);
        let excess = count - middle * seconds;
        if excess < 0.0 {
            first = Some((place, request.arrival));
        } else if excess > most && seconds >= 1.0 {
            (most, raised) = (excess, rate.to(count / seconds));
        }
    }
    raised
}

/// The variance of the number of arrivals, over that of independent ones. It is at least 1.
fn burstiness(requests: &[Request]) -> f64 {
    let mut slices = [0.0_f64; SLICES];
    for request in requests {
        let slice = (request.arrival - requests[0].arrival) / span(requests) * SLICES as f64;
        slices[(slice as usize).min(SLICES - 1)] += 1.0;
    }
    // Differences between neighbours do not mistake a trend for bursts.
    let squares = slices.windows(2).map(|pair| (pair[1] - pair[0]).powi(2));
    let variance = squares.sum::<f64>() / (2 * (SLICES - 1)) as f64;
    (variance * SLICES as f64 / requests.len() as f64).max(1.0)
}

/// The seconds in which the requests arrived.
fn span(requests: &[Request]) -> f64 {
    requests.last().map_or(0.0, |last| last.arrival - requests[0].arrival)
}

/// A smaller rise of the load is no cause.
const MIN_RISE: f64 = 0.2;
/// Healthy traffic wanders by about this share, beyond chance.
const DRIFT: f64 = 0.05;
/// Fewer requests do not show a sender's usual lengths.
const MIN_REQUESTS: f64 = 5.0;
const MIN_SURGE: usize = 50;
const SLICES: usize = 20;
