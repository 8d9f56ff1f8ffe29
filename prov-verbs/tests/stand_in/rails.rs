//! Two cards on each host.

use fabric_core::settings::NameFilter;

use super::*;

const LEN: usize = 1 << 20;

struct Railed {
    initiator: Side,
    target: Side,
    /// The initiator's first and second, and then the target's.
    cards: [Card; 4],
}

impl Railed {
    fn new(change: impl Fn(&mut Model)) -> Self {
        let cards =
            ["near0", "near1", "far0", "far1"].map(|name| Card::install(Model::new(name, [PortModel::infiniband()])));
        cards.iter().for_each(|card| card.change(&change));
        let [near, far] = ["near", "far"].map(|host| {
            let config = Config { device_name: Some(NameFilter::parse(host)), ..Config::default() };
            Place::new(provider(config), &format!("{host}0")).with(|hints| hints.rails = Some("all".to_owned()))
        });
        let (initiator, target) = linked(&near, &far);
        let mut railed = Self { initiator, target, cards };
        railed.await_state(1, "up");
        railed
    }

    /// The initiator's rail of this number, as its status has it.
    fn rail(&self, number: usize) -> serde_json::Value {
        let (status, own) = (suspension::status(), self.initiator.address().to_string());
        status["endpoints"].as_array().unwrap().iter().find(|it| it["address"] == own).unwrap()["rails"][number].clone()
    }

    fn await_state(&mut self, number: usize, state: &str) {
        until(|| {
            self.initiator.poll();
            self.target.poll();
            (self.rail(number)["state"] == state).then_some(())
        });
    }

    /// How many requests with this opcode a card has been given since it was last asked.
    fn posted(&self, card: usize, opcode: u32) -> usize {
        self.cards[card].take_record().requests.iter().filter(|it| it.opcode == opcode).count()
    }
}

#[test]
fn large_messages_and_accesses_are_done_by_both_cards() {
    for has_windows in [false, true] {
        let (mut railed, data, mut memory) =
            (Railed::new(|model| model.has_windows = has_windows), pattern(LEN), vec![0; LEN]);
        let _region = railed.target.register(&mut memory, 1).unwrap();
        railed.initiator.resolve(&mut railed.target, 1);
        railed.cards.iter().for_each(|card| _ = card.take_record());

        railed.initiator.write(&data, 1);
        railed.initiator.finish(&mut railed.target).unwrap();
        assert!(memory == data && railed.rail(1)["sent"].as_u64().unwrap() > 0);
        assert!((0..2).all(|card| railed.posted(card, IBV_WR_RDMA_WRITE) > 0));
        let mut room = vec![0; LEN];
        railed.initiator.read(&mut room, 1);
        railed.initiator.finish(&mut railed.target).unwrap();
        assert!(room == data);

        assert_carries(&mut railed.initiator, &mut railed.target, &data);
        assert!((2..4).all(|card| railed.posted(card, IBV_WR_RDMA_READ) > 0));
    }
}

#[test]
fn what_is_under_way_on_a_card_that_fails_is_finished_on_the_other() {
    for broken in [0, 1] {
        let (mut railed, data, mut memory) =
            (Railed::new(|model| model.has_global_atomics = true), pattern(LEN), vec![0; LEN]);
        let mut word = [0; 8];
        let _regions = [railed.target.register(&mut memory, 1).unwrap(), railed.target.register(&mut word, 2).unwrap()];
        let Railed { initiator, target, cards } = &mut railed;
        initiator.resolve(target, 2);
        initiator.resolve(target, 1);
        cards[2 + broken].change(|model| model.is_cut_off = true);
        let mut room = vec![0; LEN];
        initiator.write(&data, 1);
        initiator.read(&mut room, 1);
        initiator.finish(target).and(initiator.finish(target)).unwrap();
        assert!(memory == data && room == data);
        assert_eq!([(); 3].map(|()| initiator.atomic(target, 2, 1, None)), [0, 1, 2]);
        assert_carries(initiator, target, &data);
        railed.await_state(broken, "down");

        // The card that is left does accesses by itself.
        railed.initiator.resolve(&mut railed.target, 1);
        railed.cards[1 - broken].take_record();
        railed.initiator.write(&data, 1);
        railed.initiator.atomic(&mut railed.target, 2, 1, None);
        railed.initiator.finish(&mut railed.target).unwrap();
        let posted = railed.cards[1 - broken].take_record().requests;
        assert!(posted.iter().any(|it| it.opcode == IBV_WR_RDMA_WRITE));
        assert!(posted.iter().all(|it| it.opcode != IBV_WR_ATOMIC_FETCH_AND_ADD));

        railed.cards[2 + broken].change(|model| model.is_cut_off = false);
        railed.await_state(broken, "up");
        assert_carries(&mut railed.initiator, &mut railed.target, &data);
    }
}

#[test]
fn a_card_that_breaks_down_is_done_without() {
    let (mut railed, data) = (Railed::new(|_| {}), pattern(LEN));
    railed.cards[0].raise(IBV_EVENT_DEVICE_FATAL);
    railed.await_state(0, "down");
    assert_carries(&mut railed.initiator, &mut railed.target, &data);
    assert_carries(&mut railed.target, &mut railed.initiator, &data);
}

/// The write lands, and the initiator's card fails before it has heard of that.
#[test]
fn a_write_with_cq_data_is_reported_once_and_not_repeated_after_that() {
    let (mut railed, mut memory) = (Railed::new(|_| {}), [0; 8]);
    let _region = railed.target.register(&mut memory, 1).unwrap();
    let Railed { initiator, target, cards } = &mut railed;
    initiator.resolve_for_data(target, 1);
    cards[0].change(|model| model.loses_acknowledgements = true);
    initiator.try_write_data(b"landed..", 1, 7, OpFlags::empty()).unwrap();
    assert_eq!(target.finish_alone().unwrap().data, 7);
    // SAFETY: it is the region's memory, which no access is changing.
    unsafe { (&raw mut memory).write_volatile(*b"reused..") };
    initiator.finish(target).unwrap();
    assert_eq!(memory, *b"reused..");
    initiator.try_write_data(b"later...", 1, 8, OpFlags::empty()).unwrap();
    assert_eq!(target.finish(initiator).unwrap().data, 8);
    assert_eq!(railed.rail(0)["failures"], 1);
}
