//! Writes with CQ data that the device does.

use super::*;

const WIDE: u64 = 0xfedc_ba98_7654_3210;

/// The target's region has the key 1.
fn ready(hosts: &Hosts, memory: &mut [u8]) -> (Side, Side, Region) {
    let (mut initiator, mut target) = hosts.linked();
    let region = target.register(memory, 1).unwrap();
    initiator.resolve_for_data(&mut target, 1);
    hosts.cards[0].take_record();
    (initiator, target, region)
}

/// Those of the queue pair that has taken a write with an immediate, if any has.
fn opcodes(hosts: &Hosts) -> Vec<u32> {
    let requests = hosts.cards[0].take_record().requests;
    let pair = requests.iter().find(|it| it.opcode == IBV_WR_RDMA_WRITE_WITH_IMM).map(|it| it.qp_num);
    requests.iter().filter(|it| Some(it.qp_num) == pair).map(|it| it.opcode).collect()
}

fn next_data(target: &mut Side) -> (usize, u64) {
    let entry = target.finish_alone().unwrap();
    assert_eq!(entry.flags, CompletionFlags::RMA | CompletionFlags::REMOTE_WRITE | CompletionFlags::REMOTE_CQ_DATA);
    (entry.len, entry.data)
}

#[test]
fn it_keeps_its_eight_bytes_and_is_the_immediate_where_it_fits() {
    let (hosts, mut memory) = (Hosts::usual(), vec![0; 65_536]);
    let (mut initiator, mut target, _region) = ready(&hosts, &mut memory);
    let (narrow, wide) = (&[IBV_WR_RDMA_WRITE_WITH_IMM][..], &[IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM][..]);
    for (data, requests) in [(WIDE, wide), (0, narrow), (1 << 32, wide), (u32::MAX.into(), narrow)] {
        for (len, flags) in [(8, OpFlags::INJECT), (9, OpFlags::empty()), (65_536, OpFlags::empty())] {
            let bytes = Vec::from_iter(pattern(len).iter().map(|byte| byte ^ data as u8));
            initiator.try_write_data(&bytes, 1, data, flags).unwrap();
            initiator.finish_alone().unwrap();
            assert_eq!(opcodes(&hosts), requests);
            assert_eq!((next_data(&mut target), memory[..len] == bytes), ((len, data), true));
        }
    }
}

#[test]
fn on_every_card_a_long_pipeline_arrives_in_order_and_never_lacks_a_receive() {
    use personalities::*;
    for personality in [mlx5, mlx4, bnxt_re, irdma, qedr, hfi1] {
        let (hosts, mut memory) = (Hosts::of(PortModel::infiniband, Config::default(), personality), [0; 8]);
        let (mut initiator, mut target, _region) = ready(&hosts, &mut memory);
        let all = (0..200).map(|number| number << (number % 3 * 20));
        for data in all.clone() {
            initiator.try_write_data(b"8 bytes!", 1, data, OpFlags::empty()).unwrap();
        }
        // The target's program makes no call meanwhile.
        for _ in all.clone() {
            initiator.finish_alone().unwrap();
        }
        assert!(all.map(|data| (8, data)).eq((0..200).map(|_| next_data(&mut target))));
        assert_eq!(opcodes(&hosts).iter().filter(|&&opcode| opcode == IBV_WR_RDMA_WRITE_WITH_IMM).count(), 200);
        assert_eq!(hosts.cards[1].take_record().receiver_not_ready, 0);
    }
}

#[test]
fn it_arrives_once_when_its_key_has_gone_stale() {
    let (hosts, [mut old, mut new]) =
        (Hosts::of(PortModel::infiniband, Config::default(), personalities::qedr), [[0; 8]; 2]);
    let (mut initiator, mut target, region) = ready(&hosts, &mut old);
    initiator.try_write_data(b"in place", 1, 1, OpFlags::empty()).unwrap();
    hosts.cards[1].change(|model| model.is_stalled = true);
    drop(region);
    let _region = target.register(&mut new, 1).unwrap();
    initiator.try_write_data(b"repeated", 1, WIDE, OpFlags::empty()).unwrap();
    hosts.cards[1].change(|model| model.is_stalled = false);
    initiator.finish(&mut target).and(initiator.finish(&mut target)).unwrap();
    assert_eq!([(); 2].map(|()| next_data(&mut target).1), [1, WIDE]);
    assert_eq!([old, new], [*b"in place", *b"repeated"]);

    // The high half that the first responder has taken is gone with it.
    initiator.resolve_for_data(&mut target, 1);
    hosts.cards[0].take_record();
    initiator.try_write_data(b"replaced", 1, 2, OpFlags::empty()).unwrap();
    assert_eq!((opcodes(&hosts), next_data(&mut target)), (vec![IBV_WR_RDMA_WRITE_WITH_IMM], (8, 2)));
    assert!(target.try_finish().is_none());
}

#[test]
fn what_has_completed_outlives_its_initiator() {
    let (hosts, mut memory) = (Hosts::usual(), [0; 8]);
    let (mut initiator, mut target, _region) = ready(&hosts, &mut memory);
    for data in 0..10 {
        initiator.try_write_data(b"8 bytes!", 1, data, OpFlags::empty()).unwrap();
        initiator.finish_alone().unwrap();
    }
    drop(initiator);
    assert!((0..10).eq((0..10).map(|_| next_data(&mut target).1)));
}

#[test]
fn a_target_with_no_room_for_immediates_gets_messages() {
    let (hosts, mut memory) = (Hosts::of(PortModel::infiniband, Config::default(), |it| it.max_cqe = 256), [0; 8]);
    let (initiator, mut target, _region) = ready(&hosts, &mut memory);
    initiator.try_write_data(b"8 bytes!", 1, WIDE, OpFlags::empty()).unwrap();
    assert_eq!((next_data(&mut target), memory), ((8, WIDE), *b"8 bytes!"));
    assert!(opcodes(&hosts).is_empty());
}
