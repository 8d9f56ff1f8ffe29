//! Both queues against the plainest model: a list that is walked from the front.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Post(Selector),
    Arrive(Envelope),
    Peek(Selector),
    Cancel(usize),
}

fn steps(masks: u64, posting: u32) -> impl Strategy<Value = Vec<Step>> {
    let source = || (0..3u32).prop_map(PeerId);
    let selector = move || {
        let ignore = prop_oneof![6 => Just(0), 2 => 0..masks];
        (prop::option::of(source()), 0..64u64, ignore).prop_map(|(source, tag, ignore)| Selector {
            source,
            tag,
            ignore,
        })
    };
    let step = prop_oneof![
        posting => selector().prop_map(Step::Post),
        10 => (source(), 0..64u64).prop_map(|(source, tag)| Step::Arrive(Envelope { source, tag })),
        2 => selector().prop_map(Step::Peek),
        1 => any::<usize>().prop_map(Step::Cancel),
    ];
    prop::collection::vec(step, 0..1500)
}

fn agree_with_the_model(steps: Vec<Step>) {
    let (mut receives, mut arrivals) = (Receives::default(), Arrivals::default());
    let mut posted: Vec<(Selector, usize)> = Vec::new();
    let mut arrived: Vec<(Envelope, usize)> = Vec::new();
    for (name, step) in steps.into_iter().enumerate() {
        match step {
            Step::Post(selector) => {
                let expected = arrived.iter().position(|(envelope, _)| selector.takes(*envelope));
                let found = arrivals.find(&selector).map(|slot| arrivals.remove(slot));
                assert_eq!(found, expected.map(|place| arrived.remove(place).1));
                if found.is_none() {
                    receives.push(selector, name);
                    posted.push((selector, name));
                }
            }
            Step::Arrive(envelope) => {
                let expected = posted.iter().position(|(selector, _)| selector.takes(envelope));
                let found = receives.find(envelope).map(|slot| receives.remove(slot));
                assert_eq!(found, expected.map(|place| posted.remove(place).1));
                if found.is_none() {
                    arrivals.push(envelope, name);
                    arrived.push((envelope, name));
                }
            }
            Step::Peek(selector) => {
                let expected = arrived.iter().find(|(envelope, _)| selector.takes(*envelope)).map(|entry| entry.1);
                assert_eq!(arrivals.find(&selector).map(|slot| *arrivals.get_mut(slot)), expected);
            }
            Step::Cancel(_) if posted.is_empty() => {}
            Step::Cancel(choice) => {
                let (_, name) = posted.remove(choice % posted.len());
                assert_eq!(
                    receives.named(name as u64, |&posted| posted as u64).map(|slot| receives.remove(slot)),
                    Some(name)
                );
            }
        }
        assert_eq!(receives.len(), posted.len());
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn with_few_masks(steps in (5..20u32).prop_flat_map(|posting| steps(3, posting))) {
        agree_with_the_model(steps);
    }

    #[test]
    fn with_more_masks_than_are_hashed(steps in (5..20u32).prop_flat_map(|posting| steps(64, posting))) {
        agree_with_the_model(steps);
    }
}

#[test]
fn cancelling_looks_at_each_receive_once_however_many_are_posted() {
    const DEPTH: u64 = 10_000;
    let (mut receives, looks) = (Receives::default(), std::cell::Cell::new(0));
    let name_of = |&name: &u64| {
        looks.set(looks.get() + 1);
        name
    };
    (0..DEPTH).for_each(|name| _ = receives.push(Selector { source: None, tag: 0, ignore: 0 }, name));
    for name in (0..DEPTH).rev() {
        assert_eq!(receives.named(name, name_of).map(|slot| receives.remove(slot)), Some(name));
    }
    assert!(looks.get() < 2 * DEPTH, "{}", looks.get());
}
