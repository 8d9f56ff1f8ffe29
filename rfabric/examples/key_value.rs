//! A key-value store whose server runs no code: clients work on its memory with RMA and atomics.
//!
//! The table is open-addressed. Each slot has a key, a version and a value. A client claims a slot
//! by swapping its key in, makes the version odd while it writes, and trusts a read only if the
//! version was even and the same before and after.

use std::time::Duration;

use rfabric::{Address, AtomicOp, Endpoint, Hints, Peer, RemoteKey, Result, Rights};

const SLOTS: u64 = 256;
const VALUE_LEN: usize = 48;
const VERSION: u64 = 8;
const VALUE: u64 = 16;
const SLOT_LEN: u64 = VALUE + VALUE_LEN as u64;
const PATIENCE: Duration = Duration::from_secs(10);

struct Client {
    endpoint: Endpoint,
    server: Peer,
    table: RemoteKey,
}

impl Client {
    fn connect(hints: &Hints, server: &Address, table: RemoteKey) -> Result<Self> {
        let endpoint = Endpoint::open(hints)?;
        Ok(Self { server: endpoint.add_peer(server)?, endpoint, table })
    }

    fn fetch(&self, word: RemoteKey, op: AtomicOp, operand: u64) -> Result<u64> {
        Ok(self.endpoint.fetch(self.server, word, op, &[operand])?.wait(PATIENCE)?.value())
    }

    /// The slot of `key`, which is not zero; with `create`, a free one if it has none yet.
    fn slot(&self, key: u64, create: bool) -> Result<Option<RemoteKey>> {
        for probe in 0..SLOTS {
            let slot = self.table.slice(key.wrapping_add(probe) % SLOTS * SLOT_LEN..);
            let claim = if create { key } else { 0 };
            match self.endpoint.compare(self.server, slot, AtomicOp::CSWAP, &[0], &[claim])?.wait(PATIENCE)?.value() {
                0u64 => return Ok(create.then_some(slot)),
                owner if owner == key => return Ok(Some(slot)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Returns `false` if the table is full.
    fn put(&self, key: u64, value: [u8; VALUE_LEN]) -> Result<bool> {
        let Some(slot) = self.slot(key, true)? else { return Ok(false) };
        while self.fetch(slot.slice(VERSION..), AtomicOp::BOR, 1)? % 2 == 1 {}
        self.endpoint
            .write(self.server, slot.slice(VALUE..), self.endpoint.buffer_from(value)?)
            .delivered()
            .wait(PATIENCE)?;
        self.fetch(slot.slice(VERSION..), AtomicOp::SUM, 1)?;
        Ok(true)
    }

    fn get(&self, key: u64) -> Result<Option<Vec<u8>>> {
        let Some(slot) = self.slot(key, false)? else { return Ok(None) };
        loop {
            let before = self.fetch(slot.slice(VERSION..), AtomicOp::READ, 0)?;
            let value = self
                .endpoint
                .read(self.server, slot.slice(VALUE..), self.endpoint.buffer(VALUE_LEN)?)
                .wait(PATIENCE)?;
            if before % 2 == 0 && before == self.fetch(slot.slice(VERSION..), AtomicOp::READ, 0)? {
                return Ok((before > 0).then(|| value.buffer.to_vec()));
            }
        }
    }
}

fn main() -> Result<()> {
    let hints = Hints::new().bind("127.0.0.1", None).rma().atomics();
    let server = Endpoint::open(&hints.clone().automatic_progress())?;
    let table = server.expose((SLOTS * SLOT_LEN) as usize, Rights::ReadWrite)?;

    // Keys that are a multiple of the table's size apart collide.
    let keys = || (1..=20).map(|index| index * SLOTS / 2);
    let write_all = |writer: u8| -> Result<()> {
        let client = Client::connect(&hints, server.address(), table.key())?;
        keys().try_for_each(|key| client.put(key, [writer; VALUE_LEN]).map(drop))
    };
    std::thread::scope(|scope| {
        let writers = [1, 2, 3].map(|writer| scope.spawn(move || write_all(writer)));
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer does not panic"))
    })?;

    let reader = Client::connect(&hints, server.address(), table.key())?;
    let values = keys().map(|key| reader.get(key)).collect::<Result<Vec<_>>>()?;
    let whole = values.iter().flatten().filter(|value| value.iter().all(|&byte| byte == value[0] && byte > 0)).count();
    println!("{whole} values are whole, and key 7 has {:?}", reader.get(7)?);
    Ok(())
}
