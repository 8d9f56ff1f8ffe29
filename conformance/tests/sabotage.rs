//! The suite can fail: providers that are broken on purpose are each caught, by the right case.

use std::any::Any;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fabric_core::provider::{self, Bindings, Provider};
use fabric_core::*;
use rfabric_conformance::{Suite, Verdict};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// Each second message overtakes the one before it.
    Reorders,
    DropsACompletion,
    RepeatsACompletion,
    WrongLength,
    /// Accesses are made with a right key whatever key was given.
    IgnoresKeys,
    Crashes,
    Hangs,
}

/// Wraps each object of the shm provider.
struct Flawed<T>(Flaw, T);

const ONLY_KEY: u64 = 0x5ab0;

impl Provider for Flawed<Arc<dyn Provider>> {
    fn name(&self) -> &str {
        "flawed"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let offers = self.1.offers(query)?.into_iter();
        Ok(offers.filter(|offer| offer.endpoint.kind == EndpointType::RDM).collect())
    }

    unsafe fn open_fabric(&self, attr: &FabricAttr) -> Result<Box<dyn provider::Fabric>> {
        // SAFETY: no flaw changes an offer, or what a call is given beyond a key.
        Ok(Box::new(Flawed(self.0, unsafe { self.1.open_fabric(attr) }?)))
    }
}

impl provider::Fabric for Flawed<Box<dyn provider::Fabric>> {
    fn open_domain(&self, info: &Info) -> Result<Box<dyn provider::Domain>> {
        Ok(Box::new(Flawed(self.0, self.1.open_domain(info)?)))
    }
}

// SAFETY: each call opens a new object.
unsafe impl provider::Domain for Flawed<Box<dyn provider::Domain>> {
    fn open_address_vector(&self, attr: &AvAttr) -> Result<Arc<dyn provider::AddressVector>> {
        self.1.open_address_vector(attr)
    }

    fn open_completion_queue(&self, attr: &CqAttr) -> Result<Arc<dyn provider::CompletionQueue>> {
        Ok(Arc::new(Flawed(self.0, self.1.open_completion_queue(attr)?)))
    }

    fn open_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(Flawed(self.0, self.1.open_endpoint(info)?)))
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Box<dyn provider::Region>> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.1.register(&RegionAttr { requested_key: ONLY_KEY, ..*attr }) }
    }
}

type Queue = Flawed<Arc<dyn provider::CompletionQueue>>;

// SAFETY: it has no descriptor.
unsafe impl provider::Waitable for Queue {}

// SAFETY: it is not sound, on purpose; the suite never frees a buffer.
unsafe impl provider::CompletionQueue for Queue {
    fn read(&self, entries: &mut Entries<'_>) -> Result<()> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let mut room = [Completion::default()];
        self.1.read(&mut Entries::new(&mut room))?;
        let is_fifth = COUNT.fetch_add(1, SeqCst) == 4;
        room[0].len += usize::from(self.0 == Flaw::WrongLength && room[0].len > 4096);
        let times = match self.0 {
            Flaw::DropsACompletion if is_fifth => 0,
            Flaw::RepeatsACompletion if is_fifth => 2,
            _ => 1,
        };
        (0..times).for_each(|_| entries.push(&room[0], Addr::UNSPEC));
        Ok(())
    }

    fn read_failure(&self) -> Result<Failure> {
        self.1.read_failure()
    }
}

