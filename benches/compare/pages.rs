//! The `pages` test of fabric.c through the safe API. `pages PROVIDER SIZE` prints nanoseconds for each page.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rfabric::{Buffer, Endpoint, Hints, Region, RemoteKey, Rights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGES: usize = 4096;
const WARM_ROUNDS: u64 = 2;
const LEAST_ROUNDS: u64 = 3;
const LEAST_TIME: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(20);

/// As in the C program. The copies into and out of a `Vec`, which starts 16 bytes into a cache line, are slower.
const ALIGNMENT: usize = 4096;

struct Aligned(Vec<u8>);

impl AsMut<[u8]> for Aligned {
    fn as_mut(&mut self) -> &mut [u8] {
        let (start, len) = (self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT, self.0.len() - ALIGNMENT);
        &mut self.0[start..][..len]
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [provider, size, rest @ ..] = &arguments[..] else { return Err("usage: pages PROVIDER SIZE".into()) };
    let (endpoint, size) = (Endpoint::open(&Hints::new().provider(provider).rma())?, size.parse()?);
    let pool = endpoint.expose_owned(Aligned(vec![1; PAGES * size + ALIGNMENT]), Rights::Write)?;
    if let [initiator] = rest {
        pin(1);
        println!("{} {}", endpoint.address().to_string_with_secret(), pool.key());
        return take_pages(&endpoint, &pool, size, initiator);
    }
    let mut target = Command::new(std::env::current_exe()?);
    let mut target =
        target.args(&arguments).arg(endpoint.address().to_string_with_secret()).stdout(Stdio::piped()).spawn()?;
    pin(0);
    let line =
        BufReader::new(target.stdout.take().ok_or("no pipe")?).lines().next().ok_or("the target has ended")??;
    let (address, key) = line.split_once(' ').ok_or("the target gave no key")?;
    let each = write_pages(&endpoint, &pool, size, address, key.parse()?)?;
    if !target.wait()?.success() {
        return Err("the target has failed".into());
    }
    println!("{each:.1}");
    Ok(())
}

fn write_pages(endpoint: &Endpoint, pool: &Region, size: usize, target: &str, key: RemoteKey) -> Result<f64> {
    let (target, view, mut answer) = (endpoint.add_peer(&target.parse()?)?, pool.view(..), endpoint.buffer(8)?);
    let (mut round, mut began) = (0, Instant::now());
    while round < WARM_ROUNDS + LEAST_ROUNDS || began.elapsed() < LEAST_TIME {
        if round == WARM_ROUNDS {
            began = Instant::now();
        }
        round += 1;
        (0..PAGES).for_each(|page| pool.write(page * size, &round.to_ne_bytes()));
        let pairs = (0..PAGES).map(|index| (index * 1237 % PAGES, index * 2741 % PAGES));
        endpoint.write_batch(target).pages(&view, key, size, pairs).notify(1, round.to_ne_bytes()).wait(PATIENCE)?;
        answer = receive(endpoint, answer)?;
    }
    let each = began.elapsed().as_secs_f64() * 1e9 / ((round - WARM_ROUNDS) as usize * PAGES) as f64;
    endpoint.send(target, endpoint.buffer(8)?).tag(1).wait(PATIENCE)?;
    Ok(each)
}

fn take_pages(endpoint: &Endpoint, pool: &Region, size: usize, initiator: &str) -> Result<()> {
    let (initiator, mut notification) = (endpoint.add_peer(&initiator.parse()?)?, endpoint.buffer(8)?);
    loop {
        notification = receive(endpoint, notification)?;
        if notification[..] == [0; 8] {
            return Ok(());
        }
        for page in 0..PAGES {
            let mut stamp = [0; 8];
            pool.read(page * size, &mut stamp);
            if stamp != notification[..] {
                return Err(format!("page {page} has not landed").into());
            }
        }
        notification = endpoint.send(initiator, notification).tag(1).wait(PATIENCE)?.buffer;
    }
}

/// Polls, as the other contenders do.
fn receive(endpoint: &Endpoint, buffer: Buffer) -> Result<Buffer> {
    let receiving = endpoint.receive(buffer).tag(1).start()?;
    while !receiving.is_finished() {}
    Ok(receiving.wait(PATIENCE)?.buffer)
}

/// Pins this thread to the `rank`th CPU that it may use.
fn pin(rank: usize) {
    // SAFETY: zeros are an empty set, and each call is given its size.
    unsafe {
        let [mut allowed, mut one]: [libc::cpu_set_t; 2] = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        if let Some(cpu) = (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed)).nth(rank) {
            libc::CPU_SET(cpu, &mut one);
            libc::sched_setaffinity(0, size_of_val(&one), &one);
        }
    }
}
