//! `rfabric bench`: a sweep of sizes between this process and a second one, here or on another host.

mod plot;
mod report;
mod session;

use std::io::stdin;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use clap::Args;
use report::Row;
use rfabric::raw::settings::parse_size;
use rfabric::raw::{Progress, Registry};
use rfabric::{Address, Hints};
use serde::{Deserialize, Serialize};
use session::Session;

use crate::meeting::{Channel, Place};
use crate::{Result, endpoints, machine, output, values};

const MAX_SIZE: usize = 1 << 30;

const UNEVEN: &str = "its own libfabric.so.1 is not installed beside this command, so only the other libraries pay for \
an adapter; `make install` installs it";

const EXAMPLES: &str = "Examples:
  rfabric bench --plot bench.svg
  rfabric bench -p tcp -s 8,1m --library /usr/lib/x86_64-linux-gnu/libfabric.so.1
  rfabric bench --listen             on one host, and then on another:
  rfabric bench --peer node1

Latency is half a round trip. The rate and the bandwidth are those of a stream with up to 64 messages in flight. \
Both processes spin, so give them a processor each.";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub(crate) struct Options {
    /// The providers to time [default: those of tcp, shm and verbs that both sides have]
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',', value_parser = values::name, conflicts_with = "listen")]
    provider: Vec<String>,
    /// The sizes of message, up to 1g
    #[arg(long, short, value_delimiter = ',', default_value = "8,64,512,4k,32k,256k,1m,4m", value_parser = size, conflicts_with = "listen")]
    sizes: Vec<usize>,
    /// How long to measure each figure
    #[arg(long, short, value_name = "SECONDS", default_value = "0.2", value_parser = values::up_to_an_hour, conflicts_with = "listen")]
    time: Duration,
    /// Also time this libfabric.so.1; can be repeated, and the other host must give as many
    #[arg(long, value_name = "PATH")]
    library: Vec<PathBuf>,
    #[command(flatten)]
    place: Place,
    /// Also draw the results in this SVG file
    #[arg(long, value_name = "FILE", conflicts_with = "listen")]
    plot: Option<PathBuf>,
    /// Print JSON
    #[arg(long, conflicts_with = "listen")]
    json: bool,
    /// Be the second process on this host
    #[arg(long, hide = true)]
    respond: bool,
}

fn size(text: &str) -> std::result::Result<usize, &'static str> {
    let size = parse_size(text).and_then(|size| usize::try_from(size).ok());
    size.filter(|size| (1..=MAX_SIZE).contains(size)).ok_or("give a number of bytes from 1 to 1g, such as 64k")
}

/// A library that is timed.
struct Contender {
    name: String,
    registry: Registry,
}

/// Beside other libraries, rfabric too is called through its C library, so that each pays for the same adapter.
fn contenders(libraries: &[PathBuf]) -> Result<Vec<Contender>> {
    let registry = match crate::run::library::find() {
        _ if libraries.is_empty() => rfabric::registry(),
        Ok(own) => prov_ofi::Library::load(&own)?.providers().into_iter().collect(),
        Err(_) => {
            output::remark(format_args!("rfabric: {UNEVEN}"));
            rfabric::registry()
        }
    };
    let mut contenders = vec![Contender { name: "rfabric".to_owned(), registry }];
    for path in libraries {
        let library = prov_ofi::Library::load(path)?;
        let name = if library.is_rfabric() {
            "rfabric's C API".to_owned()
        } else {
            format!("libfabric {}", library.version())
        };
        let name = if contenders.iter().any(|other| other.name == name) { path.display().to_string() } else { name };
        contenders.push(Contender { name, registry: library.providers().into_iter().collect() });
    }
    Ok(contenders)
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// Close the sessions, and open one on this provider for each contender.
    Open(String),
    Measure {
        session: usize,
        size: usize,
    },
    Finish,
}

/// Ends the second process with the first, whatever happens.
struct Responder(Child);

impl Responder {
    fn start(libraries: &[PathBuf]) -> Result<(Self, Channel)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--respond"]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        libraries.iter().for_each(|library| _ = command.arg("--library").arg(library));
        Ok((Self(command.spawn()?), Channel::over(ours)?))
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// One side of a run.
struct Side {
    channel: Channel,
    contenders: Vec<Contender>,
    leads: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let contenders = contenders(&options.library)?;
    crate::check_provider_names(
        &contenders.iter().flat_map(|it| it.registry.providers().to_vec()).collect(),
        &options.provider,
    )?;
    let plot = options.plot.as_deref().map(|path| output::Destination::open("--plot", path)).transpose()?;
    let (_responder, mut channel) = match options.place.meet("bench")? {
        Some(channel) => (None, channel),
        None if options.respond => (None, Channel::over(stdin().as_fd().try_clone_to_owned()?)?),
        None => Responder::start(&options.library).map(|(responder, channel)| (Some(responder), channel))?,
    };
    let (libraries, neighbourhood) = channel.swap(&(options.library.len(), machine::neighbourhood()))?;
    if libraries != options.library.len() {
        return Err(format!(
            "--library is given {} times here, and {libraries} on the other host",
            options.library.len()
        )
        .into());
    }
    let mut side = Side { channel, contenders, leads: !options.respond && options.place.listen.is_none() };
    if !side.leads {
        return side.follow().map(|()| ExitCode::SUCCESS);
    }

