//! Finding what `fi_cancel` names, at a cost that does not grow with the queues.

use std::collections::BTreeSet;

use fabric_core::Context;

use super::operation::{Awaits, Operation};
use super::operations::Operations;
use super::{ContextId, Engine};

/// The operations by their contexts. Only a program that cancels pays for it.
///
/// It is not told when an operation ends, so an entry is only a place to look.
#[derive(Default)]
pub(super) struct CancelIndex(Option<BTreeSet<(usize, u32)>>);

impl CancelIndex {
    /// Adds an operation, which is one of `live`.
    #[inline]
    pub(super) fn note(&mut self, context: Context, id: u32, live: usize) {
        if self.0.is_some() {
            self.add(context, id, live);
        }
    }

    #[cold]
    fn add(&mut self, context: Context, id: u32, live: usize) {
        // Once most entries are stale, the next cancel can afford to make a new index.
        self.0.take_if(|entries| entries.len() > 2 * live + 64);
        if let Some(entries) = &mut self.0 {
            entries.insert((context.0, id));
        }
    }

    fn find(&mut self, operations: &Operations, ctx: ContextId, context: Context) -> Option<u32> {
        if operations.is_empty() {
            return None;
        }
        let all = || operations.iter().map(|(id, operation)| (operation.context.0, id as u32)).collect();
        let is_waiting = |operation: &Operation| {
            (operation.origin.ctx, operation.context) == (ctx, context)
                && operation.awaits.contains(Awaits::START)
                && !operation.is_first_inject
        };
        let entries = self.0.get_or_insert_with(all);
        let mut ids = entries.range((context.0, 0)..=(context.0, u32::MAX)).map(|&(_, id)| id);
        let id = ids.find(|&id| operations.get(id as usize).is_some_and(is_waiting))?;
        entries.remove(&(context.0, id));
        Some(id)
    }
}

impl Engine {
    /// Cancels one receive, or one operation that has not started.
    pub(crate) fn cancel(&mut self, ctx: ContextId, context: Context) -> bool {
        if self.state.cancel_receive(ctx, context) {
            return true;
        }
        let found = self.state.cancel_index.find(&self.state.operations, ctx, context);
        if let Some(id) = found {
            self.state.cancel_operation(id);
        }
        self.answer();
        found.is_some()
    }
}
