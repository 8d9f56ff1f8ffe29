//! How two runs of the command talk: lines of JSON, over a pair of sockets or between hosts over TCP.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use clap::Args;
use rfabric::raw::Printable;
use rustix::net::sockopt::{Timeout, set_socket_timeout, set_tcp_nodelay};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Result, machine};

const PORT: u16 = 47_593;
const MAX_LINE: u64 = 1 << 20;
const GREETING_TIME: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(120);

/// Where the other run is, if it is on another host.
#[derive(Args)]
pub struct Place {
    /// Wait for one run with --peer on another host [port: 47593]
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "", conflicts_with = "peer")]
    pub listen: Option<String>,
    /// Work with the host on which this command runs with --listen
    #[arg(long, value_name = "HOST[:PORT]", value_hint = clap::ValueHint::Hostname)]
    pub peer: Option<String>,
}

impl Place {
    /// The way to the other host's run of `subcommand`, if one was asked for.
    pub fn meet(&self, subcommand: &str) -> Result<Option<Channel>> {
        let greeting = format!("rfabric {} {subcommand}", env!("CARGO_PKG_VERSION"));
        match (&self.listen, &self.peer) {
            (Some(address), _) => listen(address.trim(), subcommand, &greeting).map(Some),
            (_, Some(host)) => call(host.trim(), subcommand, &greeting).map(Some),
            _ => Ok(None),
        }
    }
}

fn resolve(text: &str) -> io::Result<Vec<SocketAddr>> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let has_port = text.contains(':') && bare.parse::<Ipv6Addr>().is_err();
    Ok(if has_port { text.to_socket_addrs()? } else { (bare, PORT).to_socket_addrs()? }.collect())
}

fn listen(text: &str, subcommand: &str, greeting: &str) -> Result<Channel> {
    let everywhere = |port| vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    let addresses = match text.trim_start_matches(':') {
        "" => Ok(everywhere(PORT)),
        port if port.bytes().all(|byte| byte.is_ascii_digit()) && !text.starts_with("::") => {
            port.parse().map(everywhere).map_err(|_| io::Error::other("a port is at most 65535"))
        }
        _ => resolve(text),
    };
    let listener = addresses
        .and_then(|addresses| TcpListener::bind(&addresses[..]))
        .map_err(|error| format!("cannot listen on {}: {error}", if text.is_empty() { "port 47593" } else { text }))?;
    let local = listener.local_addr()?;
    let name = if local.ip().is_unspecified() {
        format!("{}:{}", machine::host_name(), local.port())
    } else {
        local.to_string()
    };
    crate::output::remark(format_args!("Waiting. On the other host, run: rfabric {subcommand} --peer {name}"));
    loop {
        let (stream, caller) = listener.accept()?;
        match Channel::greet(stream, greeting) {
            Ok(channel) => return Ok(channel),
            Err(error) => crate::output::remark(format_args!(
                "rfabric: dropped a call from {}: {error}",
                caller.ip().to_canonical()
            )),
        }
    }
}

fn call(text: &str, subcommand: &str, greeting: &str) -> Result<Channel> {
    let mut failure = io::Error::other("it has no address");
    for address in resolve(text).map_err(|error| format!("cannot resolve \"{text}\": {error}"))? {
        match TcpStream::connect_timeout(&address, GREETING_TIME) {
            Ok(stream) => {
                return Channel::greet(stream, greeting).map_err(|error| format!("{address}: {error}").into());
            }
            Err(error) => failure = io::Error::new(error.kind(), format!("{address}: {error}")),
        }
    }
    let remedy = match failure.kind() {
        io::ErrorKind::ConnectionRefused => format!("first run `rfabric {subcommand} --listen` there"),
        _ => "check the route to it, and that no firewall drops this port".to_owned(),
    };
    Err(format!("cannot reach {text} at {failure}\n  remedy: {remedy}").into())
}

/// One end of the conversation.
pub struct Channel {
    socket: BufReader<std::fs::File>,
    /// This host's address on the way to another host.
    pub local: Option<IpAddr>,
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

impl Channel {
    pub fn over(socket: impl Into<OwnedFd>) -> Result<Self> {
        let channel = Self { socket: BufReader::new(socket.into().into()), local: None };
        channel.wait_at_most(PATIENCE)?;
        Ok(channel)
    }

    fn greet(stream: TcpStream, greeting: &str) -> Result<Self> {
        set_tcp_nodelay(&stream, true)?;
        let mut channel = Self { local: Some(stream.local_addr()?.ip().to_canonical()), ..Self::over(stream)? };
        channel.wait_at_most(GREETING_TIME)?;
        let theirs: String = channel.swap(&greeting.to_owned())?;
        if theirs != greeting {
            return Err(format!("it runs \"{}\", and this is \"{greeting}\"", Printable(&theirs)).into());
        }
        channel.wait_at_most(PATIENCE)?;
        Ok(channel)
    }

    fn wait_at_most(&self, time: Duration) -> Result<()> {
        let limit = |kind| set_socket_timeout(self.socket.get_ref(), kind, Some(time));
        Ok(limit(Timeout::Recv).and_then(|()| limit(Timeout::Send))?)
    }

    pub fn tell(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.socket
            .get_mut()
            .write_all(line.as_bytes())
            .map_err(|error| format!("the other side has gone: {error}").into())
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        match self.socket.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(0) => Err("the other side has ended early".into()),
            Ok(_) => {
                serde_json::from_slice(&line).map_err(|_| "the other side does not speak rfabric's protocol".into())
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err("the other side does not answer".into()),
            Err(error) => Err(format!("the other side has gone: {error}").into()),
        }
    }

    /// Tells `ours`, and gives what the other side tells at the same step.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.tell(ours)?;
        self.hear()
    }

    /// Whether [`hear`](Self::hear) would return at once.
    pub fn has_news(&self) -> bool {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        let peeked = || rustix::net::recv(self.socket.get_ref(), &mut [0u8], flags);
        !self.socket.buffer().is_empty() || !matches!(peeked(), Err(rustix::io::Errno::AGAIN))
    }
}
