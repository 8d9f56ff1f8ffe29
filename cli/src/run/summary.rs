//! The sum of the lines that a job's endpoints have appended to `FI_RFABRIC_STATS`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::num::Saturating;
use std::path::{Path, PathBuf};

use rfabric::raw::Printable;
use rfabric::raw::settings::STATISTICS;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::output::{Table, bytes};

type Count = Saturating<u64>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Traffic {
    operations: Count,
    bytes: Count,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Cache {
    hits: Count,
    misses: Count,
}

/// One endpoint's, or the sum of those that have the same name and route.
#[derive(Default, Serialize, Deserialize)]
struct Rail {
    name: String,
    route: String,
    /// Of a sum: the first of [`STATES`] that any has ended in.
    state: String,
    failures: Count,
    sent: Count,
    received: Count,
}

const STATES: [&str; 4] = ["down", "up", "unreachable", "unused"];

#[derive(Deserialize)]
struct Line {
    #[serde(default)]
    host: String,
    pid: u32,
    sent: BTreeMap<String, Traffic>,
    received: Count,
    unexpected: Count,
    #[serde(default)]
    rails: Vec<Rail>,
    /// The whole process's, so far.
    #[serde(default)]
    cache: Cache,
}

/// A process has opened a fabric of another libfabric.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct ForeignLine {
    provider: String,
    library: String,
    host: String,
    pid: u32,
}

#[derive(Serialize)]
struct PassedThrough {
    provider: String,
    library: String,
    processes: usize,
}

#[derive(Default, Serialize)]
struct Summary {
    processes: usize,
    endpoints: usize,
    sent: BTreeMap<String, Traffic>,
    received: Count,
    unexpected: Count,
    rails: Vec<Rail>,
    cache: Cache,
    passed_through: Vec<PassedThrough>,
    unreadable_lines: usize,
}

/// The file, and where this job's lines begin.
pub struct Record {
    path: PathBuf,
    start: u64,
    _temporary: Option<tempfile::TempPath>,
}

