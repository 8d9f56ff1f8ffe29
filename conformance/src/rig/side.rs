//! One end of a case: an enabled endpoint, and a line to the other process outside the fabric.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fabric_core::{
    Access, Addr, Address, AddressVector, AvAttr, BindFlags, Caps, Completion, CompletionQueue, Context, Counter,
    CounterAttr, CqAttr, Domain, Endpoint, EndpointOption, EndpointType, Entries, EqAttr, ErrorKind, EventQueue,
    Failure, Info, MrMode, Region, RegionAttr, RemoteSpan, Result,
};

use super::{Memory, Must, Target, pattern};
use crate::case::Needs;
use crate::worker::skip;

/// How long "nothing happens" is watched for. Too short a time can only let a fault pass.
const QUIET: Duration = Duration::from_millis(20);

/// An entry of the completion queue, with its source.
pub(crate) type Entry = Result<(Completion, Addr), Failure>;

/// The fields close in this order.
pub(crate) struct Side {
    regions: Mutex<Vec<Region>>,
    pub(crate) endpoint: Endpoint,
    counter: Option<Counter>,
    pub(crate) queue: CompletionQueue,
    pub(crate) vector: Vector,
    pub(super) events: Option<EventQueue>,
    pub(crate) domain: Domain,
    pub(crate) target: Target,
    pub(crate) info: Info,
    pub(crate) peer: Addr,
    pub(crate) is_initiator: bool,
    pub(super) needs: Needs,
    pub(super) line: Option<UnixStream>,
    /// Entries that were read and that no one has asked for yet.
    unclaimed: Mutex<Vec<Entry>>,
}

/// The address vector, which a connected endpoint does not have.
pub(crate) struct Vector(Option<AddressVector>);

impl std::ops::Deref for Vector {
    type Target = AddressVector;

    fn deref(&self) -> &AddressVector {
        self.0.as_ref().expect("the case has a connectionless endpoint")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A feature that the manual makes optional, and that no hint can ask for.
pub(crate) fn optional<T>(what: &str, opened: Result<T>) -> T {
    match opened {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotImplemented | ErrorKind::Unsupported | ErrorKind::NoSuchOption) =>
        {
            skip(format_args!("not offered: {what}\n{error}"))
        }
        other => other.must(),
    }
}

impl Side {
    pub(crate) fn open(target: &Target, needs: &Needs, line: Option<UnixStream>, is_initiator: bool) -> Self {
        let info = target.offered(|hints| {
            (hints.caps, hints.endpoint.kind) = (needs.caps, needs.kind);
            if needs.kind == EndpointType::DGRAM {
                hints.domain.resource_mgmt = Default::default();
            }
            (hints.tx.msg_order, hints.rx.msg_order) = (needs.order, needs.order);
            (needs.hints)(hints);
        });
        let endpoint = target.open(&info).open_endpoint(&info).must();
        let mut side = Self::around(endpoint, target, needs, info, is_initiator);
        if let Some(line) = line {
            line.set_nonblocking(true).expect("a socket can be made non-blocking");
            side.line = Some(line);
            if needs.kind == EndpointType::MSG {
                return side.into_connected();
            }
            side.peer = side.introduce(&side);
        }
        side
    }

    /// Gives `endpoint` what it needs, and enables it.
    pub(super) fn around(endpoint: Endpoint, target: &Target, needs: &Needs, info: Info, is_initiator: bool) -> Self {
        let (domain, is_connected) = (endpoint.domain().clone(), needs.kind == EndpointType::MSG);
        let queue = domain.open_completion_queue(&CqAttr { size: 1 << 14, wait: needs.wait, ..CqAttr::default() });
        let queue = optional(&format!("a queue with {}", needs.wait), queue);
        let vector = Vector((!is_connected).then(|| domain.open_address_vector(&AvAttr::default()).must()));
        let events = is_connected.then(|| domain.fabric().open_event_queue(&EqAttr::default()).must());
        let selective = if needs.selective { BindFlags::SELECTIVE_COMPLETION } else { BindFlags::empty() };
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV | selective).must();
        vector.0.iter().for_each(|vector| endpoint.bind_address_vector(vector, BindFlags::empty()).must());
        events.iter().for_each(|events| endpoint.bind_event_queue(events, BindFlags::empty(), Context(1)).must());
        let counter = (!needs.counted.is_empty()).then(|| {
            let attr = CounterAttr { events: needs.counter_events, wait: needs.wait, ..CounterAttr::default() };
            let counter =
                optional(&format!("a counter of {} with {}", attr.events, attr.wait), domain.open_counter(&attr));
            endpoint.bind_counter(&counter, needs.counted).must();
            counter
        });
        if let Some(least) = needs.min_multi_receive {
            optional("FI_OPT_MIN_MULTI_RECV", endpoint.set_option(EndpointOption::MIN_MULTI_RECV, least));
        }
        endpoint.enable().must();
        let (target, needs, regions, unclaimed) = (target.clone(), *needs, Mutex::default(), Mutex::default());
        Self {
            regions,
            endpoint,
            counter,
            queue,
            vector,
            events,
            domain,
            target,
            info,
            peer: Addr::UNSPEC,
            is_initiator,
            needs,
            line: None,
            unclaimed,
        }
    }

