//! The figures of a run, and their table.

use serde::Serialize;

use super::session::Times;
use crate::Result;
use crate::output::{Table, bytes, scaled};

/// One library on one provider at one size.
#[derive(Serialize)]
pub struct Row {
    pub provider: String,
    pub library: String,
    pub bytes: usize,
    pub round_trips: usize,
    pub latency_us: Latency,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
}

/// Percentiles of half a round trip.
#[derive(Serialize)]
pub struct Latency {
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Row {
    pub fn new(provider: &str, library: &str, bytes: usize, Times { mut round_trips, interval }: Times) -> Self {
        round_trips.sort_unstable();
        let [min, p50, p90, p99, max] = [0, 50, 90, 99, 100].map(|percent| {
            let rank = (round_trips.len() * percent).div_ceil(100).max(1);
            round_trips[rank - 1].as_nanos() as f64 / 2e3
        });
        Self {
            provider: provider.to_owned(),
            library: library.to_owned(),
            bytes,
            round_trips: round_trips.len(),
            latency_us: Latency { min, p50, p90, p99, max },
            messages_per_second: 1.0 / interval,
            bytes_per_second: bytes as f64 / interval,
        }
    }
}

pub fn print(rows: &[Row], names_libraries: bool) -> Result<()> {
    let headings = ["provider", "library", "size", "latency p50 (µs)", "p90", "p99", "messages/s", "bandwidth"];
    let shown =
        |cells: [String; 8]| cells.into_iter().enumerate().filter(|(at, _)| names_libraries || *at != 1).map(|it| it.1);
    let mut table = Table::new(shown(headings.map(str::to_owned))).figures_from(1 + usize::from(names_libraries));
    for row in rows {
        let [p50, p90, p99] = [row.latency_us.p50, row.latency_us.p90, row.latency_us.p99].map(|it| format!("{it:.2}"));
        let rate = scaled(row.messages_per_second, 1e3, &["", "k", "M", "G"]);
        let bandwidth = scaled(row.bytes_per_second, 1e3, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]);
        table.row(shown([
            row.provider.clone(),
            row.library.clone(),
            bytes(row.bytes as u64),
            p50,
            p90,
            p99,
            rate,
            bandwidth,
        ]));
    }
    Ok(table.write(&mut anstream::stdout().lock())?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn percentiles_are_ranks_among_half_round_trips() {
        let round_trips = (1..=200).rev().map(|step| Duration::from_micros(2 * step)).collect();
        let row = Row::new("tcp", "rfabric", 1000, Times { round_trips, interval: 0.25 });
        let Latency { min, p50, p90, p99, max } = row.latency_us;
        assert_eq!([min, p50, p90, p99, max], [1.0, 100.0, 180.0, 198.0, 200.0]);
        assert_eq!([row.messages_per_second, row.bytes_per_second], [4.0, 4000.0]);
    }
}
