//! An RPC server on tokio that goes on serving whatever its clients do, and whenever they do it.
//!
//! A request is a text, and its attached word is the tag of the answer: the text reversed. Run it with no arguments,
//! and it starts its clients as processes. Some stall in the middle of a request, never read their answer, ask too
//! much, or vanish.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rfabric::{Done, Endpoint, ErrorKind, Failed, Hints, Peer, PeerEvent, View};
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MAX_REQUEST: usize = 1024;
const CALLS: u64 = 200;
/// How long a client has to take its answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Statistics {
    reached: usize,
    lost: usize,
    evicted: usize,
}

/// Runs until `stop` is ready, and every answer has been taken or given up.
async fn serve(server: Endpoint, stop: impl Future<Output = ()>) -> Result<Statistics> {
    let (mut peers, mut answers, mut statistics) = (server.peer_events()?, JoinSet::new(), Statistics::default());
    let (mut housekeeping, mut stop) = (interval(Duration::from_millis(1)), std::pin::pin!(stop));
    let (blob, mut is_stopping) = (server.share(vec![7; 4 << 20])?, false);
    while !is_stopping || statistics.lost < statistics.reached || !answers.is_empty() {
        // Whichever branch wins, the receive is dropped. A message that it had taken goes to the next one.
        tokio::select! {
            request = server.receive(server.buffer(MAX_REQUEST)?) => {
                answers.spawn(answer(server.clone(), request, blob.clone()));
            }
            Some(event) = peers.next() => match event {
                PeerEvent::Reached { .. } => statistics.reached += 1,
                PeerEvent::Lost { error, .. } => {
                    statistics.lost += 1;
                    statistics.evicted += usize::from(error.kind() == ErrorKind::Canceled);
                }
                _ => {}
            },
            Some(answered) = answers.join_next() => answered??,
            _ = housekeeping.tick() => {}
            () = &mut stop, if !is_stopping => is_stopping = true,
        }
    }
    server.close().await?;
    Ok(statistics)
}

/// A client that has gone is an error to send to, and never another client. That ends only this call.
async fn answer(server: Endpoint, request: std::result::Result<Done, Failed>, blob: View) -> Result<()> {
    let (client, answer) = match request {
        Ok(Done { reply_to: Some(client), buffer, data: Some(tag), .. }) if &buffer[..] == b"blob" => {
            (client, server.send_from(client, &blob).tag(tag))
        }
        Ok(Done { reply_to: Some(client), mut buffer, data: Some(tag), .. }) => {
            buffer.reverse();
            (client, server.send(client, buffer).tag(tag))
        }
        Err(Failed { error, message: Some(message), .. }) if error.kind() == ErrorKind::Truncated => {
            let Some((client, tag)) = message.reply_to.zip(message.data) else { return Ok(()) };
            (client, server.send(client, server.buffer_from(format!("{} bytes are too many", message.len))?).tag(tag))
        }
        _ => return Ok(()),
    };
    if timeout(ANSWER_TIMEOUT, answer).await.is_err() {
        server.evict(client)?;
    }
    Ok(())
}

fn call(client: &Endpoint, server: Peer, tag: u64, text: impl Into<Vec<u8>>) -> Result<String> {
    client.send(server, client.buffer_from(text)?).data(tag).wait(PATIENCE)?;
    let answer = client.receive(client.buffer(MAX_REQUEST)?).tag(tag).wait(PATIENCE)?;
    Ok(String::from_utf8(answer.buffer.to_vec())?)
}

/// Plays one client, and says how it went.
fn play(client: &Endpoint, role: &str, server: &str) -> Result<()> {
    let server = client.add_peer(&server.parse()?)?;
    call(client, server, 0, "hello")?;
    match role {
        "polite" => {
            let mut correct = 0;
            for number in 0..CALLS {
                let text = format!("call {number} of process {}", std::process::id());
                correct += u64::from(call(client, server, number, &*text)?.chars().rev().eq(text.chars()));
            }
            println!("{correct} of {CALLS} answers were right");
        }
        "greedy" => println!("{}", call(client, server, 1, vec![0; 1 << 20])?),
        "hasty" => {
            client.send(server, client.buffer_from("never mind")?).data(1).wait(PATIENCE)?;
            println!("left before its answer");
        }
        "deaf" => {
            let mut events = client.peer_events()?;
            client.send(server, client.buffer_from("blob")?).data(1).wait(PATIENCE)?;
            while !matches!(events.wait(PATIENCE)?, Some(PeerEvent::Lost { .. })) {}
            println!("was dropped");
        }
        _ => {
            // What is posted moves only while the endpoint is polled.
            for tag in 0..8 {
                client.send(server, client.buffer(1 << 20)?).data(tag).post(tag)?;
            }
            println!("stalled with 8 requests half sent");
            std::thread::sleep(PATIENCE);
        }
    }
    Ok(())
}

fn run_clients(server: &str) -> Result<()> {
    let start = |role| -> Result<_> {
        Ok((role, Command::new(std::env::current_exe()?).args([role, server]).stdout(Stdio::piped()).spawn()?))
    };
    let hear = |(role, process): &mut (&str, Child)| -> Result<()> {
        let said = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines().next();
        println!("{role}: {}", said.ok_or("a client has failed")??);
        Ok(())
    };
    let mut sleepy = start("sleepy")?;
    hear(&mut sleepy)?;
    for client in ["hasty", "deaf", "greedy", "polite", "polite"].map(start) {
        let mut client = client?;
        hear(&mut client)?;
        client.1.wait()?;
    }
    sleepy.1.kill()?;
    sleepy.1.wait()?;
    Ok(())
}

fn main() -> Result<()> {
    let endpoint = Endpoint::open(&Hints::new().provider("tcp").bind("127.0.0.1", None).strangers())?;
    if let [role, server] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        return play(&endpoint, role, server);
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let address = endpoint.address().to_string_with_secret();
        let mut clients = tokio::task::spawn_blocking(move || run_clients(&address));
        let mut outcome = Ok(Ok(()));
        let Statistics { reached, evicted, .. } = serve(endpoint, async { outcome = (&mut clients).await }).await?;
        println!("{reached} clients came and went, and {evicted} was evicted");
        outcome?
    })
}
