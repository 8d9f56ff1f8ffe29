//! `rfabric bench`: real, checked traffic between this process and a second one.

use std::io::{BufRead, BufReader, Write, stdin, stdout};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use clap::Args;
use rfabric::raw::settings::parse_size;
use rfabric::raw::{Info, Registry};
use rfabric::{Buffer, Endpoint, ErrorKind, Event, Hints, Peer};

use crate::{Result, Source};

/// Messages in flight at once, when the rate is measured.
const WINDOW: usize = 64;

/// The most bytes in one window; large messages have fewer in flight.
const WINDOW_BYTES: usize = 16 << 20;

const MAX_SIZE: u64 = 1 << 30;
const MEASURE: Duration = Duration::from_millis(200);

/// A peer that is silent for this long has gone.
const PATIENCE: Duration = Duration::from_secs(30);

const ROUNDS: u64 = 0;
const GO: u64 = 1;
const DATA: u64 = 2;

#[derive(Args)]
pub(crate) struct Options {
    /// The providers to time
    #[arg(long, short, value_delimiter = ',', default_value = "tcp,shm")]
    provider: Vec<String>,
    #[command(flatten)]
    source: Source,
    /// The sizes of message, such as 8,4k,1m
    #[arg(long, short, value_delimiter = ',', default_value = "8,4k,64k,1m", value_parser = size)]
    sizes: Vec<usize>,
    /// Be the second process
    #[arg(long, hide = true)]
    respond: bool,
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let size = parse_size(text).filter(|size| (1..=MAX_SIZE).contains(size));
    size.map(|size| size as usize).ok_or_else(|| "give a number of bytes from 1 to 1g, such as 64k".to_owned())
}

/// Ends the second process with the first, whatever happens.
struct Responder(Child);

