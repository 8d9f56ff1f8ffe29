use std::collections::VecDeque;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{CompletionQueue, Context, Counter, Domain, Entries, Error, ErrorKind, Fault, Result};

/// Moves many queues and counters along in one call, and says which have news.
#[derive(Clone)]
pub struct PollSet(Arc<Shared>);

struct Shared {
    members: Mutex<VecDeque<(Held, Context)>>,
    node: Node,
    domain: Hold<Domain>,
}

object!(PollSet);

/// What a [`PollSet`] can hold.
#[derive(Clone, Copy, Debug)]
pub enum PollMember<'a> {
    /// It has news while it is not empty.
    Queue(&'a CompletionQueue),
    /// It has news when operations have changed it since the last poll.
    Counter(&'a Counter),
}

enum Held {
    Queue(Hold<CompletionQueue>),
    Counter(Hold<Counter>),
}

impl PollMember<'_> {
    fn node(&self) -> &Node {
        match self {
            Self::Queue(queue) => queue.node(),
            Self::Counter(counter) => counter.node(),
        }
    }
}

impl Held {
    fn is(&self, member: PollMember<'_>) -> bool {
        let held = match self {
            Self::Queue(queue) => queue.node(),
            Self::Counter(counter) => counter.node(),
        };
        std::ptr::eq(held, member.node())
    }

    fn has_news(&self) -> bool {
        match self {
            Self::Queue(queue) => {
                !queue.read(&mut Entries::new(&mut [])).is_err_and(|error| error.kind() == ErrorKind::Again)
            }
            Self::Counter(counter) => counter.take_news(),
        }
    }
}

impl PollSet {
    pub(super) fn open(domain: &Domain) -> Self {
        let node = domain.node().child("poll set");
        Self(Arc::new(Shared { members: Mutex::default(), domain: Hold::new(domain, &node), node }))
    }

    /// Adds a member, which polls will name by `context`. It cannot close until it is removed.
    pub fn add(&self, member: PollMember<'_>, context: Context) -> Result<()> {
        let (domain, held) = match member {
            PollMember::Queue(queue) => (queue.domain(), Held::Queue(Hold::new(queue, &self.0.node))),
            PollMember::Counter(counter) => (counter.domain(), Held::Counter(Hold::new(counter, &self.0.node))),
        };
        let mut members = self.0.members.lock();
        let twice = || Fault::new(ErrorKind::Already, format!("{} is already in the set", member.node().label()));
        let twice = members.iter().any(|(known, _)| known.is(member)).then(twice);
        if let Some(fault) = self.0.domain.foreign(member.node(), domain).or(twice) {
            return Err(Error::from(fault).during("fi_poll_add", self));
        }
        members.push_back((held, context));
        Ok(())
    }

    /// Removes a member.
    pub fn remove(&self, member: PollMember<'_>) -> Result<()> {
        let mut members = self.0.members.lock();
        let place = members.iter().position(|(known, _)| known.is(member)).ok_or_else(|| {
            let fault = Fault::new(ErrorKind::NotFound, format!("{} is not in the set", member.node().label()));
            Error::from(fault).during("fi_poll_del", self)
        })?;
        members.remove(place);
        Ok(())
    }

    /// Writes the contexts of the members that have news, and returns how many. Those that do not
    /// fit come first in the next poll.
    pub fn poll(&self, contexts: &mut [Context]) -> usize {
        let mut members = self.0.members.lock();
        let (mut found, mut asked) = (0, 0);
        while let Some((member, context)) = members.get(asked).filter(|_| found < contexts.len()) {
            if member.has_news() {
                contexts[found] = *context;
                found += 1;
            }
            asked += 1;
        }
        members.rotate_left(asked);
        found
    }
}
