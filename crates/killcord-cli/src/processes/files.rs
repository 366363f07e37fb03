//! The files that configure a server.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};

pub const CONFIG_BYTES: u64 = 1 << 20;

pub fn read<T>(
    file: &Path,
    most_bytes: u64,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> anyhow::Result<T> {
    let text = std::fs::File::open(file)
        .and_then(|file| std::io::read_to_string(file.take(most_bytes + 1)));
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(
        text.len() as u64 <= most_bytes,
        "{} is over the limit of {most_bytes} bytes",
        file.display()
    );
    parse(&text).map_err(|why| anyhow!("{}: {why}", file.display()))
}
