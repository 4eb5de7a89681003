//! Shows Prometheus each new series at zero first, since `increase()` misses whatever a counter had
//! counted before its first sample.
//!
//! A zero after a true value would read as a reset, and count everything twice. So scrapers that
//! cannot be told apart, by their address and their name, all get the same view: the zero lasts
//! until each of their open connections has had it. A first visit gets no zeros, because that
//! scraper may have seen the series under another address.

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// One connection of a scraper that keeps history. Dropping it says that the connection is closed.
pub struct Scraper(Arc<Identity>);

impl Scraper {
    pub fn new(address: IpAddr, user_agent: &str) -> Self {
        let user_agent = user_agent[..user_agent.floor_char_boundary(MAX_AGENT_BYTES)].into();
        Self(Arc::new(Identity { address, user_agent }))
    }
}

#[derive(Clone, PartialEq, Eq)]
struct Identity {
    address: IpAddr,
    user_agent: Arc<str>,
}

/// Numbers the snapshots, and remembers which one each scraper got last.
#[derive(Default)]
pub(super) struct Scrapers {
    snapshots: u64,
    /// The last visit on each connection, oldest first.
    visits: Vec<Visit>,
}

struct Visit {
    identity: Identity,
    connection: Weak<Identity>,
    snapshot: u64,
    time: Duration,
}

impl Scrapers {
    pub(super) fn next_view(&mut self, scraper: Option<&Scraper>, now: Duration) -> View {
        self.snapshots += 1;
        let seen = scraper.and_then(|scraper| self.visit(scraper, now));
        View { now, snapshot: self.snapshots, seen: seen.unwrap_or(self.snapshots) }
    }

    /// Returns the newest snapshot that this scraper and all that look like it have had.
    fn visit(&mut self, Scraper(identity): &Scraper, now: Duration) -> Option<u64> {
        self.visits.retain(|visit| now < visit.time + MEMORY);
        let is_alike = |visit: &Visit| visit.identity == **identity;
        let will_return =
            |visit: &Visit| visit.connection.strong_count() > 0 && now < visit.time + MAX_INTERVAL;
        let mut alike = self.visits.iter().filter(|visit| is_alike(visit));
        let last = alike.clone().next_back();
        let seen = alike.find(|visit| will_return(visit)).or(last).map(|visit| visit.snapshot);

        let connection = Arc::downgrade(identity);
        self.visits.retain(|visit| {
            !is_alike(visit) || (will_return(visit) && !visit.connection.ptr_eq(&connection))
        });
        if self.visits.len() == MAX_VISITS {
            self.visits.remove(0);
        }
        let identity = Identity::clone(identity);
        self.visits.push(Visit { identity, connection, snapshot: self.snapshots, time: now });
        seen
    }
}

/// One snapshot in the making, and what its reader already knows.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub(super) now: Duration,
    snapshot: u64,
    seen: u64,
}

/// The first snapshot that had a series. Snapshots set it, so it costs a request nothing.
#[derive(Default)]
pub(super) struct Birth(Option<u64>);

impl Birth {
    pub(super) fn is_new(&mut self, view: View) -> bool {
        *self.0.get_or_insert(view.snapshot) > view.seen
    }

    /// The counts as this reader is to see them.
    pub(super) fn show<T: Clone + Default>(&mut self, counts: &T, view: View) -> T {
        if self.is_new(view) { T::default() } else { counts.clone() }
    }
}

/// Prometheus takes a series without a sample for this long to have ended.
const MEMORY: Duration = Duration::from_mins(5);
/// A connection that has not scraped for this long holds back nobody else.
const MAX_INTERVAL: Duration = Duration::from_secs(90);
const MAX_VISITS: usize = 256;
const MAX_AGENT_BYTES: usize = 128;

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: u8) -> Scraper {
        Scraper::new([10, 0, 0, host].into(), "Prometheus")
    }

    /// What a series that is born at 1 after the visits `before` shows in those `after`.
    fn shown(before: &[&Scraper], after: &[(&Scraper, u64)]) -> Vec<u8> {
        let (mut scrapers, mut birth) = (Scrapers::default(), Birth::default());
        for scraper in before {
            scrapers.next_view(Some(scraper), Duration::ZERO);
        }
        let visit = |&(scraper, seconds): &(&Scraper, u64)| {
            birth.show(&1, scrapers.next_view(Some(scraper), Duration::from_secs(seconds)))
        };
        after.iter().map(visit).collect()
    }

    #[test]
    fn each_scraper_sees_one_zero_unless_it_is_new_or_forgotten() {
        let [a, b, c] = &[at(1), at(2), at(3)];
        assert_eq!(shown(&[a, b], &[(a, 1), (a, 2), (c, 3), (b, 4), (b, 5)]), [0, 1, 1, 0, 1]);
        assert_eq!(shown(&[a], &[(a, 300)]), [1]);
    }

    #[test]
    fn scrapers_that_look_alike_keep_the_zero_until_all_have_had_it() {
        let [a, b, late] = &[at(1), at(1), at(1)];
        assert_eq!(shown(&[a, b], &[(a, 1), (a, 2), (b, 3), (a, 4), (late, 5)]), [0, 0, 0, 1, 1]);
        assert_eq!(shown(&[a, b], &[(a, 1), (a, 89), (a, 90), (b, 91)]), [0, 0, 1, 1]);
    }

    #[test]
    fn a_scraper_that_reconnects_goes_on_where_it_was() {
        let (mut scrapers, mut birth) = (Scrapers::default(), Birth::default());
        scrapers.next_view(Some(&at(1)), Duration::ZERO);
        let shown =
            [(); 3].map(|()| birth.show(&1, scrapers.next_view(Some(&at(1)), Duration::ZERO)));
        assert_eq!((shown, scrapers.visits.len()), ([0, 1, 1], 1));
    }
}
