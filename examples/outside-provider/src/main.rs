//! Registers a provider of its own, and uses it as it would any other.

mod letterbox;

use std::sync::atomic::Ordering;
use std::time::Duration;

use rfabric::{AtomicOp, Endpoint, Hints, Result, Rights};

const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    rfabric::register(letterbox::Letterbox)?;
    let hints = Hints::new().provider("letterbox").atomics().automatic_progress();
    let (alice, bob) = (Endpoint::open(&hints)?, Endpoint::open(&hints)?);
    let to_bob = alice.add_peer(bob.address())?;

    let receiving = bob.receive(bob.buffer(1 << 20)?).start()?;
    alice.send(to_bob, alice.buffer(1_000_000)?).wait(PATIENCE)?;
    let len = receiving.wait(PATIENCE)?.len;

    let counter = bob.expose(8, Rights::ReadWrite)?;
    counter.words()[0].store(40, Ordering::SeqCst);
    let before: u64 = alice.fetch(to_bob, counter.key(), AtomicOp::SUM, &[2u64])?.wait(PATIENCE)?.value();
    let (provider, after) =
        (alice.info().fabric.prov_name.as_deref().unwrap_or_default(), counter.words()[0].load(Ordering::SeqCst));
    println!("over {provider}: a message of {len} bytes, and {before} + 2 = {after}");
    Ok(())
}
