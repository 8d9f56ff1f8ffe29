use fabric_core::{
    Access, AtomicClass as Class, AtomicOp as Op, Caps, Code, CompletionFlags as Flags, Datatype as Type, ErrorKind,
    Order, RemoteSpan,
};

use super::rma::BOTH;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, refusal};
use crate::worker::skip;

/// Triples of the target, the operand and the value to compare with. They are small enough for
/// every type to hold each result, and cover each outcome of each comparison.
const SAMPLES: [[i64; 3]; 6] = [[6, 3, 6], [6, 5, 2], [7, 0, 9], [0, 0, 0], [9, 9, 12], [0, 4, 1]];

/// The manual's definition of each operation.
fn result_of(op: Op, [target, operand, compare]: [i64; 3]) -> i64 {
    let swap_if = |condition| if condition { operand } else { target };
    match op {
        Op::MIN => target.min(operand),
        Op::MAX => target.max(operand),
        Op::SUM => target + operand,
        Op::DIFF => target - operand,
        Op::PROD => target * operand,
        Op::LOR => (target != 0 || operand != 0).into(),
        Op::LAND => (target != 0 && operand != 0).into(),
        Op::LXOR => ((target != 0) != (operand != 0)).into(),
        Op::BOR => target | operand,
        Op::BAND => target & operand,
        Op::BXOR => target ^ operand,
        Op::READ => target,
        Op::WRITE => operand,
        Op::CSWAP => swap_if(compare == target),
        Op::CSWAP_NE => swap_if(compare != target),
        Op::CSWAP_LE => swap_if(compare <= target),
        Op::CSWAP_LT => swap_if(compare < target),
        Op::CSWAP_GE => swap_if(compare >= target),
        Op::CSWAP_GT => swap_if(compare > target),
        _ => operand & compare | target & !compare,
    }
}

/// `value` as an element, for the types that Rust has.
fn encode(datatype: Type, value: i64) -> Option<Vec<u8>> {
    Some(match datatype {
        Type::FLOAT => (value as f32).to_ne_bytes().into(),
        Type::DOUBLE => (value as f64).to_ne_bytes().into(),
        Type::FLOAT_COMPLEX => [value as f32, 0.0].map(f32::to_ne_bytes).concat(),
        Type::DOUBLE_COMPLEX => [value as f64, 0.0].map(f64::to_ne_bytes).concat(),
        _ if datatype.0 <= Type::UINT64.0 || matches!(datatype, Type::INT128 | Type::UINT128) => {
            i128::from(value).to_le_bytes()[..datatype.size()?].into()
        }
        _ => return None,
    })
}

/// The most elements of such an operation; the case is skipped if that is not enough.
fn require(side: &Side, class: Class, datatype: Type, op: Op, least: usize) -> usize {
    let limit = side.domain.atomic_limit(class, datatype, op).unwrap_or(0);
    if limit < least { skip(format_args!("not offered: {op} on {least} of {datatype}")) } else { limit }
}

/// Does one operation on fresh elements, and checks what it fetched and what it left.
#[track_caller]
fn check(
    side: &Side,
    remote: RemoteSpan,
    (class, datatype, op): (Class, Type, Op),
    [before, operands, compare, after]: [&[u8]; 4],
) {
    let (fetched, left) = (side.empty(before.len()), side.empty(before.len()));
    side.write(side.holding(before), remote).delivered().run();
    let atomic = side.atomic(datatype, op, side.holding(operands), remote).delivered();
    match class {
        Class::Update => atomic,
        Class::Fetch => atomic.result(fetched),
        Class::Compare => atomic.result(fetched).compare(side.holding(compare)),
    }
    .run();
    side.read(left, remote).run();
    assert_eq!(left.bytes(), after, "the target after {op} ({class:?}) on {datatype} {before:?} with {operands:?}");
    assert!(
        class == Class::Update || fetched.bytes() == before,
        "{op} on {datatype} fetched {:?}, not {before:?}",
        fetched.bytes()
    );
}

fn words(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    values.into_iter().flat_map(u64::to_ne_bytes).collect()
}

fn serve(side: &Side) {
    side.share(side.holding(&[0; 8192]), BOTH);
}

