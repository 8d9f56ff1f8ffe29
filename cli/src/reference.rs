//! Completions and manual pages, made from the command's own description.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{Cli, Result};

#[derive(Args)]
pub struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn print(&self) -> Result<ExitCode> {
        // The generator panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "rfabric", &mut script);
        stdout().write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Manual {
    /// Where to put rfabric.1 and a page for each subcommand
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
}

impl Manual {
    pub fn write(&self) -> Result<ExitCode> {
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.directory))
            .map_err(|error| format!("cannot write to {}: {error}", self.directory.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
