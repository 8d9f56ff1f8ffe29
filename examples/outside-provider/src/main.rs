//! Registers a provider of its own, and uses it between two processes as it would any other.

use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rfabric::{AtomicOp, Endpoint, Hints, RemoteKey, Rights};

const PATIENCE: Duration = Duration::from_secs(10);

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    outside_provider::register()?;
    let endpoint = Endpoint::open(&Hints::new().provider("letterbox").atomics())?;
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, address, key] => child(&endpoint, address, key),
        _ => parent(&endpoint),
    }
}

fn parent(endpoint: &Endpoint) -> Result {
    let counter = endpoint.expose(8, Rights::ReadWrite)?;
    counter.words()[0].store(40, Ordering::SeqCst);
    let arguments = [endpoint.address().to_string(), counter.key().to_string()];
    let mut child = Command::new(std::env::current_exe()?).args(arguments).spawn()?;

    let len = endpoint.receive(endpoint.buffer(1 << 20)?).wait(PATIENCE)?.len;
    let sum = counter.words()[0].load(Ordering::SeqCst);
    println!("over letterbox: a message of {len} bytes, and 40 + 2 = {sum}");
    if child.wait()?.success() { Ok(()) } else { Err("the child has failed".into()) }
}

fn child(endpoint: &Endpoint, address: &str, key: &str) -> Result {
    let (parent, key): (_, RemoteKey) = (endpoint.add_peer(&address.parse()?)?, key.parse()?);
    endpoint.fetch(parent, key, AtomicOp::SUM, &[2u64])?.wait(PATIENCE)?;
    endpoint.send(parent, endpoint.buffer(1_000_000)?).wait(PATIENCE)?;
    Ok(())
}