// SAFETY: as for the queue.
unsafe impl provider::Endpoint for Flawed<Box<dyn provider::Endpoint>> {
    fn address(&self) -> Result<Address> {
        self.1.address()
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        let mut bindings = bindings.clone();
        for binding in [&mut bindings.transmit, &mut bindings.receive].into_iter().flatten() {
            binding.queue = (&*binding.queue as &dyn Any).downcast_ref::<Queue>().unwrap().1.clone();
        }
        self.1.enable(&bindings)
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        static HELD: Mutex<Option<Message<'static>>> = Mutex::new(None);
        static COUNT: AtomicU64 = AtomicU64::new(0);
        if self.0 == Flaw::Reorders && COUNT.fetch_add(1, SeqCst).is_multiple_of(2) {
            let buffers = Buffers::new(message.buffers.segments().to_vec().leak());
            *HELD.lock().unwrap() = Some(Message { buffers, ..*message });
            return Ok(());
        }
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            self.1.send(message).and_then(|()| HELD.lock().unwrap().take().map_or(Ok(()), |held| self.1.send(&held)))
        }
    }

    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()> {
        // SAFETY: as for a send.
        unsafe { self.1.receive(receive) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        let remote = [RemoteSpan {
            key: if self.0 == Flaw::IgnoresKeys { ONLY_KEY } else { rma.remote[0].key },
            ..rma.remote[0]
        }];
        // SAFETY: as for a send.
        unsafe { self.1.write(&Rma { remote: &remote, ..*rma }) }
    }

    fn cancel(&self, context: Context) -> Result<()> {
        match self.0 {
            Flaw::Crashes => std::process::abort(),
            Flaw::Hangs => loop {
                std::thread::park();
            },
            _ => self.1.cancel(context),
        }
    }
}

/// The failures among these cases, by name and reason.
fn failures(flaw: Flaw, cases: &[&str]) -> Vec<(String, String)> {
    let shm = rfabric::registry().providers().iter().find(|provider| provider.name() == "shm").cloned().unwrap();
    let patience = Duration::from_secs(if matches!(flaw, Flaw::Hangs | Flaw::DropsACompletion) { 3 } else { 20 });
    let suite = cases.iter().fold(Suite::of(Flawed(flaw, shm)).patience(patience), |suite, case| suite.filter(case));
    let mut report = suite.run_in_test().unwrap();
    report.outcomes.retain(|outcome| cases.contains(&&*outcome.case.name));
    let failure = |outcome: rfabric_conformance::Outcome| match outcome.verdict {
        Verdict::Failed(reason) => Some((outcome.case.name, reason)),
        verdict => (assert_eq!(verdict, Verdict::Passed), None).1,
    };
    assert_eq!(report.outcomes.len(), cases.len());
    report.outcomes.into_iter().filter_map(failure).collect()
}

/// The flaw fails `case` and says `why`, and a case that it does not touch still passes.
fn is_caught(flaw: Flaw, case: &str, why: &str) {
    let failures = failures(flaw, &[case, "rma.write_offset"]);
    assert!(matches!(&failures[..], [(name, reason)] if name == case && reason.contains(why)), "{failures:?}");
}

#[test]
fn the_wrapper_alone_passes() {
    let cases = ["msg.order_expected", "msg.sizes_expected", "msg.cancel", "rma.wrong_key_write", "cq.failure_first"];
    assert_eq!(failures(Flaw::None, &cases), []);
}

#[test]
fn reordering() {
    is_caught(Flaw::Reorders, "msg.order_expected", "the length of message 0");
}

#[test]
fn a_dropped_completion() {
    is_caught(Flaw::DropsACompletion, "msg.sizes_expected", "in vain");
}

#[test]
fn a_repeated_completion() {
    is_caught(Flaw::RepeatsACompletion, "msg.sizes_expected", "an entry that nothing explains");
}

#[test]
fn a_wrong_length() {
    is_caught(Flaw::WrongLength, "msg.sizes_expected", "the length in the completion");
}

#[test]
fn an_ignored_key() {
    is_caught(Flaw::IgnoresKeys, "rma.wrong_key_write", "must fail has succeeded");
}

#[test]
fn a_crash_of_the_initiator() {
    is_caught(Flaw::Crashes, "cq.failure_first", "it crashed with signal 6");
}

#[test]
fn a_crash_of_the_target() {
    is_caught(Flaw::Crashes, "msg.cancel", "the target crashed with signal 6");
}

#[test]
fn a_hang() {
    is_caught(Flaw::Hangs, "cq.failure_first", "it hung");
}
