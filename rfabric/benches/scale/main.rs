//! How time and memory grow with peers, receives, messages, regions and addresses.
//!
//! `cargo bench -p rfabric --bench scale -- [--small] [PROVIDER...]` prints a Markdown table. Memory
//! is the heap, with the allocator's overhead and spare capacity. `--small` divides the sizes by ten.

#![allow(dead_code, reason = "it uses a part of the survival tests' rig")]

#[path = "../../tests/survival/bare.rs"]
mod bare;
#[path = "../../tests/survival/holdings.rs"]
mod holdings;
mod peers;
#[path = "../../../prov-shm/tests/support/process.rs"]
mod process;
#[path = "../../tests/survival/rig.rs"]
mod rig;
mod tables;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rig::Rig;

const PROVIDERS: [&str; 4] = ["shm", "auto", "tcp", "gni-sim"];

/// What so many of a thing took.
struct Cost {
    time: Duration,
    bytes: usize,
}

impl Cost {
    fn of(work: impl FnOnce()) -> Self {
        let (heap, start) = (holdings::heap(), Instant::now());
        work();
        Self { time: start.elapsed(), bytes: holdings::heap().saturating_sub(heap) }
    }

    /// Adds the time of what gives the memory back.
    fn and(self, work: impl FnOnce()) -> Self {
        Self { time: self.time + Self::of(work).time, ..self }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    holdings::allow_all_descriptors();
    let named = |name: &str| PROVIDERS.into_iter().find(|known| *known == name);
    if let Some(argument) = process::argument() {
        let [role, provider, address] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        peers::play(role, Rig::new(named(provider).unwrap()), address);
        return ExitCode::SUCCESS;
    }
    let (mut providers, mut divisor) = (Vec::new(), 1);
    for argument in std::env::args().skip(1) {
        match (&*argument, named(&argument)) {
            (_, Some(provider)) => providers.push(provider),
            ("--small", _) => divisor = 10,
            ("--bench", _) => {}
            _ => {
                eprintln!("scale: {argument:?} is neither --small nor one of {}", PROVIDERS.join(", "));
                return ExitCode::from(2);
            }
        }
    }
    if providers.is_empty() {
        providers.extend(&PROVIDERS[..3]);
    }
    // A simulated node has few registrations and queues.
    let crowd = |provider| if provider == "gni-sim" { 500 } else { 1000 } / divisor;

    println!("| Provider | What | Count | µs each | Bytes each | Ten times as many: µs each | Bytes each |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    for &provider in &providers {
        let row = |what: &str, most: usize, measure: fn(Rig, usize) -> Cost| {
            let [few, many] = [most / 10, most].map(|count| {
                let costs = [(); 3].map(|()| measure(Rig::new(provider), count));
                let each = |figure: fn(&Cost) -> f64| median(costs.iter().map(figure).collect()) / count as f64;
                format!("{:.2} | {:.0}", each(|cost| cost.time.as_secs_f64() * 1e6), each(|cost| cost.bytes as f64))
            });
            println!("| {provider} | {what} | {} | {few} | {many} |", most / 10);
        };
        row("peers, called and answered", crowd(provider), peers::connect);
        row("receives, posted and matched", 50_000 / divisor, tables::posted_receives);
        row("unexpected messages, kept and matched", 50_000 / divisor, tables::unexpected_messages);
        row(
            "regions, opened and closed",
            if provider == "gni-sim" { 3000 } else { 100_000 } / divisor,
            tables::regions,
        );
        row("addresses, inserted", 1_000_000 / divisor, tables::addresses);
    }

    println!(
        "\n| Provider | Kill noticed: median ms | Worst ms | Latency alone, µs | Idle peers | Beside them, µs | Ratio |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for &provider in &providers {
        let (rig, idle) = (Rig::new(provider), crowd(provider));
        let kills: Vec<_> = (0..21).map(|_| peers::notice_a_kill(rig).as_secs_f64() * 1e3).collect();
        let (worst, usual) = (kills.iter().copied().fold(0.0, f64::max), median(kills));
        let rounds = peers::latencies(rig, idle);
        let figure = |of: fn(&[f64; 2]) -> f64| median(rounds.iter().map(of).collect());
        let (alone, beside, ratio) = (figure(|it| it[0]), figure(|it| it[1]), figure(|it| it[1] / it[0]));
        println!("| {provider} | {usual:.2} | {worst:.2} | {alone:.3} | {idle} | {beside:.3} | {ratio:.2} |");
    }
    ExitCode::SUCCESS
}
