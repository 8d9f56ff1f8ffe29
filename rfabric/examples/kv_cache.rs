//! A prefill process writes a request's KV cache into the pages that a decode process has chosen for it.
//!
//! Each side exposes memory that it already has, with a region for each layer. One batch moves all layers, and its
//! notification tells the decoder that they are there. Run it with no arguments: it starts the decoder itself.

use std::process::Command;
use std::time::Duration;

use rfabric::{Address, Endpoint, Hints, RemoteKey, Rights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LAYERS: usize = 4;
const PAGE: usize = 4096;
const POOL_PAGES: usize = 1024;
const REQUEST_PAGES: usize = 500;
const REQUEST: u64 = 17;
const PATIENCE: Duration = Duration::from_secs(30);

/// What stands in for the keys and values of one page of the prompt.
fn contents(layer: usize, page: usize) -> Vec<u8> {
    ((layer * POOL_PAGES + page) as u32).to_le_bytes().repeat(PAGE / 4)
}

fn prefill(endpoint: Endpoint) -> Result<()> {
    let compute = |layer| (0..REQUEST_PAGES).map(|page| contents(layer, page)).collect::<Vec<_>>().concat();
    let cache: Vec<_> = (0..LAYERS).map(|layer| endpoint.share(compute(layer))).collect::<rfabric::Result<_>>()?;

    // A request has a key for each layer, and then the decoder's number for each page.
    let request = endpoint.receive(endpoint.buffer(64 << 10)?).wait(PATIENCE)?;
    let (keys, pages) = request.buffer.split_at_checked(24 * LAYERS).ok_or("the request is too short")?;
    let pages = || pages.as_chunks().0.iter().map(|&page| u32::from_le_bytes(page) as usize).enumerate();

    let mut batch = endpoint.write_batch(request.reply_to.ok_or("the request has no sender")?);
    for (layer, &key) in cache.iter().zip(keys.as_chunks().0) {
        batch = batch.pages(layer, RemoteKey::from_bytes(key), PAGE, pages());
    }
    // On failure, `missing` would list the pages to write again.
    Ok(batch.notify(request.data, "ready").wait(PATIENCE)?)
}

fn decode(endpoint: Endpoint, prefill: &Address) -> Result<()> {
    let expose = |_| endpoint.expose_owned(vec![0u8; POOL_PAGES * PAGE], Rights::Write);
    let pools: Vec<_> = (0..LAYERS).map(expose).collect::<std::result::Result<_, _>>()?;
    let free_pages: Vec<_> = (0..REQUEST_PAGES).map(|index| index * 389 % POOL_PAGES).collect();

    let keys = pools.iter().flat_map(|pool| pool.key().to_bytes());
    let request: Vec<_> = keys.chain(free_pages.iter().flat_map(|&page| (page as u32).to_le_bytes())).collect();
    endpoint.send(endpoint.add_peer(prefill)?, endpoint.buffer_from(request)?).data(REQUEST).wait(PATIENCE)?;
    endpoint.receive(endpoint.buffer(8)?).tag(REQUEST).wait(PATIENCE)?;

    let mut correct = 0;
    for (layer, pool) in pools.into_iter().enumerate() {
        // No peer can reach it any more, so it is a plain `Vec` again.
        let pool = pool.revoke().wait(PATIENCE).map_err(|_| "the pool is still in use")?;
        let is_correct = |&(page, place): &(usize, &usize)| pool[place * PAGE..][..PAGE] == contents(layer, page);
        correct += free_pages.iter().enumerate().filter(is_correct).count();
    }
    println!("the decoder has {correct} of {} pages", LAYERS * REQUEST_PAGES);
    Ok(())
}

fn main() -> Result<()> {
    let endpoint = Endpoint::open(&Hints::new().bind("127.0.0.1", None).rma().strangers())?;
    if let Some(address) = std::env::args().nth(1) {
        return decode(endpoint, &address.parse()?);
    }
    let mut decoder = Command::new(std::env::current_exe()?).arg(endpoint.address().to_string_with_secret()).spawn()?;
    prefill(endpoint)?;
    if decoder.wait()?.success() { Ok(()) } else { Err("the decoder has failed".into()) }
}