    /// Another endpoint in this domain, with its own queue, that knows the same peer.
    pub(crate) fn sibling(&self) -> Self {
        let endpoint = self.domain.open_endpoint(&self.info).must();
        let mut sibling = Self::around(endpoint, &self.target, &self.needs, self.info.clone(), self.is_initiator);
        if self.peer != Addr::UNSPEC && self.events.is_none() {
            sibling.peer = sibling.vector.insert(&self.vector.lookup(self.peer).must()).must();
        }
        sibling
    }

    /// Tells the other process the address of `ours`, and inserts the one that it tells.
    pub(crate) fn introduce(&self, ours: &Self) -> Addr {
        let address = ours.endpoint.address().must();
        self.tell(address.as_bytes());
        self.vector.insert(&Address::new(address.format(), &self.hear())).must()
    }

    /// Runs a case to its end, and checks that it left no completion unexplained.
    pub(crate) fn run(self, body: &dyn Fn(&Self)) {
        body(&self);
        if self.line.is_some() {
            self.meet();
        }
        self.progress();
        self.assert_no_entry();
        if self.line.is_some() {
            self.meet_without_progress();
        }
    }

    pub(crate) fn counter(&self) -> &Counter {
        self.counter.as_ref().expect("the case asked for a counter")
    }

    pub(crate) fn own_addr(&self) -> Addr {
        self.vector.insert(&self.endpoint.address().must()).must()
    }

    /// The sizes around every power of two and the inject size, where protocols tend to change.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        let edges = (1..=21).map(|power| 1 << power).chain([self.info.tx.inject_size.clamp(2, 1 << 21)]);
        let mut sizes: Vec<usize> = edges.flat_map(|edge| [edge - 1, edge, edge + 1]).collect();
        sizes.retain(|&size| size <= self.info.endpoint.max_msg_size);
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// A size beyond any eager protocol, as far as the provider allows.
    pub(crate) fn large(&self) -> usize {
        self.info.endpoint.max_msg_size.min((1 << 20) + 17)
    }

    /// Untouched memory for local use.
    pub(crate) fn empty(&self, len: usize) -> Memory {
        let mut memory = Memory::new(len);
        if self.info.domain.mr_mode.contains(MrMode::LOCAL) && len > 0 {
            let region = self.register(&[memory], Access::SEND | Access::RECV | Access::READ | Access::WRITE).must();
            memory.descriptor = region.descriptor();
            self.keep(region);
        }
        memory
    }

    pub(crate) fn filled(&self, len: usize, seed: usize) -> Memory {
        self.holding(&pattern(len, seed))
    }

    pub(crate) fn holding(&self, bytes: &[u8]) -> Memory {
        self.empty(bytes.len()).set(bytes)
    }

