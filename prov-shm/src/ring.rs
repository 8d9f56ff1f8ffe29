//! A queue of records from one writer to one reader, counted in cache lines.
//!
//! A record starts on a line, with a *stamp*: its position in the stream and a label. The reader
//! watches the place of the next stamp, so a record of one line costs one transfer between cores.
//! The reader's *head* tells the writer which lines it may use again. Each side keeps its own
//! position to itself, and believes nothing that would take it out of the ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::AtomicU64;

/// The label that sends the reader back to the first line.
const WRAP: u32 = u32::MAX;

/// Lines that a record leaves free: one for a last word, and one to clear after that.
const SPARE: u64 = 2;

/// Where a ring lies. It starts as zeros.
pub(crate) trait Memory {
    /// The number of lines.
    fn lines(&self) -> usize;
    /// The first word of a line.
    fn stamp(&self, line: usize) -> &AtomicU64;
    /// The number of lines that the reader has finished with.
    fn head(&self) -> &AtomicU64;
}

/// The other side wrote something impossible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corrupt(pub &'static str);

/// The writing side.
pub(crate) struct Writer<M> {
    memory: M,
    line: usize,
    position: u64,
    /// The head as last read.
    head: u64,
    /// Records stay within this many lines.
    window: usize,
    /// Before this position, a line may start with old payload that could pass for a stamp.
    littered_until: u64,
    /// Before this position, a record of one line needs no other check.
    clear_until: u64,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self { window: memory.lines(), memory, line: 0, position: 0, head: 0, littered_until: 0, clear_until: 0 }
    }

    #[inline(always)]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the next record starts, unless it wraps.
    #[inline(always)]
    pub fn next_line(&self) -> usize {
        self.line
    }

    /// The number of lines written so far.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether the reader had finished with everything at the last [`refresh`](Self::refresh).
    pub fn is_drained(&self) -> bool {
        self.head == self.position
    }

    /// How many lines the reader had not finished with at the last [`refresh`](Self::refresh).
    pub fn unread_lines(&self) -> usize {
        (self.position - self.head) as usize
    }

    /// A reader of those lines, which must release none.
    pub fn unread(&self) -> Reader<M>
    where
        M: Clone,
    {
        let line = (self.head % self.memory.lines() as u64) as usize;
        Reader { memory: self.memory.clone(), line, position: self.head }
    }

    /// Uses only the first `lines`, so that the rest is never touched. An empty ring then has room
    /// for any record of less than half of them.
    pub fn set_window(&mut self, lines: usize) {
        self.window = lines.min(self.memory.lines());
        self.clear_until = 0;
    }

    /// The line at which a record of `lines` can be written with no more ado.
    #[inline(always)]
    pub fn place(&self, lines: usize) -> Option<usize> {
        (self.line + lines <= self.window && self.has_room(lines)).then_some(self.line)
    }

    /// As [`place`](Self::place), but wraps if it must. The caller then commits a record.
    pub fn make_place(&mut self, lines: usize) -> Option<usize> {
        let skipped = self.memory.lines() - self.line;
        if self.line + lines > self.window && self.has_room(skipped + lines) {
            self.commit(skipped, WRAP);
        }
        self.place(lines)
    }

    /// Whether [`make_place`](Self::make_place) would succeed.
    pub fn fits(&self, lines: usize) -> bool {
        let skipped = if self.line + lines > self.window { self.memory.lines() - self.line } else { 0 };
        lines <= self.window && self.has_room(skipped + lines)
    }

    /// Publishes the record that was placed, whose label is neither 0 nor all ones. One record of
    /// one line can follow any placed record, even if the ring is then full.
    #[inline(always)]
    pub fn commit(&mut self, lines: usize, label: u32) {
        let (line, position) = (self.line, self.position);
        self.position += lines as u64;
        self.line = if line + lines == self.memory.lines() { 0 } else { line + lines };
        if self.position < self.littered_until {
            self.memory.stamp(self.line).store(0, Relaxed);
        }
        if lines > 1 {
            self.littered_until = self.position + self.memory.lines() as u64;
        }
        self.memory.stamp(line).store(position << 32 | u64::from(label), Release);
        let before_the_end = self.position + self.window.saturating_sub(self.line + 1) as u64;
        let while_room = self.head + self.memory.lines() as u64 - SPARE;
        self.clear_until = if self.position < self.littered_until { 0 } else { before_the_end.min(while_room) };
    }

    /// A shorter way to [`place`](Self::place) one line, which may decline although there is room.
    #[inline(always)]
    pub fn place_line(&self) -> Option<usize> {
        (self.position < self.clear_until).then_some(self.line)
    }

    /// At least this many lines, from the next on, are free.
    #[inline(always)]
    pub fn clear_lines(&self) -> usize {
        self.clear_until.saturating_sub(self.position) as usize
    }

    /// How many lines, from the next to the end of the window, the reader had finished with.
    #[inline(always)]
    pub fn free_lines(&self) -> usize {
        self.window.saturating_sub(self.line).min(self.memory.lines() - self.unread_lines())
    }

    /// Publishes the record of [`place_line`](Self::place_line), once `write` has written it. That comes last, since
    /// all would have to be loaded again after its stores.
    #[inline(always)]
    pub fn commit_line(&mut self, label: u32, write: impl FnOnce()) {
        let (line, position) = (self.line, self.position);
        (self.line, self.position) = (line + 1, position + 1);
        let stamp = self.memory.stamp(line);
        write();
        stamp.store(position << 32 | u64::from(label), Release);
    }

    /// Reads the head. Returns whether it has moved.
    pub fn refresh(&mut self) -> Result<bool, Corrupt> {
        let head = self.memory.head().load(Acquire);
        if !(self.head..=self.position).contains(&head) {
            return Err(Corrupt("it acknowledged what was never sent"));
        }
        Ok(std::mem::replace(&mut self.head, head) != head)
    }

    #[inline(always)]
    fn has_room(&self, lines: usize) -> bool {
        self.position - self.head + lines as u64 + SPARE <= self.memory.lines() as u64
    }
}

