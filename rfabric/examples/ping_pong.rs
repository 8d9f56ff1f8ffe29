//! Two endpoints pass a counter back and forth.

use std::time::Duration;

use rfabric::{Endpoint, Hints, Peer, Result};

const ROUNDS: u8 = 100;
const PATIENCE: Duration = Duration::from_secs(10);

fn play(endpoint: &Endpoint, peer: Peer, serves: bool) -> Result<u8> {
    let mut ball = endpoint.buffer(1)?;
    for round in 0..2 * ROUNDS {
        ball = if (round % 2 == 0) == serves {
            ball[0] += 1;
            endpoint.send(peer, ball).wait(PATIENCE)?.buffer
        } else {
            endpoint.receive(ball).wait(PATIENCE)?.buffer
        };
    }
    Ok(ball[0])
}

fn main() -> Result<()> {
    let hints = Hints::new().bind("127.0.0.1", None);
    let (ping, pong) = (Endpoint::open(&hints)?, Endpoint::open(&hints)?);
    let (to_pong, to_ping) = (ping.add_peer(pong.address())?, pong.add_peer(ping.address())?);
    let other = std::thread::spawn(move || play(&pong, to_ping, false));
    println!("the ball was hit {} times", play(&ping, to_pong, true)?);
    other.join().expect("the other player does not panic").map(drop)
}
