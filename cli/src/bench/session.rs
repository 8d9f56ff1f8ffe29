//! Real, checked traffic with one peer. Both sides run the same code, and the leader keeps the time.

use std::time::{Duration, Instant};

use rfabric::{Address, Buffer, Endpoint, ErrorKind, Event, Peer};

use crate::Result;

/// Messages in flight at once, when the rate is measured.
const WINDOW: usize = 64;

/// The most bytes in one window; large messages have fewer in flight.
const WINDOW_BYTES: usize = 16 << 20;

/// The most round trips in one run, each of whose times is kept.
const MAX_ROUNDS: u64 = 1 << 24;

/// A peer that is silent for this long has gone.
const PATIENCE: Duration = Duration::from_secs(30);

const ROUNDS: u64 = 0;
const GO: u64 = 1;
const DATA: u64 = 2;

pub struct Session {
    endpoint: Endpoint,
    peer: Peer,
    leads: bool,
    spare: Vec<Buffer>,
    pending: usize,
    /// Each message starts and ends with the low byte of its number.
    sent: u64,
    awaited: u64,
}

/// What the leader has measured at one size.
pub struct Times {
    pub round_trips: Vec<Duration>,
    /// The seconds for each message of a stream.
    pub interval: f64,
}

impl Session {
    pub fn new(endpoint: Endpoint, peer: &Address, leads: bool) -> Result<Self> {
        Ok(Self { peer: endpoint.add_peer(peer)?, endpoint, leads, spare: Vec::new(), pending: 0, sent: 0, awaited: 0 })
    }

    /// Times round trips, and then a stream, each for about `span`.
    pub fn measure(&mut self, size: usize, span: Duration) -> Result<Times> {
        let window = (WINDOW_BYTES / size).clamp(1, WINDOW);
        self.spare = (0..window).map(|_| self.endpoint.buffer_from(vec![1; size])).collect::<rfabric::Result<_>>()?;
        let round_trips = self.time(span, |session| {
            for sends in [session.leads, !session.leads] {
                if sends { session.send() } else { session.receive() }?;
                session.drain()?;
            }
            Ok(())
        })?;
        let windows = self.time(span, |session| {
            if session.leads {
                session.exchange(GO, None)?;
                (0..window).try_for_each(|_| session.send())?;
            } else {
                (0..window).try_for_each(|_| session.receive())?;
                session.exchange(GO, Some(0))?;
            }
            session.drain()
        })?;
        let interval = windows.iter().sum::<Duration>().as_secs_f64() / (windows.len() * window) as f64;
        Ok(Times { round_trips, interval })
    }

    /// The time of each `round` of a run of about `span`. Shorter runs come first, to warm up and to find its length.
    fn time(&mut self, span: Duration, round: impl Fn(&mut Self) -> Result<()>) -> Result<Vec<Duration>> {
        let (mut planned, mut times, mut is_last) = (2, Vec::new(), false);
        loop {
            let rounds = self.exchange(ROUNDS, self.leads.then_some(planned))?;
            if rounds == 0 {
                return Ok(times);
            }
            if !self.leads {
                (0..rounds).try_for_each(|_| round(self))?;
                continue;
            }
            times = Vec::with_capacity(rounds as usize);
            let mut last = Instant::now();
            for _ in 0..rounds {
                round(self)?;
                let now = Instant::now();
                times.push(now - std::mem::replace(&mut last, now));
            }
            let share = times.iter().sum::<Duration>().div_duration_f64(span);
            let filling = ((rounds as f64 / share) as u64).clamp(2, MAX_ROUNDS);
            (planned, is_last) = match share < 0.1 && rounds < MAX_ROUNDS {
                _ if is_last => (0, true),
                true => (filling.min(rounds * 2), false),
                false => (filling, true),
            };
        }
    }

    /// Sends a number, or with `None` receives one.
    fn exchange(&mut self, tag: u64, number: Option<u64>) -> Result<u64> {
        let buffer = self.endpoint.buffer_from(number.unwrap_or(0).to_le_bytes())?;
        let done = match number {
            Some(_) => self.endpoint.send(self.peer, buffer).tag(tag).wait(PATIENCE)?,
            None => self.endpoint.receive(buffer).tag(tag).wait(PATIENCE)?,
        };
        Ok(u64::from_le_bytes(done.buffer[..].try_into().map_err(|_| "a message arrived with the wrong length")?))
    }

    fn send(&mut self) -> Result<()> {
        self.sent += 1;
        let mut buffer = self.spare.pop().ok_or("no buffer is free")?;
        let last = buffer.len() - 1;
        (buffer[0], buffer[last]) = (self.sent as u8, self.sent as u8);
        self.post(buffer, |session, buffer| session.endpoint.send(session.peer, buffer).tag(DATA).post(session.sent))
    }

    fn receive(&mut self) -> Result<()> {
        self.awaited += 1;
        let buffer = self.spare.pop().ok_or("no buffer is free")?;
        self.post(buffer, |session, buffer| session.endpoint.receive(buffer).tag(DATA).post(session.awaited))
    }

    fn post(
        &mut self,
        mut buffer: Buffer,
        attempt: impl Fn(&Self, Buffer) -> std::result::Result<(), rfabric::Failed>,
    ) -> Result<()> {
        self.pending += 1;
        let mut idleness = Idleness::default();
        while let Err(refused) = attempt(self, buffer) {
            idleness.go_on()?;
            buffer = refused.buffer.filter(|_| refused.error.kind() == ErrorKind::Again).ok_or(refused.error)?;
            self.poll()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        let mut idleness = Idleness::default();
        while self.pending > 0 {
            let before = self.pending;
            self.poll()?;
            if self.pending < before { idleness = Idleness::default() } else { idleness.go_on()? }
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.endpoint.poll(|event| match event {
            Event::Done(done) if [done.buffer.first(), done.buffer.last()] == [Some(&(done.id as u8)); 2] => {
                self.pending -= 1;
                self.spare.push(done.buffer);
            }
            Event::Failed(failed) => outcome = Err(failed.into()),
            _ => outcome = Err("a message arrived with the wrong content".into()),
        })?;
        outcome
    }
}

/// A run of polls that have brought nothing.
#[derive(Default)]
struct Idleness {
    polls: u32,
    since: Option<Instant>,
}

impl Idleness {
    fn go_on(&mut self) -> Result<()> {
        self.polls += 1;
        if self.polls.is_multiple_of(4096) {
            // The peer may be waiting for this processor.
            std::thread::yield_now();
            if self.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err("the other side has stopped answering".into());
            }
        }
        Ok(())
    }
}
