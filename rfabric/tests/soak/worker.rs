//! One process of the soak. With each peer it keeps messages going, and a write that it then reads back.
//!
//! It takes orders on standard input, and answers each with a line of JSON. It also says, once in a
//! round, with which peers something has failed or been lost. Wrong bytes, a wrong order or a gap
//! where a message was reported as sent end it.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rfabric::{Buffer, Done, Endpoint, ErrorKind, Event, Failed, Hints, Peer, RemoteKey, Rights};
use serde_json::json;
use test_support::heap::Counting;

use crate::hosts::{HOSTS, address_of};

#[global_allocator]
static HEAP: Counting = Counting;

/// The variable that makes a process a worker, and says where.
pub const HOST: &str = "RFABRIC_SOAK_HOST";

const PORT: u16 = 7471;
const LONGEST: usize = 600_000;
const LENGTHS: [usize; 8] = [0, 8, 100, 1000, 9000, 70_000, 140_000, LONGEST - HEAD_LEN];
const SLOT_LEN: usize = 150_000;

/// The sends and the receives that are under way with each peer.
const DEPTH: usize = 3;

/// How long a peer that has failed is left alone.
const PAUSE: Duration = Duration::from_millis(50);

/// A message starts with its sender's life, its number, the round that it ends or 0, the highest number that was
/// reported as sent before it, and the key of its sender's region.
const HEAD_LEN: usize = 56;

/// An operation's id is its peer, one of these, and a number.
const SEND: u64 = 0;
const LAST_SEND: u64 = 1;
const RECEIVE: u64 = 2;
const WRITE: u64 = 3;
const READ: u64 = 4;

/// Bytes that depend on `number` and on their place.
fn bytes(number: u64, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..LONGEST as u64 + 65_521).map(|at| (at.pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
    });
    &NOISE[(number * 257 % 65_521) as usize..][..len]
}

fn body_of(number: u64) -> &'static [u8] {
    bytes(number, LENGTHS[(number + number / 8) as usize % LENGTHS.len()])
}

#[derive(Default)]
struct Pair {
    sent: u64,
    completed: u64,
    sending: usize,
    is_accessing: bool,
    region: Option<RemoteKey>,
    posted: u64,
    /// The receives that have ended, by the order in which they were posted, and so matched.
    ended: BTreeMap<u64, Option<Buffer>>,
    checked: u64,
    /// The life of the peer, and the number of its last message.
    heard: Option<(u64, u64)>,
    /// The last rounds that this side has seen off, and that the peer has.
    rested: [u64; 2],
    paused_until: Option<Instant>,
    has_trouble: bool,
}

struct Worker {
    host: usize,
    endpoint: Endpoint,
    key: RemoteKey,
    peers: Vec<Peer>,
    pairs: [Pair; HOSTS],
    /// The round that it is to end, or 0 while it runs.
    resting: u64,
    checked_bytes: u64,
}

