//! What an agent saves for its keeper and for the next agent. It lies on the node's `/run`, so it lasts
//! as long as the pods' processes do.
//!
//! The file has two lines of JSON, since the keeper reads the first many times a second. An agent reads
//! its predecessor's file, so a field may be added, with a default, and none may be changed.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use killcord_proto::base::ids::WorkerId;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::pod::Standing;
use killcord_proto::worker::Place;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;

/// The chart mounts the node's own here.
const FOLDER: &str = "/run/killcord";

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The agent's process id.
    pub agent: u32,
    /// If the table is still this one by then, the agent has failed.
    pub due_at: BootTime,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Table<'a> {
    pub pods: Vec<Row<'a>>,
    /// Owed for guards whose containers have ended.
    pub goodbyes: Vec<WorkerId>,
}

#[derive(Serialize, Deserialize)]
pub struct Row<'a> {
    pub uid: Cow<'a, str>,
    pub cgroup: Cow<'a, Cgroup>,
    pub spec: Cow<'a, Spec>,
    pub place: Place,
    pub standing: Standing,
}

fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// Waits until no other agent is left on this node. The lock lasts as long as the file is open.
pub fn lock() -> io::Result<File> {
    let file = File::create(path("lock"))?;
    file.lock()?;
    Ok(file)
}

/// Whether some agent is alive.
pub fn is_locked() -> bool {
    File::open(path("lock")).is_ok_and(|file| file.try_lock_shared().is_err())
}

pub fn save(header: &Header, table: &Table) -> io::Result<()> {
    let lines = [serde_json::to_string(header)?, serde_json::to_string(table)?];
    fs::write(path("pods.new"), lines.join("\n"))?;
    fs::rename(path("pods.new"), path("pods"))
}

pub fn exists() -> bool {
    path("pods").try_exists().unwrap_or(true)
}

fn line(number: usize) -> io::Result<String> {
    let mut lines = BufReader::new(File::open(path("pods"))?).lines();
    lines.nth(number).ok_or(io::ErrorKind::UnexpectedEof)?
}

pub fn header() -> io::Result<Header> {
    Ok(serde_json::from_str(&line(0)?)?)
}

pub fn load() -> io::Result<Table<'static>> {
    if exists() { Ok(serde_json::from_str(&line(1)?)?) } else { Ok(Table::default()) }
}

pub fn remove() -> io::Result<()> {
    fs::remove_file(path("pods"))
}