pub(super) fn add(topic: &mut Topic<'_>) {
    let atomic = needs(Caps::ATOMIC | Caps::RMA);
    for op in Op::all() {
        let name = op.to_string().trim_start_matches("FI_").trim_start_matches("ATOMIC_").to_ascii_lowercase();
        let initiator = move |side: &Side| {
            let remote = side.remote();
            let kinds = [Class::Update, Class::Fetch, Class::Compare]
                .into_iter()
                .flat_map(|class| Type::all().map(move |datatype| (class, datatype)));
            let offered = |&(class, datatype): &_| {
                encode(datatype, 0).is_some() && side.domain.atomic_limit(class, datatype, op).is_ok()
            };
            let kinds: Vec<_> = kinds.filter(offered).collect();
            if kinds.is_empty() {
                skip(format_args!("not offered: {op}"));
            }
            for ((class, datatype), sample) in kinds.into_iter().flat_map(|kind| SAMPLES.map(|sample| (kind, sample))) {
                let values = [sample[0], sample[1], sample[2], result_of(op, sample)]
                    .map(|value| encode(datatype, value).unwrap_or_default());
                check(side, remote, (class, datatype, op), values.each_ref().map(Vec::as_slice));
            }
        };
        topic.pair(
            &format!("op_{name}"),
            &format!("{op} does as defined, in every type and call that offers it."),
            atomic,
            initiator,
            serve,
        );
    }
    shapes(topic, atomic);
    guarantees(topic, atomic);
}

fn shapes(topic: &mut Topic<'_>, atomic: crate::case::Needs) {
    let signedness = |side: &Side| {
        let (remote, minus_one, one) = (side.remote(), (-1i32).to_ne_bytes(), 1i32.to_ne_bytes());
        for (datatype, least) in [(Type::INT32, minus_one), (Type::UINT32, one)] {
            require(side, Class::Update, datatype, Op::MIN, 1);
            check(side, remote, (Class::Update, datatype, Op::MIN), [&one, &minus_one, &[], &least]);
        }
    };
    topic.pair("signedness", "A comparison respects the sign of its type.", atomic, signedness, serve);
    let complex = |side: &Side| {
        require(side, Class::Fetch, Type::DOUBLE_COMPLEX, Op::PROD, 1);
        let [a, b, product] =
            [[1., 2.], [3., 4.], [-5., 10.]].map(|parts: [f64; 2]| parts.map(f64::to_ne_bytes).concat());
        check(side, side.remote(), (Class::Fetch, Type::DOUBLE_COMPLEX, Op::PROD), [&a, &b, &[], &product]);
    };
    topic.pair("complex", "A product of complex numbers mixes their parts.", atomic, complex, serve);
    let most = |side: &Side| {
        let count = require(side, Class::Fetch, Type::UINT64, Op::SUM, 2).min(1024) as u64;
        let [before, operands, after] = [1, 2, 3].map(|factor| words((0..count).map(|index| index * factor)));
        check(side, side.remote(), (Class::Fetch, Type::UINT64, Op::SUM), [&before, &operands, &[], &after]);
    };
    topic.pair("most_elements", "An operation can have as many elements as the query says.", atomic, most, serve);
    let elementwise = |side: &Side| {
        require(side, Class::Compare, Type::UINT64, Op::CSWAP, 3);
        let lists = [[1, 2, 3], [7, 8, 9], [1, 0, 3], [7, 2, 9]].map(words);
        check(side, side.remote(), (Class::Compare, Type::UINT64, Op::CSWAP), lists.each_ref().map(Vec::as_slice));
    };
    topic.pair("compare_each", "Each element of a compare is decided by itself.", atomic, elementwise, serve);
    let vectors = |side: &Side| {
        require(side, Class::Fetch, Type::UINT64, Op::WRITE, 3);
        let (remote, results) = (side.remote(), vec![side.empty(16), side.empty(8)]);
        side.write(side.holding(&words([1, 2, 3])), remote).delivered().run();
        let operands = vec![side.holding(&words([4])), side.holding(&words([5, 6]))];
        side.atomic(Type::UINT64, Op::WRITE, operands, remote).result(results.clone()).run();
        assert_eq!([results[0].bytes(), results[1].bytes()].concat(), words([1, 2, 3]));
        let left = side.empty(24);
        side.read(left, remote).run();
        left.holds(&words([4, 5, 6]));
    };
    topic.pair(
        "vectors",
        "Operands and results can each come in several arrays.",
        atomic.hints(|hints| hints.tx.iov_limit = 2),
        vectors,
        serve,
    );
    topic.pair(
        "inject",
        "An injected atomic takes effect, and gives no completion.",
        atomic,
        |side| {
            require(side, Class::Update, Type::UINT64, Op::SUM, 1);
            let operand = side.holding(&words([5]));
            side.atomic(Type::UINT64, Op::SUM, operand, side.remote()).inject();
            operand.set(&[0; 8]);
        },
        |side| {
            let memory = side.share(side.holding(&words([1])), BOTH);
            side.until("the sum", || (memory.word() == 6).then_some(()));
        },
    );
    topic.solo("query_refuses", "The query refuses a bitwise operation on floats.", atomic, |side| {
        assert_eq!(
            refusal(side.domain.atomic_limit(Class::Update, Type::DOUBLE, Op::BOR)).kind(),
            ErrorKind::Unsupported
        );
    });
}