    pub(crate) fn register(&self, parts: &[Memory], access: Access) -> Result<Region> {
        static KEY: AtomicU64 = AtomicU64::new(1);
        self.register_as(parts, access, KEY.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn register_as(&self, parts: &[Memory], access: Access, requested_key: u64) -> Result<Region> {
        let segments: Vec<_> = parts.iter().map(|part| part.span).collect();
        // SAFETY: the rig's memory is never freed, and is only reached through raw pointers.
        let region = unsafe {
            self.domain.register(&RegionAttr { segments: &segments, access, requested_key, ..RegionAttr::default() })
        }?;
        if self.info.domain.mr_mode.contains(MrMode::ENDPOINT) {
            region.bind_endpoint(&self.endpoint, BindFlags::empty())?;
            region.enable()?;
        }
        Ok(region)
    }

    pub(crate) fn keep(&self, region: Region) {
        lock(&self.regions).push(region);
    }

    /// Tells the other process how to reach `region`; it calls [`remote`](Self::remote).
    pub(crate) fn publish(&self, region: &Region, len: usize) {
        self.tell(&[region.base(), len as u64, region.key()].map(u64::to_ne_bytes).concat());
    }

    /// Registers and publishes `memory` for the rest of the case.
    pub(crate) fn share(&self, memory: Memory, access: Access) -> Memory {
        let region = self.register(&[memory], access).must();
        self.publish(&region, memory.len());
        self.keep(region);
        memory
    }

    pub(crate) fn remote(&self) -> RemoteSpan {
        let bytes = self.hear();
        let word = |index: usize| bytes[8 * index..][..8].try_into().map_or(0, u64::from_ne_bytes);
        RemoteSpan { address: word(0), len: word(1) as usize, key: word(2) }
    }

    /// Reads the queue once.
    pub(crate) fn progress(&self) {
        let (mut completions, mut sources) = ([Completion::default(); 16], [Addr::UNSPEC; 16]);
        let mut entries = match self.info.caps.contains(Caps::SOURCE) {
            true => Entries::with_sources(&mut completions, &mut sources),
            false => Entries::new(&mut completions),
        };
        match self.queue.read(&mut entries) {
            Ok(()) => {
                let count = entries.len();
                lock(&self.unclaimed).extend(completions.into_iter().zip(sources).take(count).map(Ok));
            }
            Err(error) if error.kind() == ErrorKind::Again => std::thread::yield_now(),
            Err(error) if error.kind() == ErrorKind::FailureAvailable => match self.queue.read_failure() {
                Err(error) if error.kind() == ErrorKind::Again => {}
                failure => lock(&self.unclaimed).push(Err(failure.must())),
            },
            Err(error) => panic!("{error}"),
        }
    }

    /// Moves the endpoint along until `probe` gives a value.
    #[track_caller]
    pub(crate) fn until<T>(&self, what: &str, probe: impl FnMut() -> Option<T>) -> T {
        self.wait_for(what, probe, || self.progress())
    }

    #[track_caller]
    fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>, meanwhile: impl Fn()) -> T {
        let began = Instant::now();
        loop {
            if let Some(value) = probe() {
                return value;
            }
            if began.elapsed() > self.target.patience {
                let unclaimed = lock(&self.unclaimed);
                panic!(
                    "waited {:?} in vain for {what}; other entries: {:?}",
                    self.target.patience,
                    &unclaimed[..unclaimed.len().min(3)]
                );
            }
            meanwhile();
        }
    }

    /// The first entry with this context.
    #[track_caller]
    pub(crate) fn entry(&self, context: Context) -> Entry {
        self.until("a completion", || self.take(context))
    }

    pub(crate) fn take(&self, context: Context) -> Option<Entry> {
        let context_of =
            |entry: &Entry| entry.as_ref().map_or_else(|failure| failure.completion.context, |entry| entry.0.context);
        let mut unclaimed = lock(&self.unclaimed);
        unclaimed.iter().position(|entry| context_of(entry) == context).map(|index| unclaimed.remove(index))
    }

    #[track_caller]
    pub(crate) fn done(&self, context: Context) -> Completion {
        match self.entry(context) {
            Ok((completion, _)) => completion,
            Err(failure) => panic!("an operation failed: {}", failure.error),
        }
    }

    #[track_caller]
    pub(crate) fn all_done(&self, contexts: impl IntoIterator<Item = Context>) {
        for context in contexts.into_iter().collect::<Vec<_>>() {
            self.done(context);
        }
    }

    #[track_caller]
    pub(crate) fn failed(&self, context: Context) -> Failure {
        match self.entry(context) {
            Ok(_) => panic!("an operation that must fail has succeeded"),
            Err(failure) => failure,
        }
    }

    /// Moves the endpoint along for a moment.
    pub(crate) fn linger(&self) {
        let began = Instant::now();
        self.until("a moment", || (began.elapsed() > QUIET).then_some(()));
    }

    /// Asserts that no entry comes that the case has not asked for.
    #[track_caller]
    pub(crate) fn stays_quiet(&self) {
        self.linger();
        self.assert_no_entry();
    }

    #[track_caller]
    fn assert_no_entry(&self) {
        if let Some(entry) = lock(&self.unclaimed).first() {
            panic!("the queue has an entry that nothing explains: {entry:?}");
        }
    }

    /// Waits, serving the peer, until it has come as far.
    #[track_caller]
    pub(crate) fn meet(&self) {
        self.tell(&[]);
        self.hear();
    }

    #[track_caller]
    pub(crate) fn meet_without_progress(&self) {
        self.tell(&[]);
        self.listen(|| std::thread::sleep(Duration::from_micros(200)));
    }

    pub(crate) fn tell(&self, bytes: &[u8]) {
        // A peer that has gone has given its own verdict.
        let _ = self.line().write_all(&[&(bytes.len() as u16).to_ne_bytes(), bytes].concat());
    }

    #[track_caller]
    pub(crate) fn hear(&self) -> Vec<u8> {
        self.listen(|| self.progress())
    }

    #[track_caller]
    fn listen(&self, meanwhile: impl Fn()) -> Vec<u8> {
        let mut len = [0; 2];
        // If the peer has ended, the worker's watcher says how.
        let arrived = || self.line().read(&mut len).ok().filter(|&count| count > 0);
        self.wait_for("the other process", arrived, meanwhile);
        // One small write arrives whole.
        let mut bytes = vec![0; u16::from_ne_bytes(len).into()];
        self.line().read_exact(&mut bytes).expect("the rest of the line has arrived");
        bytes
    }

    fn line(&self) -> &UnixStream {
        self.line.as_ref().expect("the case has two processes")
    }
}
