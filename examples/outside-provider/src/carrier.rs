//! One endpoint's sockets: a listener, and one for each connection.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_engine::carrier::{Calls, Cause, ConnectionId, End, Full, Payload, Properties, Salvage, Sink};
use fabric_engine::{Carrier, Watcher};
use rfabric::raw::{Address, Fault, Result};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use slab::Slab;

use crate::{NAME, packet};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The listener's key in the epoll set. A connection's key is its number.
const LISTENER: u64 = u64::MAX;

/// The most frames that a poll takes from a connection that goes on.
const TURN: usize = 64;

pub struct Sockets {
    address: Address,
    listener: Option<OwnedFd>,
    connections: Slab<Connection>,
    /// Has every socket, so it is readable whenever a poll has work.
    epoll: OwnedFd,
    /// Has the engine poll while the application computes.
    watcher: Watcher,
    room: Vec<u8>,
}

struct Connection {
    socket: OwnedFd,
    /// This side has dialled it, and has not told the engine yet that it has opened.
    is_opening: bool,
    /// A frame was refused, and the epoll set waits for room.
    is_full: bool,
}

/// A new socket, and the abstract name that stands for `address`.
fn socket_for(address: &Address) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(address.as_bytes())?))
}

/// The cause tells the engine whether to dial again. The fault is what the application may be told.
fn end(reason: impl std::fmt::Display, error: io::Error) -> Box<End> {
    let cause = match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => Cause::Refused,
        Some(Errno::CONNRESET) => Cause::Closed,
        Some(Errno::AGAIN) => Cause::Unreachable,
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Cause::Shortage,
        _ => Cause::Fatal,
    };
    End::new(cause, Fault::system(reason, error))
}

impl Sockets {
    pub fn open(address: Address, watcher: Watcher) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(|error| Fault::system("cannot use epoll", error))?;
        let (listener, connections, room) = (None, Slab::new(), vec![0; packet::MAX_LEN]);
        let mut sockets = Self { address, listener, connections, epoll, watcher, room };
        sockets.admit(Calls::Accept)?;
        Ok(sockets)
    }

    fn listen(&self) -> io::Result<OwnedFd> {
        let (listener, name) = socket_for(&self.address)?;
        net::bind(&listener, &name)?;
        net::listen(&listener, i32::MAX)?;
        epoll::add(&self.epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        self.watcher.watch_input(listener.as_fd());
        Ok(listener)
    }

    /// The socket has room at once, and that event brings it to the next poll.
    fn add(&mut self, socket: OwnedFd, is_opening: bool) -> io::Result<ConnectionId> {
        let key = EventData::new_u64(self.connections.vacant_key() as u64);
        epoll::add(&self.epoll, &socket, key, EventFlags::IN | EventFlags::OUT)?;
        self.watcher.watch_hang_up(socket.as_fd());
        Ok(ConnectionId(self.connections.insert(Connection { socket, is_opening, is_full: false }) as u32))
    }

    fn accept(&mut self, sink: &mut impl Sink) {
        while let Some(Ok(socket)) = self.listener.as_ref().map(|listener| net::accept_with(listener, FLAGS)) {
            if let Ok(id) = self.add(socket, false) {
                sink.accepted(id, None);
                self.serve(id, EventFlags::IN, sink);
            }
        }
    }

    fn serve(&mut self, id: ConnectionId, events: EventFlags, sink: &mut impl Sink) {
        let Connection { socket, is_opening, is_full } = &mut self.connections[id.index()];
        if std::mem::take(is_opening) {
            sink.opened(id);
        }
        if events.contains(EventFlags::OUT) {
            *is_full = false;
            _ = epoll::modify(&self.epoll, &*socket, EventData::new_u64(id.0.into()), EventFlags::IN);
        }
        for _ in 0..if events.contains(EventFlags::HUP) { usize::MAX } else { TURN } {
            match packet::receive(socket, &mut self.room, |header, payload| sink.deliver(id, header, payload)) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    _ = epoll::delete(&self.epoll, &*socket);
                    return sink.ended(id, end(format_args!("a connection of {} has ended", self.address), error));
                }
            }
        }
    }
}

// SAFETY: it reads a payload only during `send`, and writes none of the engine's memory.
unsafe impl Carrier for Sockets {
    fn address(&self) -> Address {
        self.address.clone()
    }

    /// It copies frames of every size, so the engine never lends it one.
    fn properties(&self) -> Properties {
        Properties::new(NAME)
    }

    /// A Unix socket connects at once, and takes frames before the other side has accepted it.
    fn dial(&mut self, to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        let mut connect = || {
            let (socket, name) = socket_for(to)?;
            net::connect(&socket, &name)?;
            self.add(socket, true)
        };
        connect().map_err(|error| end(format_args!("cannot reach {to}"), error))
    }

    /// Any error is only a refusal here. If the connection has ended, a poll reports that.
    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let Connection { socket, is_full, .. } = &mut self.connections[id.index()];
        // SAFETY: the engine keeps the payload readable during this call.
        if !*is_full && packet::send(socket, header, &unsafe { payload.to_vec() }).is_err() {
            *is_full = true;
            _ = epoll::modify(&self.epoll, &*socket, EventData::new_u64(id.0.into()), EventFlags::IN | EventFlags::OUT);
        }
        if *is_full { Err(Full) } else { Ok(()) }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let mut events = Vec::with_capacity(self.connections.len() + 1);
        _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        for event in events {
            match event.data.u64() {
                LISTENER => self.accept(sink),
                key => self.serve(ConnectionId(key as u32), event.flags, sink),
            }
        }
    }

    /// The peer's sends fail from now on, and polls here read what is left and then the end.
    fn shutdown(&mut self, id: ConnectionId) {
        _ = net::shutdown(&self.connections[id.index()].socket, Shutdown::Both);
    }

    /// The engine has copies of the frames that the peer may lack, so there is nothing to salvage.
    fn close(&mut self, id: ConnectionId, _salvage: &mut dyn Salvage) {
        self.shutdown(id);
        let Connection { socket, .. } = self.connections.remove(id.index());
        self.watcher.forget(socket.as_fd());
        _ = epoll::delete(&self.epoll, &socket);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// All work shows in the epoll set, so there is nothing to prepare.
    fn arm(&mut self) -> bool {
        true
    }

    /// Connected endpoints need this: a client takes no calls, and a listener that closes frees its address.
    fn admit(&mut self, calls: Calls) -> Result<()> {
        if calls == Calls::Accept && self.listener.is_none() {
            let failure = |error| Fault::system(format_args!("cannot listen at {}", self.address), error);
            self.listener = Some(self.listen().map_err(failure)?);
        } else if let Some(listener) = self.listener.take_if(|_| calls != Calls::Accept) {
            self.watcher.forget(listener.as_fd());
            _ = epoll::delete(&self.epoll, &listener);
        }
        Ok(())
    }
}