fn guarantees(topic: &mut Topic<'_>, atomic: crate::case::Needs) {
    /// Adds one `count` times, with all outstanding at once, and gives what each fetched.
    fn count_up(side: &Side, remote: RemoteSpan, peer: fabric_core::Addr, count: usize) -> Vec<u64> {
        require(side, Class::Fetch, Type::UINT64, Op::SUM, 1);
        let (one, results) = (side.holding(&words([1])), (0..count).map(|_| side.empty(8)).collect::<Vec<_>>());
        side.all_done(
            results
                .iter()
                .map(|&result| side.atomic(Type::UINT64, Op::SUM, one, remote).result(result).peer(peer).post()),
        );
        results.into_iter().map(|result| result.word()).collect()
    }
    topic.pair(
        "contended",
        "Updates from two initiators are never lost.",
        atomic,
        |side| _ = (count_up(side, side.remote(), side.peer, 500), side.meet()),
        |side| {
            let memory = side.holding(&words([0]));
            let region = side.register(&[memory], BOTH).must();
            side.publish(&region, 8);
            count_up(side, RemoteSpan { address: region.base(), len: 8, key: region.key() }, side.own_addr(), 500);
            side.meet();
            assert_eq!(memory.word(), 1000);
        },
    );
    let in_order = |side: &Side| assert!(count_up(side, side.remote(), side.peer, 200).into_iter().eq(0..200));
    let orders = Order::ATOMIC_RAR | Order::ATOMIC_RAW | Order::ATOMIC_WAR | Order::ATOMIC_WAW;
    topic.pair(
        "order",
        "Under the atomic orders, operations take effect in the order of their calls.",
        atomic.order(orders),
        in_order,
        serve,
    );
    let flags = |side: &Side| {
        require(side, Class::Fetch, Type::UINT64, Op::SUM, 1);
        let (remote, told) = (side.remote(), Flags::ATOMIC | Flags::READ | Flags::WRITE);
        let add = || side.atomic(Type::UINT64, Op::SUM, side.holding(&words([1])), remote);
        assert_eq!(add().run().flags & told, Flags::ATOMIC | Flags::WRITE);
        assert!(add().result(side.empty(8)).run().flags.contains(Flags::ATOMIC | Flags::READ));
    };
    topic.pair("flags", "A completion tells an update from a fetch.", atomic, flags, serve);
    topic.pair(
        "rights",
        "An atomic update needs FI_REMOTE_WRITE, and fails without it.",
        atomic,
        |side| {
            require(side, Class::Fetch, Type::UINT64, Op::SUM, 1);
            side.atomic(Type::UINT64, Op::SUM, side.holding(&words([1])), side.remote()).result(side.empty(8)).error();
            side.meet();
        },
        |side| {
            let memory = side.share(side.holding(&words([3])), Access::REMOTE_READ);
            side.meet();
            assert_eq!(memory.word(), 3);
        },
    );
}
