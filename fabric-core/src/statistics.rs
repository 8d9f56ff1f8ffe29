//! The file that `FI_RFABRIC_STATS` names.

use std::io::Write;

use serde_json::Value;

use crate::log;
use crate::settings::STATISTICS;

/// Appends the object that `fields` makes, with this process's host and id, if there is such a file.
pub fn record(fields: impl FnOnce() -> Value) {
    let Some(path) = STATISTICS.text() else { return };
    let mut record = fields();
    record["host"] = rustix::system::uname().nodename().to_string_lossy().into();
    record["pid"] = std::process::id().into();
    // One write in append mode, so that the processes of a job can share the file.
    let file = std::fs::File::options().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(format!("{record}\n").as_bytes())) {
        log::announce_once(&STATISTICS.refuse(&path, "cannot be written").cause(error).into());
    }
}
