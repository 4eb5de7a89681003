//! The kernel's time of arrival for received bytes, which only Linux gives for TCP.
//!
//! With it, a tap that reads late still measures the server truly. Bytes that have queued up in a
//! socket all get the time of the newest.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::stream::Received;

/// Asks for timestamps. Where a sandbox refuses, reads go by the clock.
pub(super) fn enable(socket: &impl AsFd) {
    _ = setsockopt(socket, sockopt::ReceiveTimestampns, &true);
}

pub(super) fn poll_receive(
    tcp: &TcpStream,
    cx: &mut Context<'_>,
    buffer: &mut [u8],
) -> Poll<io::Result<Received>> {
    loop {
        ready!(tcp.poll_read_ready(cx))?;
        let mut received = None;
        let result = tcp.try_io(Interest::READABLE, || {
            let length = received.insert(receive(tcp, buffer)?).length;
            // A short read has emptied the socket. Telling tokio so saves the read that would fail.
            if length < buffer.len() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
        match (received, result) {
            (Some(received), _) => return Poll::Ready(Ok(received)),
            (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}

fn receive(tcp: &TcpStream, buffer: &mut [u8]) -> io::Result<Received> {
    let mut buffers = [IoSliceMut::new(buffer)];
    let mut control = ControlBuffer([0; 64]);
    let message =
        recvmsg::<()>(tcp.as_raw_fd(), &mut buffers, Some(&mut control.0), MsgFlags::empty())?;
    let at = match message.cmsgs().map(|mut messages| messages.next()) {
        Ok(Some(ControlMessageOwned::ScmTimestampns(stamp))) => instant_of(stamp.into()),
        _ => Instant::now(),
    };
    Ok(Received { length: message.bytes, at })
}

fn instant_of(stamp: Duration) -> Instant {
    let now = Instant::now();
    // A stamp that is fresh by the last reading shows that the clock has not been set since.
    let at = WALL_CLOCK.get().and_then(|clock| clock.latest.instant_of(stamp));
    at.filter(|&at| at <= now && now < at + SMALLEST_STEP)
        .unwrap_or_else(|| WallClock::read_at(now).instant_of(stamp))
}

/// Relates the wall clock, which the kernel's stamps follow and which can be set, to the steady one.
#[derive(Clone, Copy)]
pub(super) struct WallClock {
    latest: Reading,
    /// The last reading before the latest step, and when that step was noticed.
    before_step: Option<(Reading, Instant)>,
}

impl WallClock {
    pub(super) fn read_at(steady: Instant) -> Self {
        let now = Reading { steady, wall: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() };
        let first = Self { latest: now, before_step: None };
        let clock = WALL_CLOCK.get().map_or(first, |clock| clock.after(now));
        WALL_CLOCK.set(Some(clock));
        clock
    }

    fn after(self, now: Reading) -> Self {
        let expected = self.latest.wall + (now.steady - self.latest.steady);
        let has_stepped = expected.abs_diff(now.wall) > SMALLEST_STEP;
        let step = has_stepped.then_some((self.latest, now.steady));
        Self { latest: now, before_step: step.or(self.before_step) }
    }

    /// A stamp may be from either side of a step. Of the times that it can mean, the later is
    /// taken, so that a step never makes bytes older.
    fn instant_of(&self, stamp: Duration) -> Instant {
        let now = self.latest.steady;
        let if_after = self.latest.instant_of(stamp).filter(|&at| at <= now);
        let if_before = self
            .before_step
            .and_then(|(reading, noticed)| reading.instant_of(stamp).filter(|&at| at <= noticed));
        if_after.max(if_before).unwrap_or(now)
    }
}

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct Reading {
    steady: Instant,
    wall: Duration,
}

impl Reading {
    fn instant_of(self, wall: Duration) -> Option<Instant> {
        match self.wall.checked_sub(wall) {
            Some(age) => self.steady.checked_sub(age),
            None => self.steady.checked_add(wall - self.wall),
        }
    }
}

/// Room for one control message, aligned as its header needs.
#[repr(align(8))]
struct ControlBuffer([u8; 64]);

thread_local! {
    static WALL_CLOCK: Cell<Option<WallClock>> = const { Cell::new(None) };
}

/// The two clocks are read one after the other, so they always seem to drift by a little.
const SMALLEST_STEP: Duration = Duration::from_millis(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_of_the_wall_clock_moves_no_arrival_on_either_side_of_it() {
        let start = Instant::now();
        let ms = Duration::from_millis;
        let reading = |at, wall| Reading { steady: start + ms(at), wall: ms(wall + at) };
        // The clock is set at 500 ms.
        for set_to in [100_000, 130_000, 91_000, 3_700_000] {
            let clock = WallClock { latest: reading(0, 100_000), before_step: None };
            let clock = clock.after(reading(1000, set_to));
            for clock in [clock, clock.after(reading(2000, set_to))] {
                assert_eq!(clock.instant_of(ms(100_000 + 400)), start + ms(400), "{set_to}");
                assert_eq!(clock.instant_of(ms(set_to + 600)), start + ms(600), "{set_to}");
            }
        }
    }
}
