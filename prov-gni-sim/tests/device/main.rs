//! The simulated device by itself.

mod budgets;
mod crowds;
mod faults;
mod messages;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod transactions;

use prov_gni_sim::ugni::*;
use support::pages::Pages;
use support::until;

const SHAPE: MailboxShape = MailboxShape { credits: 64, message_len: 16384 };
const ALL: Rights = Rights { local_write: true, remote_read: true, remote_write: true };

fn attr() -> NicAttr {
    NicAttr {
        node: support::fresh_node(),
        cdm_id: None,
        credentials: Credentials::default(),
        mailbox: SHAPE,
        tx_queue_len: 2048,
        rx_queue_len: 16384,
        faults: FaultPlan::default(),
        timing: Timing::default(),
    }
}

fn listening(attr: NicAttr) -> Nic {
    let mut nic = Nic::attach(attr, || {}).unwrap();
    nic.listen().unwrap();
    nic
}

/// A connection at both its ends, once each has the other's mailbox.
fn connect(sender: &mut Nic, receiver: &mut Nic) -> (Connection, Connection) {
    let outbound = sender.connect(receiver.name()).unwrap();
    let News::Accepted(inbound) = next_news(receiver) else { panic!("no connection") };
    let names = [receiver.name(), sender.name()];
    let peers = [(sender, outbound), (receiver, inbound)].map(|(nic, connection)| {
        until(|| {
            nic.progress();
            nic.peer(connection)
        })
    });
    assert_eq!(peers, names);
    (outbound, inbound)
}

/// A connection from one NIC to another.
struct Pair {
    attr: NicAttr,
    sender: Nic,
    outbound: Connection,
    receiver: Nic,
    inbound: Connection,
}

impl Pair {
    fn new(attr: NicAttr) -> Self {
        let (mut sender, mut receiver) = (listening(attr), listening(attr));
        let (outbound, inbound) = connect(&mut sender, &mut receiver);
        Self { attr, sender, outbound, receiver, inbound }
    }

    fn register(&self, pages: &Pages, rights: Rights) -> Registration {
        // SAFETY: the tests keep their pages for as long as their transactions last.
        unsafe {
            Registration::new(&self.attr.node, self.attr.credentials.ptag, pages.range(), rights, &Injector::default())
        }
        .unwrap()
    }

    /// Runs a transaction, with no call on the receiver.
    fn run(&mut self, transfer: Transfer, address: usize, remote_handle: MemoryHandle) -> Result<(), Return> {
        // SAFETY: it is waited for.
        unsafe { self.sender.post(self.outbound, Post { transfer, remote_address: address as u64, remote_handle }) }?;
        until(|| {
            self.sender.progress();
            self.sender.completed(self.outbound)
        })
    }
}

fn next_news(nic: &mut Nic) -> News {
    until(|| {
        nic.progress();
        nic.news()
    })
}

fn local(pages: &Pages, registration: &Registration) -> Local {
    Local { address: pages.address(), handle: Some(registration.handle()) }
}