    // What was measured before a failure is still given.
    let mut rows = Vec::new();
    let outcome = side.lead(options, neighbourhood == machine::neighbourhood(), &mut rows);
    if !rows.is_empty() {
        let drawn = plot.map(|plot| -> Result<_> { Ok(plot.replace(plot::draw(&rows)?.as_bytes())?) });
        if options.json { output::print_json(&rows) } else { report::print(&rows, side.contenders.len() > 1) }?;
        drawn.transpose()?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

impl Side {
    fn lead(&mut self, options: &Options, is_one_host: bool, rows: &mut Vec<Row>) -> Result<()> {
        // verbs is the likeliest to open and not connect, which ends the run.
        let usual = ["tcp", "shm", "verbs"].into_iter().filter(|&name| is_one_host || name != "shm").map(str::to_owned);
        let providers = if options.provider.is_empty() { usual.collect() } else { options.provider.clone() };
        let progress = output::progress_bar(providers.len() * options.sizes.len())?;
        let mut refusals = Vec::new();
        for provider in providers {
            self.channel.tell(&Order::Open(provider.clone()))?;
            let mut sessions = self.open(&provider)?;
            let reasons = self.contenders.iter().zip(&sessions).filter_map(|(contender, session)| {
                Some(format!("{} cannot be timed on {provider}: {}", contender.name, session.as_ref().err()?))
            });
            let reasons: Vec<_> = reasons.collect();
            if reasons.len() < sessions.len() {
                reasons.iter().for_each(|reason| {
                    progress.suspend(|| output::remark(format_args!("rfabric: {}", output::lines(reason, 0))))
                });
            } else if options.provider.is_empty() {
                progress.dec_length(options.sizes.len() as u64);
                refusals.extend(reasons);
                continue;
            } else {
                return Err(reasons.join("\n").into());
            }
            // The libraries take turns at each size, so that a change in the host's load meets them alike.
            for &size in &options.sizes {
                for (index, session) in
                    sessions.iter_mut().enumerate().filter_map(|(index, session)| Some((index, session.as_mut().ok()?)))
                {
                    let name = &self.contenders[index].name;
                    progress.set_message(format!("{provider}, {}, {name}", output::bytes(size as u64)));
                    self.channel.tell(&Order::Measure { session: index, size })?;
                    let times = session.measure(size, options.time).map_err(|error| {
                        format!("{name} on {provider}: {error}\n`rfabric doctor` finds what stops a connection")
                    })?;
                    rows.push(Row::new(&provider, name, size, times));
                }
                progress.inc(1);
            }
        }
        self.channel.tell(&Order::Finish)?;
        if rows.is_empty() { Err(refusals.join("\n").into()) } else { Ok(()) }
    }

    fn follow(&mut self) -> Result<()> {
        let mut sessions = Vec::new();
        loop {
            match self.channel.hear()? {
                Order::Open(provider) => {
                    sessions.clear();
                    sessions = self.open(&provider)?;
                }
                Order::Measure { session, size } => {
                    let session = sessions
                        .get_mut(session)
                        .and_then(|session| session.as_mut().ok())
                        .filter(|_| (1..=MAX_SIZE).contains(&size));
                    session
                        .ok_or("the other side asks for a measurement that cannot be made")?
                        .measure(size, Duration::ZERO)?;
                }
                Order::Finish => return Ok(()),
            }
        }
    }

    /// A session for each contender, or why one of the two sides has no endpoint for it.
    fn open(&mut self, provider: &str) -> Result<Vec<std::result::Result<Session, String>>> {
        let address = self.channel.local.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let mut sessions = Vec::new();
        for contender in &self.contenders {
            let hints = Hints::new().among(contender.registry.providers().iter().cloned()).provider(provider);
            let hints = hints.with(|hints| hints.domain.data_progress = Progress::MANUAL);
            let endpoint = endpoints::open(&hints, Some(address)).map_err(|error| error.to_string());
            let ours = endpoint.as_ref().map(|endpoint| endpoint.address().clone()).map_err(Clone::clone);
            let theirs: std::result::Result<Address, String> = self.channel.swap(&ours)?;
            sessions.push(match (endpoint, theirs) {
                (Ok(endpoint), Ok(address)) => Ok(Session::new(endpoint, &address, self.leads)?),
                (Err(reason), _) => Err(reason),
                (_, Err(reason)) => Err(format!("on the other side, {reason}")),
            });
        }
        Ok(sessions)
    }
}
