use fabric_core::{Caps, Completion, CompletionFlags as Flags, Context, ErrorKind, OpFlags};

use crate::case::{Needs, Topic, needs};
use crate::rig::{Memory, Must, Side};

fn with_minimum(least: usize) -> Needs {
    Needs { min_multi_receive: Some(least), ..needs(Caps::MSG | Caps::MULTI_RECV).ordered() }
}

fn send_all(side: &Side, len: usize, count: usize) {
    side.all_done((0..count).map(|seed| side.send(side.filled(len, seed)).post()));
}

fn post(side: &Side, len: usize) -> (Memory, Context) {
    let buffer = side.empty(len);
    (buffer, side.receive(buffer).flags(OpFlags::MULTI_RECV).post())
}

/// The messages in a buffer up to its release, in the order of their places.
#[track_caller]
fn until_released(side: &Side, (buffer, context): (Memory, Context)) -> Vec<Memory> {
    let mut messages: Vec<Completion> = Vec::new();
    loop {
        let completion = side.done(context);
        messages.extend(completion.flags.contains(Flags::RECV).then_some(completion));
        if completion.flags.contains(Flags::MULTI_RECV) {
            break;
        }
    }
    messages.sort_by_key(|message| message.buffer);
    let offset = |message: &Completion| {
        message.buffer.checked_sub(buffer.span.base.addr()).expect("the message is in the buffer")
    };
    messages.iter().map(|message| buffer.part(offset(message)..offset(message) + message.len)).collect()
}

#[track_caller]
fn assert_sequence(messages: &[Memory], len: usize, count: usize) {
    assert_eq!(
        messages.iter().map(|message| message.len()).collect::<Vec<_>>(),
        vec![len; count],
        "the messages' lengths"
    );
    messages.iter().enumerate().for_each(|(seed, message)| message.holds_pattern(seed));
}

pub(super) fn add(topic: &mut Topic<'_>) {
    for (name, len) in [("packs_small", 64), ("packs_large", 256 << 10)] {
        topic.pair(
            name,
            &format!("Messages of {len} bytes are packed into one buffer, which is released when full."),
            with_minimum(len),
            move |side| _ = (side.meet(), send_all(side, len, 8)),
            move |side| {
                let buffer = post(side, 8 * len);
                side.meet();
                assert_sequence(&until_released(side, buffer), len, 8);
            },
        );
    }
    topic.pair(
        "takes_unexpected",
        "A new buffer takes the messages that were kept.",
        with_minimum(64),
        |side| send_all(side, 64, 8),
        |side| _ = (side.linger(), assert_sequence(&until_released(side, post(side, 512)), 64, 8)),
    );
    topic.pair(
        "minimum",
        "A buffer is released when less than FI_OPT_MIN_MULTI_RECV is left.",
        with_minimum(600),
        |side| _ = (side.meet(), send_all(side, 256, 2)),
        |side| {
            let buffer = post(side, 1024);
            side.meet();
            assert_sequence(&until_released(side, buffer), 256, 2);
        },
    );
    topic.pair(
        "next_buffer",
        "When one buffer is released, messages go on into the next.",
        with_minimum(128),
        |side| _ = (side.meet(), send_all(side, 128, 12)),
        |side| {
            let buffers = [(); 3].map(|()| post(side, 512));
            side.meet();
            assert_sequence(&buffers.map(|buffer| until_released(side, buffer)).concat(), 128, 12);
        },
    );
    topic.pair(
        "release_is_reported",
        "A buffer's release is reported even under selective completion.",
        with_minimum(64).selective(),
        |side| side.all_done((0..2).map(|seed| side.send(side.filled(64, seed)).flags(OpFlags::COMPLETION).post())),
        |side| {
            let (buffer, context) = post(side, 128);
            assert!(side.done(context).flags.contains(Flags::MULTI_RECV));
            buffer.part(64..128).holds_pattern(1);
        },
    );
    topic.solo("cancel", "A multi-receive buffer can be cancelled.", with_minimum(64), |side| {
        let (_, context) = post(side, 1024);
        side.endpoint.cancel(context).must();
        assert_eq!(side.failed(context).error.kind(), ErrorKind::Canceled);
    });
}

pub(super) fn add_promises(topic: &mut Topic<'_>) {
    topic.pair(
        "multi_recv_whole",
        "A message that does not fit the rest of a multi-receive buffer goes whole into the next.",
        with_minimum(8),
        |side| {
            for _ in 0..2 {
                side.meet();
                (0..2).for_each(|seed| _ = side.send(side.filled(100, seed)).delivered().run());
                side.meet();
            }
        },
        |side| {
            let post_both = || [150, 100].map(|len| post(side, len));
            let check = |buffers: [_; 2]| {
                let messages = buffers.map(|buffer| until_released(side, buffer));
                assert_eq!(messages.each_ref().map(Vec::len), [1, 1], "the messages in each buffer");
                assert_sequence(&messages.concat(), 100, 2);
            };
            let early = post_both();
            (0..2).for_each(|_| side.meet());
            check(early);
            (0..2).for_each(|_| side.meet());
            check(post_both());
        },
    );
}
