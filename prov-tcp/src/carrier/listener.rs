//! The listening socket, and what becomes of callers.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use fabric_core::log::Throttle;
use fabric_core::suspension::job;
use fabric_core::sync::Unshared;
use fabric_core::{Error, Fault};
use fabric_engine::carrier::Sink;
use rustix::io::{Errno, Result};
use rustix::net::{Shutdown, shutdown};

use super::TcpCarrier;
use super::connection::Connection;
use super::poller::LISTENER;
use crate::socket;

const ACCEPTS_PER_TURN: usize = 64;

pub(super) struct Listener {
    /// `None` while calls are refused.
    pub socket: Option<Unshared>,
    /// What it is bound to, which may be a wildcard.
    pub address: SocketAddr,
    /// A connection whose handshake ends while the listener is deaf inherits that.
    has_been_deaf: bool,
}

impl Listener {
    pub fn new(address: SocketAddr) -> Self {
        Self { socket: None, address, has_been_deaf: false }
    }
}

impl TcpCarrier {
    pub(super) fn listen_with(&mut self, socket: Unshared) -> Result<()> {
        socket::keep_alive(&socket, self.peer_timeout)?;
        self.poller.add(&socket, LISTENER, false)?;
        self.watcher.watch_input(socket.as_fd());
        self.listener.socket = Some(socket);
        Ok(())
    }

    pub(super) fn open_listener(&mut self) -> Result<()> {
        let address = job::present_address(self.listener.address);
        if self.listener.socket.as_ref().is_some_and(|socket| socket::local_address(socket) != Ok(address)) {
            self.close_listener();
        }
        let Some(socket) = &self.listener.socket else {
            return self.listen_with(Unshared::new(socket::listen(address)?));
        };
        // A checkpointer does not restore every option.
        socket::tune(socket)?;
        socket::keep_alive(socket, self.peer_timeout)?;
        socket::set_deaf(socket, false)
    }

    pub(super) fn close_listener(&mut self) {
        if let Some(socket) = self.listener.socket.take() {
            self.poller.remove(&socket);
            self.watcher.forget(socket.as_fd());
            // The port must be free even if a child holds the socket.
            let _ = shutdown(&socket, Shutdown::Read);
        }
    }

    /// The listener keeps its port but drops every packet. So a caller waits, and no connection arises that a
    /// checkpointer would refuse.
    pub(super) fn defer_callers(&mut self) -> Result<()> {
        let Some(socket) = &self.listener.socket else { return Ok(()) };
        socket::set_deaf(socket, true)?;
        self.listener.has_been_deaf = true;
        while let Some(key) = self.accept()? {
            self.note_news(key);
        }
        Ok(())
    }

    /// CRIU binds an IPv4 socket only to an address that the host has, and the job may be restored on another.
    pub(super) fn detach_listener(&mut self) -> Result<()> {
        let address = self.listener.address;
        if self.listener.socket.is_none() || address.is_ipv6() || address.ip().is_loopback() || !job::is_pausing() {
            return Ok(());
        }
        self.close_listener();
        match socket::hold_port(address.port()) {
            Ok(socket) => self.listen_with(Unshared::new(socket)),
            // Another socket has the port on another address.
            Err(_) => self.open_listener().and_then(|()| self.defer_callers()),
        }
    }

    fn accept(&mut self) -> Result<Option<usize>> {
        let Some(listener) = &self.listener.socket else { return Ok(None) };
        let (socket, remote) = loop {
            match socket::accept(listener, self.name) {
                Ok(accepted) => break accepted,
                // The caller has gone already.
                Err(Errno::CONNABORTED | Errno::PROTO) => {}
                // The kernel looks for a free descriptor before it looks for a caller.
                Err(errno) if errno == Errno::AGAIN || socket::events(listener).is_empty() => return Ok(None),
                Err(errno) => return Err(errno),
            }
        };
        if self.listener.has_been_deaf {
            socket::set_deaf(&socket, false)?;
        }
        self.insert(Connection::accepted(socket, job::named_address(remote))).map(Some)
    }

    pub(super) fn accept_callers(&mut self, sink: &mut impl Sink) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.accept() {
                Ok(Some(key)) => _ = self.take_turn(key, sink),
                Ok(None) => return,
                Err(errno) => return self.pause_listener(errno),
            }
        }
        // The engine thins silent callers out between polls.
        if self.is_roused {
            self.watcher.wake();
        }
    }

    /// Callers wait in the kernel's queue meanwhile, and the descriptor stays quiet.
    fn pause_listener(&mut self, errno: Errno) {
        static LINES: Throttle = Throttle::new();
        let error = Error::from(Fault::system("cannot accept a connection, and will keep trying", errno));
        LINES.announce(format_args!("tcp endpoint {}: {error}", self.name));
        if let Some(socket) = &self.listener.socket {
            self.poller.remove(socket);
        }
        self.chores.plan_listening();
    }

    pub(super) fn unpause_listener(&mut self) {
        let Some(socket) = &self.listener.socket else { return };
        match self.poller.add(socket, LISTENER, false) {
            Ok(()) | Err(Errno::EXIST) => self.watcher.wake(),
            Err(errno) => self.pause_listener(errno),
        }
    }
}