impl Record {
    /// The user's own file, which other hosts may share, or else a temporary one.
    pub fn prepare() -> Result<Self> {
        if let Some(path) = STATISTICS.text() {
            let file = File::options().create(true).append(true).open(&path);
            let start = file
                .and_then(|file| file.metadata())
                .map_err(|error| format!("{} {path}: {error}", STATISTICS.name))?
                .len();
            return Ok(Self { path: std::path::absolute(path)?, start, _temporary: None });
        }
        let file = tempfile::Builder::new().prefix("rfabric-stats-").tempfile();
        let temporary =
            file.map_err(|error| format!("cannot make a file for the statistics: {error}"))?.into_temp_path();
        Ok(Self { path: temporary.to_path_buf(), start: 0, _temporary: Some(temporary) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn summarize(self, as_json: bool) -> io::Result<()> {
        let mut file = BufReader::new(File::open(&self.path)?);
        file.seek(SeekFrom::Start(self.start))?;
        let summary = Summary::of(file)?;
        // In one write, since each rank may print its own.
        let mut text = Vec::new();
        if as_json { writeln!(text, "{}", serde_json::to_string(&summary)?) } else { summary.write(&mut text) }?;
        anstream::stderr().write_all(&text)
    }
}

impl Summary {
    fn of(lines: impl BufRead) -> io::Result<Self> {
        let (mut summary, mut caches, mut foreign) = (Self::default(), BTreeMap::new(), BTreeSet::new());
        for line in lines.split(b'\n') {
            let text = line?;
            let Ok(line) = serde_json::from_slice::<Line>(&text) else {
                match serde_json::from_slice::<ForeignLine>(&text) {
                    Ok(line) => _ = foreign.insert(line),
                    Err(_) => summary.unreadable_lines += 1,
                }
                continue;
            };
            for (route, traffic) in line.sent {
                let total = summary.sent.entry(route).or_default();
                total.operations += traffic.operations;
                total.bytes += traffic.bytes;
            }
            line.rails.into_iter().for_each(|rail| summary.add_rail(rail));
            summary.endpoints += 1;
            summary.received += line.received;
            summary.unexpected += line.unexpected;
            caches.insert((line.host, line.pid), line.cache);
        }
        for ForeignLine { provider, library, .. } in foreign {
            match summary.passed_through.last_mut().filter(|it| it.provider == provider && it.library == library) {
                Some(known) => known.processes += 1,
                None => summary.passed_through.push(PassedThrough { provider, library, processes: 1 }),
            }
        }
        summary.processes = caches.len();
        for cache in caches.into_values() {
            summary.cache.hits += cache.hits;
            summary.cache.misses += cache.misses;
        }
        Ok(summary)
    }

    fn add_rail(&mut self, rail: Rail) {
        let Some(total) = self.rails.iter_mut().find(|it| (&it.name, &it.route) == (&rail.name, &rail.route)) else {
            return self.rails.push(rail);
        };
        let state = STATES.into_iter().find(|&state| state == total.state || state == rail.state);
        total.state = state.map_or(rail.state, str::to_owned);
        (total.failures, total.sent, total.received) =
            (total.failures + rail.failures, total.sent + rail.sent, total.received + rail.received);
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let plural = |count: usize, ending| if count == 1 { "" } else { ending };
        for PassedThrough { provider, library, processes } in &self.passed_through {
            let (provider, library, ending) = (Printable(provider), Printable(library), plural(*processes, "es"));
            writeln!(
                out,
                "rfabric: {processes} process{ending} used {provider} of {library}, whose traffic is not counted"
            )?;
        }
        if self.endpoints == 0 && !self.passed_through.is_empty() {
            return Ok(());
        }
        if self.endpoints == 0 {
            return writeln!(
                out,
                "rfabric: no endpoint has reported. The program opened none on this library, was killed, or ran on \
                 hosts that do not share {}.",
                STATISTICS.name
            );
        }
        let (endpoints, processes) = (self.endpoints, self.processes);
        writeln!(
            out,
            "rfabric: {endpoints} endpoint{} in {processes} process{}",
            plural(endpoints, "s"),
            plural(processes, "es")
        )?;
        if self.sent.is_empty() {
            writeln!(
                out,
                "  nothing was sent; within a host, MPICH uses its own shared memory unless MPIR_CVAR_NOLOCAL=1"
            )?;
        } else {
            let mut table = Table::new(["route", "operations", "bytes"]).figures_from(1).indented();
            self.sent
                .iter()
                .for_each(|(route, it)| table.row([route.clone(), it.operations.to_string(), bytes(it.bytes.0)]));
            table.write(out)?;
        }
        if !self.rails.is_empty() {
            let mut table =
                Table::new(["rail", "route", "state", "failures", "sent", "received"]).figures_from(3).indented();
            for Rail { name, route, state, failures, sent, received } in &self.rails {
                let [name, route, state] = [name, route, state].map(|text| Printable(text).to_string());
                table.row([name, route, state, failures.to_string(), bytes(sent.0), bytes(received.0)]);
            }
            table.write(out)?;
        }
        let share = |part: Count, whole: Count| match whole.0 {
            0 => String::new(),
            whole => format!(" ({:.1}%)", 100.0 * part.0 as f64 / whole as f64),
        };
        let (received, unexpected, Cache { hits, misses }) = (self.received, self.unexpected, self.cache);
        writeln!(out, "  messages received: {received}, unexpected: {unexpected}{}", share(unexpected, received))?;
        writeln!(out, "  registration cache hits: {hits}{}, misses: {misses}", share(hits, hits + misses))?;
        match self.unreadable_lines {
            0 => Ok(()),
            count => writeln!(out, "  lines that could not be read: {count}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_adds_up_and_a_cache_counts_once_for_each_process() {
        let line = |host: &str, route: &str, hits: u64| {
            let sent = format!(r#""sent":{{"{route}":{{"bytes":100,"operations":2}}}},"received":3,"unexpected":1"#);
            format!(r#"{{"host":"{host}","pid":7,{sent},"cache":{{"hits":{hits},"misses":1}}}}"#) + "\n"
        };
        let lines = [line("a", "tcp", 5), line("a", "shm", 6), "{\"pid\n".to_owned(), line("b", "tcp", 10)].concat();
        let summary = Summary::of(lines.as_bytes()).unwrap();
        assert_eq!([summary.endpoints, summary.processes, summary.unreadable_lines], [3, 2, 1]);
        assert_eq!([summary.sent["tcp"].bytes.0, summary.sent["shm"].operations.0, summary.unexpected.0], [200, 2, 3]);
        assert_eq!([summary.cache.hits.0, summary.cache.misses.0], [16, 2]);
    }
}