impl Drop for Responder {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (registry, _) = options.source.load()?;
    let endpoints = options.provider.iter().map(|name| open(&registry, name.trim())).collect::<Result<Vec<_>>>()?;
    if options.respond {
        for endpoint in endpoints {
            let mut link = Link::new(endpoint, false, &mut stdin().lock(), &mut stdout())?;
            options.sizes.iter().try_for_each(|&size| link.measure(size).map(drop))?;
        }
        // Leaving first could fail the other side's last operations.
        stdin().read_line(&mut String::new())?;
        return Ok(ExitCode::SUCCESS);
    }

    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).arg("--respond").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut responder = Responder(command.spawn()?);
    let (mut output, input) =
        responder.0.stdin.take().zip(responder.0.stdout.take()).ok_or("the second process has no pipes")?;
    let mut input = BufReader::new(input);
    writeln!(stdout(), "{:10}{:>10}{:>14}{:>14}{:>12}", "provider", "bytes", "latency (us)", "messages/s", "MB/s")?;
    for (name, endpoint) in options.provider.iter().zip(endpoints) {
        let mut link = Link::new(endpoint, true, &mut input, &mut output)?;
        for &size in &options.sizes {
            let (latency, interval) = link.measure(size)?;
            let (name, megabytes) = (name.trim(), size as f64 / interval / 1e6);
            writeln!(stdout(), "{name:10}{size:>10}{:>14.2}{:>14.0}{megabytes:>12.1}", latency * 1e6, 1.0 / interval)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// An endpoint of `provider`, on loopback if it has a choice.
fn open(registry: &Registry, provider: &str) -> Result<Endpoint> {
    let offers = Hints::new().among(registry.providers().iter().cloned()).provider(provider).offers()?;
    let on_loopback = |info: &Info| {
        info.source.as_ref().and_then(|source| source.as_socket()).is_some_and(|socket| socket.ip().is_loopback())
    };
    Ok(offers.iter().find(|offer| on_loopback(offer.info())).unwrap_or(&offers[0]).open()?.endpoint()?.enable()?)
}

/// One side of the traffic. Both sides run the same code, and the leader keeps the time.
struct Link {
    endpoint: Endpoint,
    peer: Peer,
    leads: bool,
    spare: Vec<Buffer>,
    pending: usize,
    /// Each message starts and ends with the low byte of its number.
    sent: u64,
    awaited: u64,
}

impl Link {
    fn new(endpoint: Endpoint, leads: bool, input: &mut impl BufRead, output: &mut impl Write) -> Result<Self> {
        writeln!(output, "{}", endpoint.address())?;
        output.flush()?;
        let mut line = String::new();
        if input.read_line(&mut line)? == 0 {
            return Err("the other process ended early".into());
        }
        Ok(Self {
            peer: endpoint.add_peer(&line.parse()?)?,
            endpoint,
            leads,
            spare: Vec::new(),
            pending: 0,
            sent: 0,
            awaited: 0,
        })
    }

    /// The one-way latency, and the time for each message of a stream, in seconds.
    fn measure(&mut self, size: usize) -> Result<(f64, f64)> {
        let window = (WINDOW_BYTES / size).clamp(1, WINDOW);
        self.spare = (0..window).map(|_| self.endpoint.buffer_from(vec![1; size])).collect::<rfabric::Result<_>>()?;
        let latency = self.time(|link| {
            for sends in [link.leads, !link.leads] {
                if sends { link.send() } else { link.receive() }?;
                link.drain()?;
            }
            Ok(())
        })?;
        let interval = self.time(|link| {
            if link.leads {
                link.exchange(GO, None)?;
                (0..window).try_for_each(|_| link.send())?;
            } else {
                (0..window).try_for_each(|_| link.receive())?;
                link.exchange(GO, Some(0))?;
            }
            link.drain()
        })?;
        Ok((latency / 2.0, interval / window as f64))
    }

    /// The seconds for one `round`, from a run that is long enough. The shorter ones warm up.
    fn time(&mut self, round: impl Fn(&mut Self) -> Result<()>) -> Result<f64> {
        let (mut planned, mut seconds) = (1, 0.0);
        loop {
            let rounds = self.exchange(ROUNDS, self.leads.then_some(planned))?;
            if rounds == 0 {
                return Ok(seconds);
            }
            let began = Instant::now();
            (0..rounds).try_for_each(|_| round(self))?;
            let spent = began.elapsed();
            seconds = spent.as_secs_f64() / rounds as f64;
            planned = if spent >= MEASURE && rounds > 1 { 0 } else { rounds * 2 };
        }
    }

    /// Sends a number, or with `None` receives one.
    fn exchange(&mut self, tag: u64, number: Option<u64>) -> Result<u64> {
        let buffer = self.endpoint.buffer_from(number.unwrap_or(0).to_ne_bytes())?;
        Ok(match number {
            Some(_) => self.endpoint.send(self.peer, buffer).tag(tag).wait(PATIENCE)?.value(),
            None => self.endpoint.receive(buffer).tag(tag).wait(PATIENCE)?.value(),
        })
    }

    fn send(&mut self) -> Result<()> {
        self.sent += 1;
        let mut buffer = self.spare.pop().ok_or("no buffer is free")?;
        let last = buffer.len() - 1;
        (buffer[0], buffer[last]) = (self.sent as u8, self.sent as u8);
        self.post(buffer, |link, buffer| link.endpoint.send(link.peer, buffer).tag(DATA).post(link.sent))
    }

    fn receive(&mut self) -> Result<()> {
        self.awaited += 1;
        let buffer = self.spare.pop().ok_or("no buffer is free")?;
        self.post(buffer, |link, buffer| link.endpoint.receive(buffer).tag(DATA).post(link.awaited))
    }

    fn post(
        &mut self,
        mut buffer: Buffer,
        attempt: impl Fn(&Self, Buffer) -> std::result::Result<(), rfabric::Failed>,
    ) -> Result<()> {
        self.pending += 1;
        while let Err(refused) = attempt(self, buffer) {
            buffer = refused.buffer.filter(|_| refused.error.kind() == ErrorKind::Again).ok_or(refused.error)?;
            self.poll()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        let (mut idle_polls, mut idle_since) = (0u32, None);
        while self.pending > 0 {
            let before = self.pending;
            self.poll()?;
            idle_polls = if self.pending < before { 0 } else { idle_polls + 1 };
            if idle_polls == 0 {
                idle_since = None;
            } else if idle_polls.is_multiple_of(4096) {
                // The peer may be waiting for this processor.
                std::thread::yield_now();
                if idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    return Err("the other process has stopped answering".into());
                }
            }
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
