//! `rfabric key`: the file whose key admits a user's clients to that user's servers.

use std::io::{Read, Write, stdin, stdout};
use std::process::ExitCode;

use clap::Args;
use rfabric::raw::key_file::{self, KeyFile};
use rfabric::raw::settings::KEY;

use crate::Result;
use crate::output::remark;

/// Far more than a key may have.
const MOST_INPUT: u64 = 1 << 20;

#[derive(Args)]
#[group(multiple = false)]
#[command(after_help = "To give another host this key:\n  rfabric key --print | ssh HOST rfabric key --install")]
pub struct Options {
    /// Print the key itself
    #[arg(long)]
    print: bool,
    /// Replace the key with the one on standard input
    #[arg(long)]
    install: bool,
    /// Replace the key with a new one
    #[arg(long)]
    new: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let file = KeyFile::locate();
    if options.install {
        let mut key = Vec::new();
        stdin().take(MOST_INPUT).read_to_end(&mut key)?;
        file.install(&key)?;
    } else if options.new {
        file.install(&key_file::generate()?)?;
    }
    let (path, key) = file.load()?;
    let shown = if options.print { &key[..] } else { path.as_os_str().as_encoded_bytes() };
    stdout().write_all(&[shown, b"\n"].concat())?;
    if KEY.bytes().is_some() {
        remark(format_args!("{} is set, and counts in place of this file", KEY.name));
    }
    Ok(ExitCode::SUCCESS)
}
