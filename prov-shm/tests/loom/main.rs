//! The ring and the doorbell under every interleaving and ordering that loom can produce.
//!
//! These are the library's own source files, over loom's atomics.

#![allow(dead_code, reason = "the models need only a part of each file")]

#[path = "../../src/doorbell.rs"]
mod doorbell;
#[path = "../../src/ring.rs"]
mod ring;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use doorbell::{Doorbell, Drowse, Watch};
use ring::{Memory, Reader, Writer};
use sync::AtomicU64;

mod sync {
    use std::sync::atomic::Ordering::{AcqRel, SeqCst};

    pub use loom::sync::atomic::{AtomicU64, fence};

    loom::lazy_static! {
        static ref STORE_BUFFERS: AtomicU64 = AtomicU64::new(0);
    }

    /// Orders nothing against an ordinary fence. Whichever of a light fence and a second look comes
    /// later sees what came before the other, since store buffers drain in the meantime.
    pub fn light_fence() {
        STORE_BUFFERS.fetch_add(0, AcqRel);
    }

    pub fn wait_for_second_look() {
        light_fence();
        fence(SeqCst);
    }
}

const LINES: usize = 5;

#[derive(Default)]
struct Lane {
    stamps: [AtomicU64; LINES],
    /// loom reports any access to these that the ring has not ordered.
    bodies: [UnsafeCell<u32>; LINES],
    head: AtomicU64,
    data: Doorbell,
    room: Doorbell,
}

impl Memory for Arc<Lane> {
    fn lines(&self) -> usize {
        LINES
    }

    fn stamp(&self, line: usize) -> &AtomicU64 {
        &self.stamps[line]
    }

    fn head(&self) -> &AtomicU64 {
        &self.head
    }
}

fn model(preemptions: Option<usize>, body: fn(Arc<Lane>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(move || {
        sync::light_fence();
        body(Arc::default());
    });
}

/// Writes a record whose label is its length. Its later lines start with what the stamps of those
/// lines will be in the next lap, but for a label that no record has.
fn write(writer: &mut Writer<Arc<Lane>>, lines: usize, value: u32) -> bool {
    if let Some(line) = writer.place_line().filter(|_| lines == 1) {
        let lane = writer.memory().clone();
        // SAFETY: loom checks it.
        writer.commit_line(1, || lane.bodies[line].with_mut(|body| unsafe { *body = value }));
        return true;
    }
    if !writer.fits(lines) {
        writer.refresh().unwrap();
    }
    let Some(first) = writer.make_place(lines) else { return false };
    for line in first..first + lines {
        // SAFETY: loom checks it.
        writer.memory().bodies[line].with_mut(|body| unsafe { *body = value });
        if line > first {
            let next_lap = writer.position() + (line - first + LINES) as u64;
            writer.memory().stamps[line].store(next_lap << 32 | 99, std::sync::atomic::Ordering::Relaxed);
        }
    }
    writer.commit(lines, lines as u32);
    true
}

fn read(reader: &mut Reader<Arc<Lane>>) -> Option<u32> {
    // SAFETY: loom checks it.
    let take = |line: usize, label| (label == 1).then(|| reader.memory().bodies[line].with(|body| unsafe { *body }));
    let value = reader.lines(1).next_if(take);
    if value.is_some() {
        reader.advance(1);
        reader.release();
        return value;
    }
    let lines = reader.peek()? as usize;
    let first = reader.locate(lines).unwrap();
    // SAFETY: loom checks it.
    let body = |line: usize| reader.memory().bodies[line].with(|body| unsafe { *body });
    let value = body(first);
    assert_eq!(body(first + lines - 1), value);
    reader.advance(lines);
    reader.release();
    Some(value)
}

fn stream(lane: Arc<Lane>, lengths: &'static [usize]) {
    let mut writer = Writer::new(lane.clone());
    let writing = thread::spawn(move || {
        for (value, &lines) in (1..).zip(lengths) {
            while !write(&mut writer, lines, value) {
                thread::yield_now();
            }
        }
    });
    let mut reader = Reader::new(lane);
    for expected in 1..=lengths.len() as u32 {
        let value = loop {
            match read(&mut reader) {
                Some(value) => break value,
                None => thread::yield_now(),
            }
        };
        assert_eq!(value, expected);
    }
    writing.join().unwrap();
    assert_eq!(read(&mut reader), None);
}

#[test]
fn records_arrive_whole_and_old_payload_is_no_stamp() {
    model(Some(2), |lane| stream(lane, &[2, 2, 1, 1]));
}

#[test]
fn a_line_is_written_again_only_after_it_was_read() {
    model(Some(2), |lane| stream(lane, &[1; 7]));
}

#[test]
fn a_record_that_does_not_fit_the_end_wraps() {
    model(Some(2), |lane| stream(lane, &[2, 2, 2]));
}

/// What the sleeper has told the ringer before the race begins.
#[derive(Clone, Copy)]
enum Before {
    Awake,
    Polling,
    PollingThenSlept,
}

fn prepare(doorbell: &Doorbell, before: Before) -> Watch {
    let mut watch = Watch::default();
    if !matches!(before, Before::Awake) {
        watch.poll(doorbell);
    }
    watch
}

fn fall_asleep(watch: &mut Watch, doorbell: &Doorbell) {
    let mut drowse = Drowse::default();
    watch.sleep(doorbell, &mut drowse);
    if drowse.finish() {
        sync::wait_for_second_look();
    }
}

fn race_for_data(lane: Arc<Lane>, before: Before) {
    let mut watch = prepare(&lane.data, before);
    let mut writer = Writer::new(lane.clone());
    let writing = thread::spawn(move || write(&mut writer, 1, 1) && writer.memory().data.ring());
    let reader = Reader::new(lane.clone());
    let mut seen = false;
    if matches!(before, Before::PollingThenSlept) {
        fall_asleep(&mut watch, &lane.data);
        seen = reader.is_ready();
        watch.wake(&lane.data);
    }
    fall_asleep(&mut watch, &lane.data);
    seen |= reader.is_ready();
    assert!(writing.join().unwrap() || seen, "the reader sleeps on a record");
}

#[test]
fn a_reader_never_sleeps_on_a_record() {
    model(None, |lane| race_for_data(lane, Before::Awake));
    model(None, |lane| race_for_data(lane, Before::Polling));
    model(None, |lane| race_for_data(lane, Before::PollingThenSlept));
}

fn race_for_room(lane: Arc<Lane>, before: Before) {
    let mut watch = prepare(&lane.room, before);
    let mut writer = Writer::new(lane.clone());
    while write(&mut writer, 1, 1) {}
    let mut reader = Reader::new(lane.clone());
    let reading = thread::spawn(move || read(&mut reader).is_some() && reader.memory().room.ring());
    fall_asleep(&mut watch, &lane.room);
    let seen = write(&mut writer, 1, 2);
    assert!(reading.join().unwrap() || seen, "the writer sleeps with room to spare");
}

#[test]
fn a_writer_never_sleeps_with_room() {
    model(None, |lane| race_for_room(lane, Before::Awake));
    model(None, |lane| race_for_room(lane, Before::Polling));
}

#[test]
#[should_panic = "the reader sleeps on a record"]
fn the_model_notices_a_missing_second_look() {
    model(None, |lane| {
        prepare(&lane.data, Before::Polling);
        // This watch does not know that the ringer was excused.
        race_for_data(lane, Before::Awake);
    });
}
