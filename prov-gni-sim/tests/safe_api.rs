//! The safe API's buffers are registered once.

use std::time::Duration;

use fabric_core::cache;
use rfabric::{Endpoint, Hints, Rights};

const LEN: usize = 300_000;
const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn transfers_with_them_cost_no_lookup() {
    test_support::run_isolated(120, || {
        let [a, b] =
            [(); 2].map(|()| Endpoint::open(&Hints::new().provider("gni-sim").rma().automatic_progress()).unwrap());
        let (to_b, region) = (a.add_peer(b.address()).unwrap(), b.expose(LEN, Rights::ReadWrite).unwrap());
        let (mut source, mut room) = (a.buffer(LEN).unwrap(), b.buffer(LEN).unwrap());
        let mut lookups = Vec::new();
        for round in 1..10 {
            source.fill(round);
            let receiving = b.receive(room).start().unwrap();
            source = a.send(to_b, source).wait(PATIENCE).unwrap().buffer;
            source = a.write(to_b, region.key(), source).wait(PATIENCE).unwrap().buffer;
            source.fill(0);
            source = a.read(to_b, region.key(), source).wait(PATIENCE).unwrap().buffer;
            room = receiving.wait(PATIENCE).unwrap().buffer;
            assert!(room[..] == [round; LEN] && source[..] == room[..]);
            lookups.push(cache::statistics().hits + cache::statistics().misses);
        }
        // Two buffers and the region are registered for transfers, and the source once more for its peer to pull.
        assert_eq!(lookups, [4; 9]);
    });
}
