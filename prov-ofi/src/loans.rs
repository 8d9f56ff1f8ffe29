//! Memory that the library borrows for as long as an operation lasts.
//!
//! Under `FI_CONTEXT` and `FI_CONTEXT2`, and for `FI_CLAIM` in any mode, the library writes through
//! an operation's context. A [`Context`] is only a word, so the library gets scratch space instead,
//! and the word is put back in the completion. A loan ends with that completion, so a lent operation
//! always asks for one; if the caller did not, it is dropped here.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_core::sync::BiasedLock;
use fabric_core::{Completion, CompletionFlags, Context, ErrorKind, Fault, OpFlags, Result};

/// The most loans of one endpoint, unless its queues are longer.
const USUAL_LIMIT: usize = 1 << 16;

/// An endpoint as its loans know it. Each holds a reference, which also counts them.
pub struct Borrower {
    limit: usize,
}

impl Borrower {
    pub fn new(queue_sizes: usize) -> Arc<Self> {
        Arc::new(Self { limit: queue_sizes.max(USUAL_LIMIT) })
    }
}

/// The lists of an operation under `FI_ASYNC_IOV`.
pub type Kept = Option<Arc<dyn Send + Sync>>;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Pending,
    /// A peek has claimed a message, which the library finds again by this scratch space.
    HoldsMessage,
    /// A multi-receive was canceled but not released: messages may still be landing in it.
    Canceled,
}

struct Loan {
    borrower: Arc<Borrower>,
    context: Context,
    /// As the caller posted it.
    flags: OpFlags,
    stage: Stage,
    _scratch: Vec<usize>,
    lists: Kept,
    /// The id of deferred work.
    work: Option<Context>,
}

/// The loans that end in one completion queue, by the address of their scratch space.
///
/// The queue can outlive an endpoint and still report its operations, so those loans stay.
#[derive(Default)]
pub struct Loans {
    /// Spares the lock to queues that never had a loan.
    used: AtomicBool,
    open: BiasedLock<HashMap<Context, Loan>>,
}

/// Whether this takes or discards a message that a peek has claimed.
fn redeems_claim(flags: OpFlags) -> bool {
    flags.contains(OpFlags::CLAIM) && !flags.contains(OpFlags::PEEK)
}

impl Loans {
    /// The context to give the library for an operation that is about to be posted: `len` bytes of zeros.
    pub fn lend(
        &self,
        borrower: &Arc<Borrower>,
        context: Context,
        flags: OpFlags,
        lists: Kept,
        len: usize,
    ) -> Result<Context> {
        self.used.store(true, Ordering::Release);
        let mut open = self.open.lock();
        if redeems_claim(flags) {
            let found = open.iter_mut().find(|(_, loan)| loan.is(Stage::HoldsMessage, borrower, context));
            let (&scratch, loan) = found.ok_or_else(|| {
                Fault::value(ErrorKind::Invalid, "context", format!("{:#x}", context.0), "has claimed no message")
                    .accepted("that of a peek with FI_CLAIM whose completion has been read")
            })?;
            (loan.flags, loan.stage, loan.lists) = (flags, Stage::Pending, lists);
            return Ok(scratch);
        }
        if Arc::strong_count(borrower) > borrower.limit {
            return Err(ErrorKind::Again.into());
        }
        let mut words = vec![0; len.div_ceil(size_of::<usize>())];
        let scratch = Context::from(words.as_mut_ptr());
        let borrower = borrower.clone();
        open.insert(
            scratch,
            Loan { borrower, context, flags, stage: Stage::Pending, _scratch: words, lists, work: None },
        );
        Ok(scratch)
    }

    /// Makes `lists` last as long as the loan of `scratch`.
    pub fn keep(&self, scratch: Context, lists: Arc<dyn Send + Sync>) {
        self.open.lock().get_mut(&scratch).into_iter().zip([lists]).for_each(|(loan, lists)| loan.lists = Some(lists));
    }

    /// Marks the loan of `scratch` as that of the deferred work `id`.
    pub fn mark_work(&self, scratch: Context, id: Context) {
        self.open.lock().get_mut(&scratch).into_iter().for_each(|loan| loan.work = Some(id));
    }

    pub fn has_work(&self, scratch: Context, id: Context) -> bool {
        self.open.lock().get(&scratch).is_some_and(|loan| loan.work == Some(id))
    }

    /// Ends the loan of deferred work that is over, unless a completion will.
    pub fn end_work(&self, scratch: Context, id: Context, was_canceled: bool) {
        let mut open = self.open.lock();
        let is_silent = |loan: &Loan| was_canceled || !loan.flags.contains(OpFlags::COMPLETION);
        if open.get(&scratch).is_some_and(|loan| loan.work == Some(id) && is_silent(loan)) {
            open.remove(&scratch);
        }
    }

    /// Undoes [`lend`](Self::lend) for an operation that the library refused.
    pub fn take_back(&self, scratch: Context) {
        let mut open = self.open.lock();
        match open.get_mut(&scratch) {
            Some(loan) if redeems_claim(loan.flags) => loan.stage = Stage::HoldsMessage,
            _ => drop(open.remove(&scratch)),
        }
    }

    /// Runs `work` on the scratch space of a pending operation, which meanwhile cannot pass to another.
    pub fn with_pending<R>(
        &self,
        borrower: &Arc<Borrower>,
        context: Context,
        work: impl FnOnce(Context) -> R,
    ) -> Option<R> {
        let open = self.open.lock();
        open.iter().find(|(_, loan)| loan.is(Stage::Pending, borrower, context)).map(|(&scratch, _)| work(scratch))
    }

    /// Gives `completion` the caller's context, and says whether the caller asked to see its success.
    #[inline]
    pub fn settle(&self, completion: &mut Completion, failure: Option<ErrorKind>) -> bool {
        if !self.used.load(Ordering::Acquire) {
            return true;
        }
        let (mut open, scratch) = (self.open.lock(), completion.context);
        let Some(loan) = open.get_mut(&scratch) else { return true };
        completion.context = loan.context;

        let returns_buffer = completion.flags.contains(CompletionFlags::MULTI_RECV);
        let is_wanted = returns_buffer || loan.flags.intersects(OpFlags::COMPLETION | OpFlags::PEEK);
        let takes_more = loan.flags.contains(OpFlags::MULTI_RECV) && !returns_buffer;
        match failure {
            None if loan.flags.contains(OpFlags::PEEK | OpFlags::CLAIM) => loan.stage = Stage::HoldsMessage,
            Some(ErrorKind::Canceled) if takes_more => loan.stage = Stage::Canceled,
            _ if takes_more => {}
            _ => drop(open.remove(&scratch)),
        }
        is_wanted
    }
}

impl Loan {
    fn is(&self, stage: Stage, borrower: &Arc<Borrower>, context: Context) -> bool {
        self.context == context && self.stage == stage && Arc::ptr_eq(&self.borrower, borrower)
    }
}
