//! Results go to standard output, and everything else to standard error.
//!
//! A closed pipe is not an error here: the exit status of a stop must survive `| head`.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::bail;
use killcord_proto::base::text::Plain;
use serde::Serialize;

use crate::exit::Exit;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else whatever `words` prints.
    pub fn result(self, value: &impl Serialize, words: impl FnOnce()) {
        if self.json { _ = json(value) } else { words() }
    }
}

/// Returns whether anybody is still reading.
pub fn line(text: impl Display) -> bool {
    writeln!(io::stdout(), "{text}").is_ok()
}

pub fn json(value: &impl Serialize) -> bool {
    // JSON lets these through bare, and a terminal may obey them.
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    };
    line(
        serde_json::to_string(value)
            .expect("results are plain data")
            .chars()
            .map(escape)
            .collect::<String>(),
    )
}

pub fn progress(text: impl Display) {
    _ = io::stderr().write_all(format!("{}\n", Plain(&text.to_string())).as_bytes());
}

pub fn error(error: &anyhow::Error) {
    progress(format_args!("error: {error:#}"));
}

pub fn warning(text: impl Display) {
    progress(format_args!("warning: {text}"));
}

pub fn hint(text: impl Display) {
    progress(format_args!("hint: {text}"));
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Prints rows in columns. Cells may hold users' text.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    columns(rows).iter().for_each(|row| _ = line(row));
}

pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> =
        rows.into_iter().map(|row| row.map(|cell| Plain(&cell).to_string())).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let pad = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        cells.collect::<String>().trim_end().into()
    };
    rows.iter().map(pad).collect()
}

/// Returns only on a yes.
pub fn confirm(question: &str, yes: bool) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        return Err(
            Exit::Usage.because("there is no terminal to ask on, so nothing was done; add --yes")
        );
    }
    _ = write!(io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()) {
        bail!("nothing was done");
    }
    Ok(())
}

/// One word for a shell, in a command that the user is told to run.
pub fn quoted(word: &str) -> String {
    let bare = !word.is_empty()
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@=+%".contains(c));
    if bare { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