impl Worker {
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.host;
        (0..HOSTS).filter(move |&other| other != own)
    }

    fn id(peer: usize, kind: u64, number: u64) -> u64 {
        number << 16 | kind << 8 | peer as u64
    }

    fn slot(&self, region: RemoteKey) -> RemoteKey {
        region.slice((self.host * SLOT_LEN) as u64..).slice(..SLOT_LEN as u64)
    }

    fn trouble(&mut self, peer: usize, what: impl std::fmt::Display) {
        self.pairs[peer].paused_until = Some(Instant::now() + PAUSE);
        if !std::mem::replace(&mut self.pairs[peer].has_trouble, true) {
            println!("{}", json!({"host": self.host, "trouble": peer, "what": what.to_string()}));
        }
    }

    fn start_work(&mut self, peer: usize) {
        let (endpoint, pair) = (&self.endpoint, &mut self.pairs[peer]);
        while pair.posted < pair.checked + DEPTH as u64 {
            let receive = endpoint.receive(endpoint.buffer(LONGEST).unwrap()).tag(peer as u64);
            receive.post(Self::id(peer, RECEIVE, pair.posted)).unwrap();
            pair.posted += 1;
        }
        if pair.paused_until.is_some_and(|until| Instant::now() < until) {
            return;
        }
        let is_running = self.resting == 0;
        while pair.sending < if is_running { DEPTH } else { usize::from(pair.rested[0] < self.resting) } {
            (pair.sent, pair.sending) = (pair.sent + 1, pair.sending + 1);
            let words = [u64::from(std::process::id()), pair.sent, self.resting, pair.completed].map(u64::to_le_bytes);
            let message =
                endpoint.buffer_from([words.as_flattened(), &self.key.to_bytes(), body_of(pair.sent)].concat());
            let send = endpoint.send(self.peers[peer], message.unwrap()).tag(self.host as u64);
            let (send, kind, number) =
                if is_running { (send, SEND, pair.sent) } else { (send.delivered(), LAST_SEND, self.resting) };
            send.post(Self::id(peer, kind, number)).unwrap();
        }
        if let Some(region) = pair.region.filter(|_| is_running && !std::mem::replace(&mut pair.is_accessing, true)) {
            let number = pair.sent;
            let write = endpoint.write(
                self.peers[peer],
                self.slot(region),
                endpoint.buffer_from(bytes(number, SLOT_LEN)).unwrap(),
            );
            write.post(Self::id(peer, WRITE, number)).unwrap();
        }
    }

    fn take(&mut self, event: Event) {
        let (id, buffer) = match event {
            Event::Done(Done { id, buffer, .. }) => (id, Some(buffer)),
            Event::Failed(Failed { id, error, .. }) => {
                let peer = id as u8 as usize;
                assert!(error.to_string().contains(&format!("{}:{PORT}", address_of(peer))), "{error}");
                self.trouble(peer, error);
                (id, None)
            }
            other => panic!("{other:?}"),
        };
        let (peer, number) = (id as u8 as usize, id >> 16);
        let pair = &mut self.pairs[peer];
        match (id >> 8 & 0xff, buffer, pair.region) {
            (kind @ (SEND | LAST_SEND), buffer, _) => {
                pair.sending -= 1;
                match (kind, buffer) {
                    (SEND, Some(_)) => pair.completed = pair.completed.max(number),
                    (_, Some(_)) => pair.rested[0] = number,
                    (_, None) => {}
                }
            }
            (RECEIVE, buffer, _) => {
                assert!(pair.ended.insert(number, buffer).is_none() && number >= pair.checked);
                self.check_messages(peer);
            }
            (WRITE, Some(mut buffer), Some(region)) => {
                buffer.fill(0);
                self.endpoint
                    .read(self.peers[peer], self.slot(region), buffer)
                    .post(Self::id(peer, READ, number))
                    .unwrap();
            }
            (READ, Some(buffer), Some(_)) => {
                pair.is_accessing = false;
                assert!(*buffer == *bytes(number, SLOT_LEN), "a read gave other bytes than were written");
                self.checked_bytes += SLOT_LEN as u64;
            }
            _ => (pair.is_accessing, pair.region) = (false, None),
        }
    }

    fn check_messages(&mut self, peer: usize) {
        while let pair = &mut self.pairs[peer]
            && let Some(message) = pair.ended.remove(&pair.checked)
        {
            pair.checked += 1;
            let Some(message) = message else { continue };
            let [life, number, round, completed] =
                [0, 8, 16, 24].map(|at| u64::from_le_bytes(message[at..][..8].try_into().unwrap()));
            assert!(message[HEAD_LEN..] == *body_of(number), "message {number} from {peer} has other bytes");
            self.checked_bytes += message.len() as u64;
            let region = RemoteKey::from_bytes(message[32..HEAD_LEN].try_into().unwrap());
            // An access that is under way must end on the region where it began.
            pair.region = if pair.is_accessing { pair.region } else { Some(region) };
            pair.rested[1] = pair.rested[1].max(round);
            if let Some((_, last)) = pair.heard.replace((life, number)).filter(|heard| heard.0 == life) {
                assert!(number > last, "message {number} from {peer} came after {last}");
                assert!(completed <= last, "message {completed} from {peer} was reported as sent, and is missing");
                if number > last + 1 {
                    self.trouble(peer, format!("the messages between {last} and {number} were lost"));
                }
            }
        }
    }

    fn is_at_rest(&self) -> bool {
        let is_done = |pair: &Pair| pair.rested == [self.resting; 2] && pair.sending == 0 && !pair.is_accessing;
        self.others().all(|peer| is_done(&self.pairs[peer]))
    }

    fn holdings(&self) -> serde_json::Value {
        let (descriptors, held) = (std::fs::read_dir("/proc/self/fd").unwrap().count(), Counting::held());
        json!({"descriptors": descriptors, "heap": held.bytes, "blocks": held.blocks, "checked": self.checked_bytes})
    }
}

pub fn run(host: usize) {
    let hints = Hints::new().provider(["tcp", "auto"][host % 2]).bind(&address_of(host), PORT).rma();
    let endpoint = Endpoint::open(&hints).unwrap();
    let region = endpoint.expose(HOSTS * SLOT_LEN, Rights::ReadWrite).unwrap();
    let peers = (0..HOSTS).map(|other| endpoint.add_peer_at(&address_of(other), PORT).unwrap()).collect();
    let mut worker =
        Worker { host, endpoint, key: region.key(), peers, pairs: Default::default(), resting: 0, checked_bytes: 0 };
    let (sender, orders) = std::sync::mpsc::channel();
    std::thread::spawn(move || std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    // The harness has begun a line.
    println!("\n{{}}");
    let (mut order, mut count_at) = (orders.recv().ok(), None);
    loop {
        match order.as_deref().map(|order| order.split_once(' ').unwrap_or((order, ""))) {
            Some(("go", _)) => {
                worker.pairs.iter_mut().for_each(|pair| pair.has_trouble = false);
                (worker.resting, order) = (0, None);
                println!("{{}}");
            }
            Some(("rest", round)) => {
                worker.resting = round.parse().unwrap();
                order.take_if(|_| worker.is_at_rest()).inspect(|_| println!("{{}}"));
            }
            // A quiet peer's buffers are given back within half a second.
            Some(_) if *count_at.get_or_insert(Instant::now() + Duration::from_millis(600)) <= Instant::now() => {
                (order, count_at) = (None, None);
                println!("{}", worker.holdings());
            }
            Some(_) => {}
            None => order = orders.try_recv().ok(),
        }
        worker.others().for_each(|peer| worker.start_work(peer));
        match worker.endpoint.wait_event(Duration::from_millis(20)) {
            Ok(event) => worker.take(event),
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
        }
    }
}
