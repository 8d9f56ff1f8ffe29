//! How much of a stretch each rail gets.

use std::time::{Duration, Instant};

use crate::peer::{Connection, Meter, PairId, Rails};
use crate::protocol::Thresholds;

/// A rail that has had nothing for this long gets a small part, to find out whether it is still slow.
const STALE: Duration = Duration::from_secs(1);
/// The least part is this fraction of the least payload that is striped.
const LEAST_FRACTION: usize = 16;

/// What is asked for at a time: enough for this long, within these bounds.
const WINDOW_TIME: f64 = 0.04;
const WINDOWS: [f64; 2] = [2e6, 256e6];

pub(in crate::protocol) struct Share {
    pub(in crate::protocol) pair: PairId,
    pub(in crate::protocol) via: Option<Connection>,
    pub(in crate::protocol) len: usize,
}

/// Divides `len` bytes between the pairs that stripes can take, and queues the shares on their meters.
pub(in crate::protocol) fn shares(rails: &mut Rails, len: usize, now: Instant) -> Vec<Share> {
    let mut links = Vec::from_iter(rails.links().filter(|(pair, side)| side.is_none() || !pair.meter.is_resting(now)));
    let loads = Vec::from_iter(links.iter().map(|(pair, _)| (pair.meter, pair.speed)));
    let lens = divide(&loads, len, Thresholds::get().striped / LEAST_FRACTION, now);
    let mut shares = Vec::new();
    for ((pair, via), len) in links.iter_mut().zip(lens).filter(|(_, len)| *len > 0) {
        pair.meter.begin(len, now);
        shares.push(Share { pair: pair.id, via: *via, len });
    }
    shares
}

/// How much should be under way, and how much is.
pub(super) fn window(rails: &mut Rails) -> (usize, usize) {
    let (mut rate, mut queued) = (0.0, 0);
    for (pair, _) in rails.links() {
        (rate, queued) = (rate + pair.meter.rate().unwrap_or(0.0), queued + pair.meter.queued);
    }
    ((rate * WINDOW_TIME).clamp(WINDOWS[0], WINDOWS[1]) as usize, queued)
}

/// The shares with which all rails, each a meter and a port's speed, get through their queues at the same time.
fn divide(rails: &[(Meter, u64)], len: usize, least: usize, now: Instant) -> Vec<usize> {
    // One that has not been measured is taken to compare with one that has as their ports do.
    let known =
        rails.iter().filter_map(|(meter, speed)| Some((meter.rate()?, *speed))).max_by(|a, b| a.0.total_cmp(&b.0));
    let (base_rate, base_speed) = known.unwrap_or((1.0, rails.first().map_or(0, |rail| rail.1)));
    let has_speeds = rails.iter().all(|&(_, speed)| speed > 0);
    let guess = |speed: u64| base_rate * if has_speeds { speed as f64 / base_speed as f64 } else { 1.0 };
    let rates = Vec::from_iter(rails.iter().map(|(meter, speed)| meter.rate().unwrap_or_else(|| guess(*speed))));

    let mut in_use = Vec::from_iter(0..rails.len());
    let share = |in_use: &[usize], index: usize| {
        let queued = |index: usize| rails[index].0.queued as f64;
        let total = len as f64 + in_use.iter().map(|&it| queued(it)).sum::<f64>();
        total / in_use.iter().map(|&it| rates[it]).sum::<f64>() * rates[index] - queued(index)
    };
    while let Some(place) =
        (0..in_use.len()).min_by(|&a, &b| share(&in_use, in_use[a]).total_cmp(&share(&in_use, in_use[b])))
        && in_use.len() > 1
        && share(&in_use, in_use[place]) < least as f64
    {
        in_use.remove(place);
    }

    let (mut lens, mut left) = (vec![0; rails.len()], len);
    for (index, (meter, _)) in rails.iter().enumerate() {
        let is_stale = meter.queued == 0 && meter.since.is_none_or(|since| now >= since + STALE);
        let wanted =
            if in_use.contains(&index) { share(&in_use, index) as usize } else { least * usize::from(is_stale) };
        lens[index] = wanted.min(left);
        left -= lens[index];
    }
    if let Some(&last) = in_use.last() {
        lens[last] += left;
    }
    lens
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One that has moved so many megabytes in the last second, and has so many queued.
    fn measured(rate: usize, queued: usize, now: Instant) -> (Meter, u64) {
        let mut meter = Meter::default();
        meter.begin((rate + queued) * 1_000_000, now - Duration::from_secs(1));
        meter.end(rate * 1_000_000, now);
        (meter, 0)
    }

    #[test]
    fn shares_follow_speeds_and_queues() {
        let now = Instant::now();
        let divided =
            |rails: &[_]| Vec::from_iter(divide(rails, 10_000_000, 16_000, now).iter().map(|len| (len + 5) / 1000));
        assert_eq!(divided(&[measured(100, 0, now), measured(400, 0, now)]), [2000, 8000]);
        assert_eq!(divided(&[measured(100, 4, now), measured(100, 0, now)]), [3000, 7000]);
        assert_eq!(divided(&[measured(100, 20, now), measured(100, 0, now), measured(100, 0, now)]), [0, 5000, 5000]);
        assert_eq!(divided(&[(Meter::default(), 30), (Meter::default(), 10)]), [7500, 2500]);
        assert_eq!(divided(&[(Meter::default(), 0), measured(100, 0, now)]), [5000, 5000]);
    }

    #[test]
    fn a_rail_that_is_too_slow_for_a_share_is_measured_now_and_then() {
        let now = Instant::now();
        let rails = [measured(1, 0, now), measured(1000, 0, now)];
        assert_eq!(divide(&rails, 1_000_000, 16_000, now), [0, 1_000_000]);
        assert_eq!(divide(&rails, 1_000_000, 16_000, now + STALE), [16_000, 984_000]);
    }
}