/// The reading side.
pub(crate) struct Reader<M> {
    memory: M,
    line: usize,
    position: u64,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, line: 0, position: 0 }
    }

    #[inline(always)]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the next record starts, unless it wraps.
    #[inline(always)]
    pub fn next_line(&self) -> usize {
        self.line
    }

    /// The number of lines read so far.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// A cursor over up to `most` records of one line. The caller then [advances](Self::advance) by its count.
    #[inline(always)]
    pub fn lines(&self, most: usize) -> Lines<'_, M> {
        let end = self.memory.lines().min(self.line + most);
        Lines { memory: &self.memory, first: self.line, line: self.line, end, position: self.position << 32 }
    }

    /// Whether anything has been published.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.label().is_some()
    }

    /// The label of the next record.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u32> {
        let label = self.label()?;
        if label != WRAP {
            return Some(label);
        }
        self.advance(self.memory.lines() - self.line);
        self.label()
    }

    /// The first line of the next record, which claims to have `lines`.
    #[inline(always)]
    pub fn locate(&self, lines: usize) -> Result<usize, Corrupt> {
        if self.line + lines <= self.memory.lines() { Ok(self.line) } else { Err(Corrupt("a record overran its ring")) }
    }

    /// Steps over a record that was located.
    #[inline(always)]
    pub fn advance(&mut self, lines: usize) {
        self.position += lines as u64;
        self.line = if self.line + lines >= self.memory.lines() { 0 } else { self.line + lines };
    }

    /// Gives the lines so far back to the writer.
    #[inline(always)]
    pub fn release(&self) {
        self.memory.head().store(self.position, Release);
    }

    #[inline(always)]
    fn label(&self) -> Option<u32> {
        let stamp = self.memory.stamp(self.line).load(Acquire);
        ((stamp >> 32) as u32 == self.position as u32 && stamp as u32 != 0).then_some(stamp as u32)
    }
}

/// Steps over records whose places do not depend on each other's labels, so that the processor can fetch several at once.
pub(crate) struct Lines<'a, M> {
    memory: &'a M,
    first: usize,
    line: usize,
    end: usize,
    /// As it is in a stamp.
    position: u64,
}

impl<M: Memory> Lines<'_, M> {
    /// Steps over the next record if `take` knows it for one of one line. `take` gets the line and the label; or, where
    /// there is no record yet, 0 or a number too large for a label.
    #[inline(always)]
    pub fn next_if<T>(&mut self, take: impl FnOnce(usize, u64) -> Option<T>) -> Option<T> {
        let line = Some(self.line).filter(|&line| line < self.end)?;
        let taken = take(line, self.memory.stamp(line).load(Acquire) ^ self.position)?;
        (self.line, self.position) = (line + 1, self.position.wrapping_add(1 << 32));
        Some(taken)
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.line - self.first
    }
}
