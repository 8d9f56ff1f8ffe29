//! An asynchronous RPC server with many clients, on tokio.
//!
//! A request is an untagged message: the client's address, a line break, and a text. Its attached
//! word is the tag of the answer, which is the text reversed.

use rfabric::{Address, Buffer, Domain, Endpoint, Hints};
use tokio::task::JoinSet;

const CLIENTS: usize = 50;
const CALLS: u64 = 20;
const WORKERS: usize = 8;
const MAX_MESSAGE: usize = 1024;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Each worker keeps one receive posted. A bad request or a lost client ends only that call.
async fn serve(server: Endpoint) -> Result<()> {
    loop {
        let answered = match server.receive(server.buffer(MAX_MESSAGE)?).await {
            Ok(request) => answer(&server, request.buffer, request.data.unwrap_or(0)).await,
            Err(failed) => Err(failed.into()),
        };
        if let Err(error) = answered {
            eprintln!("a call failed: {error}");
        }
    }
}

async fn answer(server: &Endpoint, mut message: Buffer, tag: u64) -> Result<()> {
    let (address, text) = std::str::from_utf8(&message)?.split_once('\n').ok_or("the request names no client")?;
    let (client, reversed) = (server.add_peer(&address.parse()?)?, text.chars().rev().collect::<String>());
    message.fill_from(reversed.as_bytes());
    let sent = server.send(client, message).tag(tag).await;
    server.remove_peer(client)?;
    Ok(sent.map(drop)?)
}

async fn call_many_times(client: Endpoint, server: Address) -> Result<u64> {
    let server = client.add_peer(&server)?;
    let mut correct = 0;
    for call in 0..CALLS {
        let text = format!("call {call}");
        let reply = client.receive(client.buffer(MAX_MESSAGE)?).tag(call).start()?;
        client.send(server, client.buffer_from(format!("{}\n{text}", client.address()))?).data(call).await?;
        correct += u64::from(reply.await?.buffer.iter().rev().eq(text.as_bytes()));
    }
    Ok(correct)
}

#[tokio::main]
async fn main() -> Result<()> {
    let domain = Domain::open(&Hints::new().bind("127.0.0.1", None))?;
    let server = domain.endpoint()?.enable()?;
    let mut workers = JoinSet::new();
    for _ in 0..WORKERS {
        workers.spawn(serve(server.clone()));
    }

    let mut clients = JoinSet::new();
    for _ in 0..CLIENTS {
        clients.spawn(call_many_times(domain.endpoint()?.enable()?, server.address().clone()));
    }
    let correct = clients.join_all().await.into_iter().sum::<Result<u64>>()?;
    println!("{CLIENTS} clients got {correct} correct answers");
    Ok(())
}
