//! Tables and colours. Colour reaches only a terminal, and text from outside never drives one.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rfabric::raw::{Fault, Printable};

/// The most that a column is padded to. A peer's text may be longer than a format can pad.
pub const MAX_WIDTH: usize = 120;

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const QUIET: Style = Style::new().dimmed();

/// `text`, with every line after the first indented and all other control characters escaped.
pub fn lines(text: &str, indent: usize) -> String {
    let lines: Vec<_> = text.lines().map(|line| Printable(line).to_string()).collect();
    lines.join(&format!("\n{:indent$}", ""))
}

/// A fault as the library prints it, less its code.
pub fn sentence(fault: &Fault) -> String {
    rfabric::Error::from(fault.clone()).to_string().replacen(&format!(" [{}]", fault.kind), "", 1)
}

pub fn print_json(value: &impl serde::Serialize) -> crate::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// `value` to three digits, with a multiple's prefix: "1.25 M".
pub fn scaled(value: f64, base: f64, prefixes: &[&str]) -> String {
    let step = (0..prefixes.len()).rev().find(|&step| value >= base.powi(step as i32)).unwrap_or(0);
    let value = value / base.powi(step as i32);
    let decimals = if value.fract() == 0.0 { 0 } else { [10.0, 100.0].iter().filter(|&&edge| value < edge).count() };
    format!("{value:.decimals$} {}", prefixes[step]).trim_end().to_owned()
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// A file for a long run's result. A path that cannot be written is found out before the run, and an old result
/// outlives a run that fails.
pub struct Destination(File);

impl Destination {
    pub fn open(option: &str, path: &Path) -> crate::Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(path);
        Ok(Self(file.map_err(|error| format!("{option} {}: {error}", path.display()))?))
    }

    /// A pipe or a terminal takes its content only once.
    pub fn is_replaceable(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| metadata.is_file())
    }

    pub fn replace(&self, content: &[u8]) -> io::Result<()> {
        if !self.is_replaceable() {
            return (&self.0).write_all(content);
        }
        // In this order a signal never leaves it empty.
        self.0.write_all_at(content, 0)?;
        self.0.set_len(content.len() as u64)
    }
}

pub fn progress_bar(steps: usize) -> crate::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?;
    Ok(ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Columns as wide as their content.
pub struct Table {
    rows: Vec<(Style, Vec<String>)>,
    first_figure: usize,
    indent: usize,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item: Display>) -> Self {
        let mut table = Self { rows: Vec::new(), first_figure: usize::MAX, indent: 0 };
        table.styled_row(HEADING, headings);
        table
    }

    /// Aligns the columns from `first_figure` on to the right.
    pub fn figures_from(self, first_figure: usize) -> Self {
        Self { first_figure, ..self }
    }

    pub fn indented(self) -> Self {
        Self { indent: 2, ..self }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        self.styled_row(Style::new(), cells);
    }

    pub fn styled_row(&mut self, style: Style, cells: impl IntoIterator<Item: Display>) {
        self.rows.push((style, cells.into_iter().map(|cell| Printable(&cell.to_string()).to_string()).collect()));
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let width = |column| {
            self.rows.iter().filter_map(|(_, row)| row.get(column)).map(|it: &String| it.chars().count()).max()
        };
        let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(MAX_WIDTH)).collect();
        self.rows.iter().try_for_each(|(style, row)| {
            let pad = |(column, (cell, &width)): (usize, (&String, &usize))| match column < self.first_figure {
                true => format!("{cell:width$}  "),
                false => format!("{cell:>width$}  "),
            };
            let line: String = row.iter().zip(&widths).enumerate().map(pad).collect();
            writeln!(out, "{:1$}{style}{2}{style:#}", "", self.indent, line.trim_end())
        })
    }
}

/// Writes a line to standard error. `eprintln!` would panic if nobody reads that any more.
pub fn remark(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_three_digits() {
        assert_eq!([0, 8, 1536, 65536, 300_000].map(bytes), ["0 B", "8 B", "1.50 KiB", "64 KiB", "293 KiB"]);
    }

    #[test]
    fn a_cell_cannot_drive_a_terminal_or_add_a_row() {
        let (mut table, mut text) = (Table::new(["name", "n"]).figures_from(1), Vec::new());
        table.row(["a\n\x1b[2J", "10"]);
        table.write(&mut text).unwrap();
        assert!(String::from_utf8(text).unwrap().ends_with("name           n\x1b[0m\na\\n\\u{1b}[2J  10\n"));
    }
}
