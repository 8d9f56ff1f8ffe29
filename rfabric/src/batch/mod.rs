//! Many writes or reads with one outcome, and a notification that follows only if all have landed.

mod progress;

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Error, ErrorKind, Fault, Result};

pub(crate) use self::progress::{Batches, owns};
use self::progress::{MAX_PAGES, Notification, Page, Plan};
use crate::blocking::block_on;
use crate::transfer::Summary;
use crate::wording::Called;
use crate::yielding::Turn;
use crate::{Endpoint, Peer, RemoteKey, View};

/// How many pages an error lists.
const LISTED_PAGES: usize = 8;

/// Pages to write to one peer or to read from it: [`start`](Self::start) it, [`wait`](Self::wait) for it or await it.
///
/// Pages are numbered in the order of adding, and move in any order. There may be 2^24. If one does not lie within
/// its view and its key, none is moved.
///
/// ```
/// # use rfabric::{Endpoint, Hints, Rights};
/// # let hints = Hints::new().bind("127.0.0.1", None).rma().automatic_progress();
/// # let (ours, theirs) = (Endpoint::open(&hints)?, Endpoint::open(&hints)?);
/// # let (peer, patience) = (ours.add_peer(theirs.address())?, std::time::Duration::from_secs(30));
/// let (cache, target) = (ours.share(vec![7; 16 * 4096])?, theirs.expose(16 * 4096, Rights::Write)?);
/// // Our page 0 goes to their page 9, and our page 5 to their page 2.
/// ours.write_batch(peer).pages(&cache, target.key(), 4096, [(0, 9), (5, 2)]).notify(1, "done").wait(patience)?;
///
/// theirs.receive(theirs.buffer(4)?).tag(1).wait(patience)?;
/// assert_eq!(target.to_vec()[9 * 4096], 7);
/// # Ok::<(), rfabric::Error>(())
/// ```
#[must_use = "a batch does nothing until it is started, waited for or awaited"]
pub struct BatchRequest<'a> {
    endpoint: &'a Endpoint,
    plan: Plan,
    /// The first thing that was wrong.
    refusal: Option<Error>,
}

/// A batch under way. Wait for it or await it. Dropping it lets it run on, notification and all, for as long as the
/// endpoint is open.
#[must_use = "dropping a batch hides any failure"]
pub struct Batch {
    endpoint: Endpoint,
    key: usize,
    summary: Summary,
    turn: Turn,
}

/// A batch that was refused or has failed. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct BatchFailed {
    /// The first thing that went wrong.
    pub error: Error,
    /// The numbers of the pages that are not known to have landed, in rising order. If there is any, the
    /// notification is never sent. After a timeout or an outage, some may land all the same.
    pub missing: Vec<usize>,
}

impl Endpoint {
    /// A batch of writes to `peer`'s regions.
    pub fn write_batch(&self, peer: Peer) -> BatchRequest<'_> {
        BatchRequest { endpoint: self, plan: Plan::new(peer, true), refusal: None }
    }

    /// A batch of reads from `peer`'s regions.
    pub fn read_batch(&self, peer: Peer) -> BatchRequest<'_> {
        BatchRequest { endpoint: self, plan: Plan::new(peer, false), refusal: None }
    }
}

impl BatchRequest<'_> {
    /// Adds pages of `len` bytes. Each pair has the index of one in `local` and of one in `remote`.
    pub fn pages(
        self,
        local: &View,
        remote: RemoteKey,
        len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self {
        let range = |(ours, theirs): (usize, usize)| {
            let start = ours.saturating_mul(len);
            (start..start.saturating_add(len), theirs.saturating_mul(len) as u64)
        };
        self.ranges(local, remote, pairs.into_iter().map(range))
    }

    /// Adds pages of any lengths. Each pair has the bytes of one in `local`, and its offset in `remote`.
    pub fn ranges(
        mut self,
        local: &View,
        remote: RemoteKey,
        pairs: impl IntoIterator<Item = (Range<usize>, u64)>,
    ) -> Self {
        let (pairs, Plan { pages, views, writes, .. }) = (pairs.into_iter(), &mut self.plan);
        let mut refusal = local.check(self.endpoint.domain(), !*writes).err();
        views.push(local.clone());
        pages.reserve(pairs.size_hint().0.min(MAX_PAGES));
        for (Range { start, end }, offset) in pairs {
            if pages.len() == MAX_PAGES {
                refusal = refusal.or(Some(Fault::new(ErrorKind::TooBig, "a batch has at most 2^24 pages").into()));
                break;
            }
            let page = Page::new(local, start..end, remote, offset).unwrap_or_else(|| {
                refusal.get_or_insert_with(|| outside(pages.len(), (local, start..end), (remote, offset)));
                Page::default()
            });
            pages.push(page);
        }
        Self { refusal: self.refusal.or(refusal), ..self }
    }

    /// Sends the peer `message`, tagged or not, once every page has landed, and otherwise never. The batch ends
    /// when that send does.
    pub fn notify(mut self, tag: impl Into<Option<u64>>, message: impl Into<Vec<u8>>) -> Self {
        match self.endpoint.buffer_from(message) {
            Ok(buffer) => self.plan.notification = Some(Notification { tag: tag.into(), buffer }),
            Err(error) => _ = self.refusal.get_or_insert(error),
        }
        self
    }

    /// Starts it, and gives a handle to wait for. It goes on meanwhile, whatever the program does.
    pub fn start(self) -> Result<Batch, BatchFailed> {
        let shared = &self.endpoint.0.shared;
        self.start_unattended().inspect(|_| shared.keep_moving())
    }

    /// Starts it, and waits as [`Batch::wait`] does.
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<(), BatchFailed> {
        self.start_unattended()?.wait(timeout)
    }

    fn start_unattended(self) -> Result<Batch, BatchFailed> {
        let Self { endpoint, plan, refusal } = self;
        let summary =
            Summary::outbound(if plan.writes { "write_batch" } else { "read_batch" }, plan.peer, !plan.writes);
        if let Some(error) = refusal {
            return Err(BatchFailed { error: error.called(summary.method), missing: (0..plan.pages.len()).collect() });
        }
        Ok(Batch { endpoint: endpoint.clone(), key: endpoint.start_batch(plan), summary, turn: Turn::default() })
    }
}

