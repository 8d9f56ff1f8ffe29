//! A provider whose endpoints reach each other within one process. It only moves frames: matching,
//! large messages, RMA and atomics are the engine's.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use fabric_engine::transport::{Full, MAX_EAGER_LEN, Payload, PeerId, Route, Sink, Token};
use fabric_engine::{Alarm, Network, Transport};
use rfabric::raw::provider::{Fabric, Provider};
use rfabric::raw::sync::{Bell, Deadline};
use rfabric::raw::{Address, AddressFormat, Caps, ErrorKind, FabricAttr, Fault, Info, Query, Result};

/// Every letterbox of the process, by the number in its address.
static STREET: Mutex<Vec<Weak<Slot>>> = Mutex::new(Vec::new());

struct Letter {
    sender: Address,
    header: Vec<u8>,
    payload: Vec<u8>,
}

struct Slot {
    letters: Mutex<Vec<Letter>>,
    bell: Bell,
}

pub struct Letterbox;

impl Provider for Letterbox {
    fn name(&self) -> &str {
        "letterbox"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let mut offer = Info { addr_format: AddressFormat::STR, ..fabric_engine::offer(query) };
        offer.caps |= Caps::LOCAL_COMM;
        (offer.fabric.name, offer.domain.name) = (Some("process".to_owned()), Some("process".to_owned()));
        Ok(vec![offer])
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(|_| Ok(Letterbox)))
    }
}

impl Network for Letterbox {
    type Transport = Door;

    fn open(&self, _info: &Info, _alarm: Alarm) -> Result<Door> {
        let (own, mut street) =
            (Arc::new(Slot { letters: Mutex::default(), bell: Bell::new()? }), STREET.lock().unwrap());
        street.push(Arc::downgrade(&own));
        let address = Address::from_text(&format!("letterbox://{}", street.len() - 1));
        Ok(Door { own, address, peers: HashMap::new() })
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }
}

pub struct Door {
    own: Arc<Slot>,
    address: Address,
    peers: HashMap<PeerId, Arc<Slot>>,
}

// SAFETY: it copies each payload during the call, and writes nowhere but through the sink.
unsafe impl Transport for Door {
    fn address(&self) -> Address {
        self.address.clone()
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        let number = address.as_text().and_then(|text| text.strip_prefix("letterbox://")?.parse::<usize>().ok());
        let slot = number.and_then(|number| STREET.lock().unwrap().get(number)?.upgrade());
        let nobody = || Fault::value(ErrorKind::HostUnreachable, "address", address, "is no letterbox of this process");
        self.peers.insert(peer, slot.ok_or_else(nobody)?);
        // With no limit on copying, nothing is ever lent.
        Ok(Route { name: "letterbox", copy_max: isize::MAX as usize, eager_max: MAX_EAGER_LEN, connected: true })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let (slot, mut bytes) = (&self.peers[&peer], vec![0; payload.len]);
        // SAFETY: the caller vouches for the payload, and there is room for it.
        unsafe { payload.copy_to(bytes.as_mut_ptr()) };
        slot.letters.lock().unwrap().push(Letter { sender: self.address(), header: header.to_vec(), payload: bytes });
        slot.bell.ring();
        Ok(())
    }

    unsafe fn lend(&mut self, _peer: PeerId, _header: &[u8], _payload: Payload<'_>, _token: Token) -> Result<(), Full> {
        unreachable!("no payload is too large to copy")
    }

    fn reclaim(&mut self, _peer: PeerId, _token: Token) {}

    fn poll(&mut self, sink: &mut impl Sink) {
        self.own.bell.clear();
        let letters = std::mem::take(&mut *self.own.letters.lock().unwrap());
        for Letter { sender, header, payload } in letters {
            let peer = sink.identify(&sender);
            sink.deliver(peer, &header, &payload);
        }
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        self.peers.remove(&peer);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.own.bell.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.own.letters.lock().unwrap().is_empty()
    }

    fn drain(&mut self, _deadline: Deadline) {}
}
