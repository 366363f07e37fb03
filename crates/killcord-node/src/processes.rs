//! Finds processes in `/proc` by descent and by a mark in their environment, and kills them.
//!
//! They get no process group of their own, which would keep the terminal's Ctrl-C from them.

use std::collections::{BTreeSet, HashMap};

use killcord_guard::roles::Identity;
use rustix::process::Signal;

pub struct Table {
    children: HashMap<i32, Vec<Identity>>,
    by_mark: HashMap<String, Vec<Identity>>,
}

impl Table {
    /// Of the processes that are no older than this one. Gives `None` if `/proc` cannot be read.
    pub fn read() -> Option<Self> {
        let (own, mut table) =
            (Identity::own()?, Self { children: HashMap::new(), by_mark: HashMap::new() });
        for pid in Identity::all_pids().ok()? {
            let Some((process, parent)) = Identity::with_parent(pid).ok()? else { continue };
            if process.could_descend_from(own) {
                table.children.entry(parent).or_default().push(process);
                for mark in process.marks().ok()?.split_whitespace() {
                    table.by_mark.entry(mark.into()).or_default().push(process);
                }
            }
        }
        Some(table)
    }

    /// Those that have the mark or are `known`, with their descendants.
    pub fn family(&self, mark: &str, known: &BTreeSet<Identity>) -> BTreeSet<Identity> {
        let mut unvisited = Vec::from_iter(known.iter().filter(|it| !it.has_ended()));
        unvisited.extend(self.by_mark.get(mark).into_iter().flatten());
        let mut found = BTreeSet::new();
        while let Some(process) = unvisited.pop() {
            if found.insert(*process) {
                unvisited.extend(self.children.get(&process.pid()).into_iter().flatten());
            }
        }
        found
    }
}

/// All are stopped before any dies, or a script would see its command end and start the next, and a
/// child born meanwhile would lose the parent by which it is found.
pub fn kill(mut search: impl FnMut() -> BTreeSet<Identity>) {
    // Bounded, since a process that cannot be signalled may go on starting others.
    const MOST_SEARCHES: usize = 20;
    let mut stopped = BTreeSet::new();
    for _ in 0..MOST_SEARCHES {
        let running = &search() - &stopped;
        if running.is_empty() {
            break;
        }
        running.iter().for_each(|process| process.signal(Signal::STOP));
        stopped.extend(running);
    }
    // The youngest first: the kernel continues a stopped process group that loses its parent.
    stopped.iter().rev().for_each(|process| process.signal(Signal::KILL));
}
