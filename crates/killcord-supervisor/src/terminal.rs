//! Lends the terminal to the tree while it runs, and has it back while it is frozen.

use std::fs::File;
use std::io::{self, IsTerminal, Write};

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgrp, getpid, tcgetpgrp, tcsetpgrp};

use crate::tree::processes::Processes;

/// Leaves the alternate screen, shows the cursor, and turns off mouse and paste reports.
const UNDO_FULL_SCREEN: &str =
    "\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[0m\n";

pub(crate) struct Terminal {
    device: File,
    processes: Processes,
    /// In a pipeline or a script, the terminal stays with the rest of the job until the command
    /// asks for it, so that Ctrl-C still reaches them all.
    wanted: bool,
    /// The modes to go back to, while it is lent.
    lent: Option<Termios>,
    /// The tree's foreground group, which an inner shell changes, and its modes.
    trees: (Pid, Option<Termios>),
}

impl Terminal {
    pub fn controlling(child: Pid) -> Option<Self> {
        let device = File::options().read(true).write(true).open("/dev/tty").ok()?;
        let alone_in_job =
            getpgrp() == getpid() && io::stdin().is_terminal() && io::stdout().is_terminal();
        let processes = Processes::descendants_of_this_process().ok()?;
        Some(Self { device, processes, wanted: alone_in_job, lent: None, trees: (child, None) })
    }

    /// The foreground group, if it is the tree's or was until it ended.
    fn trees_foreground(&self) -> Option<Pid> {
        let group = tcgetpgrp(&self.device).ok()?;
        (group != getpgrp() && !self.processes.is_stranger(group.as_raw())).then_some(group)
    }

    pub fn is_lent(&self) -> bool {
        self.lent.is_some()
    }

    /// The command has tried to use the terminal. Returns whether it now has it.
    pub fn lend_on_demand(&mut self) -> bool {
        self.wanted = true;
        self.lend()
    }

    /// Does nothing unless this job is in the foreground.
    pub fn lend(&mut self) -> bool {
        let in_foreground = self.wanted && tcgetpgrp(&self.device) == Ok(getpgrp());
        if in_foreground {
            self.lent = tcgetattr(&self.device).ok();
            self.trees.1.take().map(|modes| tcsetattr(&self.device, SetArg::TCSANOW, &modes));
            _ = tcsetpgrp(&self.device, self.trees.0);
        }
        in_foreground
    }

    /// The shell takes the terminal when it sees the supervisor stopped, and is not to be robbed.
    pub fn after_being_continued(&mut self) {
        if self.trees_foreground().is_none() {
            self.lent = None;
        }
    }

    /// Puts the modes back too, so that Ctrl-C works while a full-screen program is frozen.
    pub fn take_back(&mut self) {
        if let (Some(modes), Some(group)) = (self.lent.take(), self.trees_foreground()) {
            self.trees = (group, tcgetattr(&self.device).ok());
            _ = tcsetpgrp(&self.device, getpgrp());
            _ = tcsetattr(&self.device, SetArg::TCSANOW, &modes);
        }
    }

    /// Takes it back until the command next asks. Returns whether it had been lent.
    pub fn give_up(&mut self) -> bool {
        let was_lent = self.is_lent();
        self.wanted &= !was_lent;
        self.take_back();
        was_lent
    }

    /// A command that exited by itself left the modes as it wanted them. One that was killed did not.
    pub fn finish(mut self, killed: bool) {
        if killed {
            self.take_back();
            if self.trees.1.is_some_and(|modes| !modes.local_flags.contains(LocalFlags::ICANON)) {
                _ = self.device.write_all(UNDO_FULL_SCREEN.as_bytes());
            }
        } else if self.is_lent() && self.trees_foreground().is_some() {
            _ = tcsetpgrp(&self.device, getpgrp());
        }
    }
}