#[cold]
fn outside(number: usize, (local, range): (&View, Range<usize>), (remote, offset): (RemoteKey, u64)) -> Error {
    let reason = match local.part(range.start, range.end) {
        None => format!("is at {range:?}, outside its view of {} bytes", local.len()),
        Some(page) => format!("has {} bytes at {offset}, outside its remote key of {} bytes", page.len, remote.len()),
    };
    Fault::value(ErrorKind::AccessDenied, "page", number, reason).into()
}

impl<'a> IntoFuture for BatchRequest<'a> {
    type Output = Result<(), BatchFailed>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.start()?.await })
    }
}

impl Batch {
    /// How many of its pages have landed so far.
    pub fn landed(&self) -> usize {
        self.endpoint.0.shared.batches.lock().landed(self.key)
    }

    /// Moves no further page and sends no notification, unless that has left already. It fails with
    /// [`ErrorKind::Canceled`] once the pages that are on their way have ended.
    pub fn cancel(&self) {
        self.endpoint.cancel_batch(self.key, Fault::new(ErrorKind::Canceled, "the batch was cancelled").into());
    }

    /// Waits for the outcome; `None` waits for ever. When the time is up it is [cancelled](Self::cancel), and the
    /// error is [`ErrorKind::TimedOut`] at once.
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<(), BatchFailed> {
        let timeout = timeout.into();
        let deadline = Deadline::after(timeout);
        let ended = loop {
            // A wait polls briefly before it sleeps, and each page that lands starts that afresh.
            let before = self.landed();
            let poll = |waker: Option<&Waker>| match self.poll_ended(waker) {
                Poll::Pending if waker.is_none() && self.landed() != before => Poll::Ready(None),
                polled => polled.map(Some),
            };
            match block_on(deadline.remaining(), poll) {
                Some(Some(ended)) => break ended,
                Some(None) if !deadline.has_passed() => {}
                _ => break Err(self.summary.timed_out(&self.endpoint, timeout.unwrap_or_default())),
            }
        };
        self.outcome(ended)
    }

    /// Ready when it has ended, or the queue itself has failed.
    fn poll_ended(&self, waker: Option<&Waker>) -> Poll<Result<()>> {
        let shared = &self.endpoint.0.shared;
        shared.progress()?;
        if !shared.has_batch_ended(self.key, waker) {
            if waker.is_none() {
                return Poll::Pending;
            }
            shared.arm()?;
        }
        if shared.has_batch_ended(self.key, None) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn outcome(&self, waited: Result<()>) -> Result<(), BatchFailed> {
        if let Err(error) = waited {
            self.endpoint.cancel_batch(self.key, error);
        }
        let Some((error, missing, count)) = self.endpoint.0.shared.batches.lock().failure(self.key) else {
            return Ok(());
        };
        let mut listed: Vec<_> = missing.iter().take(LISTED_PAGES).map(usize::to_string).collect();
        listed.extend((missing.len() > LISTED_PAGES).then(|| "...".to_owned()));
        let scope = match missing.len() {
            0 => "every page has landed, and the notification may not arrive".to_owned(),
            lacking => format!("{lacking} of {count} pages did not land ({})", listed.join(", ")),
        };
        let error = Error::from(error.into_fault().scope(scope)).during("", self.summary.object(&self.endpoint));
        Err(BatchFailed { error: error.called(self.summary.method), missing })
    }
}

impl Future for Batch {
    type Output = Result<(), BatchFailed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.endpoint.0.shared.was_awaited.store(true, Relaxed);
        let mut turn = std::mem::take(&mut self.turn);
        let polled = turn.take(context, |waker| self.poll_ended(Some(waker)));
        self.turn = turn;
        polled.map(|ended| self.outcome(ended))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.endpoint.0.shared.disown_batch(self.key);
    }
}

impl From<BatchFailed> for Error {
    fn from(failed: BatchFailed) -> Self {
        failed.error
    }
}

impl fmt::Display for BatchFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl fmt::Debug for BatchFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for BatchFailed {}

impl fmt::Debug for BatchRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchRequest").field("pages", &self.plan.pages.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
