//! The device's parsers under a fuzzer. Each function panics where one is at fault.

use std::sync::{LazyLock, Mutex};

use zerocopy::{FromBytes, IntoBytes};

use super::channel::Channel;
use super::greeting::Greeting;
use super::mailbox::Mailbox;
use super::packet::{self, PIECE_LEN, Request};
use super::socket::Socket;
use super::target::answer;
use super::*;

const SHAPE: MailboxShape = MailboxShape { credits: 2, message_len: 64 };

/// A greeting that is taken is of this job, has a mailbox that can exist, and has no other spelling.
pub fn greetings(input: &[u8]) {
    let credentials = Credentials::default();
    let usual = Greeting { name: Name { node: 0, cdm_id: 7 }, credentials, shape: SHAPE }.to_bytes();
    let changed = usual.iter().zip(input.iter().chain(std::iter::repeat(&0))).map(|(byte, change)| byte ^ change);
    for packet in [input.to_vec(), changed.collect()] {
        match Greeting::read(&packet, credentials) {
            Ok(greeting) => {
                assert!(greeting.shape.credits <= MAX_CREDITS && greeting.shape.message_len <= MAX_SMSG_LEN);
                assert_eq!(greeting.to_bytes(), packet);
            }
            Err(_) => assert_ne!(packet, usual),
        }
    }
}

const UNTOUCHED: u8 = 0x5a;

/// Three pages, of which the first is not registered, the second may be written and the third only read.
struct Target {
    start: usize,
    registrations: [Registration; 2],
}

impl Target {
    fn new() -> Self {
        let pages = vec![UNTOUCHED; 4 * PAGE_LEN].leak();
        let start = pages.as_mut_ptr().expose_provenance().next_multiple_of(PAGE_LEN);
        let registrations = [(1, true), (2, false)].map(|(page, writes)| {
            let (first, rights) =
                (start + page * PAGE_LEN, Rights { local_write: writes, remote_read: true, remote_write: writes });
            let node = Node { id: u16::MAX, ..Node::default() };
            // SAFETY: the pages are leaked, and are no reference's.
            unsafe { Registration::new(&node, 0, first..first + PAGE_LEN, rights, &Injector::default()) }
                .expect("a node has room")
        });
        Self { start, registrations }
    }

    /// Runs `work`, and gives the page that may be written. The others must be as they were.
    fn after(work: impl FnOnce(&Self)) -> Vec<u8> {
        static TARGET: LazyLock<Mutex<Target>> = LazyLock::new(|| Mutex::new(Target::new()));
        let target = TARGET.lock().expect("no run has failed");
        work(&target);
        // SAFETY: the pages are leaked, and the device writes them only within `work`.
        let pages = unsafe {
            std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(target.start), 3 * PAGE_LEN)
        };
        let (before, rest) = pages.split_at_mut(PAGE_LEN);
        let (writable, behind) = rest.split_at_mut(PAGE_LEN);
        assert!(*before == [UNTOUCHED; PAGE_LEN] && *behind == [UNTOUCHED; PAGE_LEN]);
        let written = writable.to_vec();
        writable.fill(UNTOUCHED);
        written
    }
}

/// A request stays within its registration and its rights, and one that is refused has touched nothing.
pub fn requests(input: &[u8]) {
    let mut is_refused = false;
    let written = Target::after(|target| {
        let (mut packet, mut reach) = (input.to_vec(), None);
        // No input could guess a handle, or where the pages are.
        if let Ok((mut request, _)) = Request::read_from_prefix(input) {
            let (page, offset) = (request.handle as usize % 3, request.address as usize);
            request.handle = target.registrations.get(page).map_or(request.handle, |it| it.handle().0);
            request.address = request.address.wrapping_add(target.start as u64);
            packet[..size_of::<Request>()].copy_from_slice(request.as_bytes());
            let len = usize::from(request.len);
            reach = offset.checked_sub((page + 1) * PAGE_LEN).filter(|_| page < 2).map(|at| at.saturating_add(len));
        }
        let outcome = answer(0, &packet, &mut [0; PIECE_LEN]);
        is_refused = outcome.is_err();
        assert!(is_refused || reach.is_some_and(|end| end <= PAGE_LEN));
    });
    assert!(!is_refused || written == [UNTOUCHED; PAGE_LEN]);
}

/// Replies fill no more than a read has asked for, and end it at most once.
pub fn replies(input: &[u8]) {
    const LEN: usize = 8;
    let written = Target::after(|target| {
        let (socket, _peer) = Socket::pair().expect("there are descriptors");
        let (mailbox, _) = Mailbox::create(SHAPE).expect("there are descriptors");
        let (mut channel, mut scratch) = (Channel::new(socket.into(), mailbox, 0, Timing::default()), [0; LEN]);
        let room = Local { address: target.start + PAGE_LEN, handle: Some(target.registrations[0].handle()) };
        let post =
            Post { transfer: Transfer::Get(Path::Fma, room, LEN), remote_address: 0, remote_handle: MemoryHandle(0) };
        // SAFETY: the destination is leaked.
        unsafe { channel.post(post, false, &mut scratch) };
        let is_taken = channel.take_reply(input).is_some();
        assert!(channel.take_reply(input).is_none() && channel.step(&mut scratch) == usize::from(is_taken));
        assert!(channel.finished.pop_front() != Some(Ok(())) || input.len() == size_of::<packet::Reply>() + LEN);
    });
    assert!(written[LEN..] == [UNTOUCHED; PAGE_LEN - LEN]);
}

/// Whatever a sender leaves in a mailbox, a message lies within its slot.
pub fn mailboxes(input: &[u8]) {
    let (mailbox, file) = Mailbox::create(SHAPE).expect("there are descriptors");
    rustix::io::pwrite(&file, input, 0).expect("the file can be written");
    for number in [0, 1, mailbox.sent().get()] {
        if let Ok((_, bytes)) = mailbox.message(number) {
            let mut contents = vec![0; rustix::fs::fstat(&file).expect("the file is open").st_size as usize];
            rustix::io::pread(&file, &mut contents[..], 0).expect("the file can be read");
            let offset = bytes.as_ptr().addr() - std::ptr::from_ref(mailbox.sent()).addr();
            assert!(bytes.len() <= SHAPE.message_len as usize && contents[offset..].starts_with(bytes));
        }
    }
}
