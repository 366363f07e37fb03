//! Builds the containment, and puts the child in it, waiting to be let go.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use killcord_net::settings;
use killcord_proto::base::text::Plain;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getegid, geteuid, setpgid};

use crate::channel::{Plan, Report};
use crate::tree::cgroup::Cgroup;
use crate::tree::processes::Processes;
use crate::tree::{Namespace, Tree};
use crate::{priority, sys};

pub(super) struct Prepared {
    pub tree: Tree,
    pub child: Pid,
    /// The child starts its command once the ticket is written here.
    pub gate: UnixStream,
    pub ready: Report,
}

/// Entering a namespace cannot be undone, so on any failure the supervisor starts another keeper.
pub(super) fn prepare(plan: &Plan) -> Result<Prepared, Report> {
    let failed = |error: io::Error| Report::Failed(error.to_string());
    if prctl::set_child_subreaper(true).and_then(|()| prctl::get_child_subreaper()) != Ok(true) {
        return Err(Report::Failed("this host allows no subreaper".into()));
    }
    let descendants = Processes::descendants_of_this_process().map_err(failed)?;
    let cgroup = plan.containment.cgroup.then(Cgroup::create).transpose();
    let cgroup = cgroup.map_err(|error| Report::NoCgroup(error.to_string()))?;
    let namespace = plan.containment.pid_namespace.then(enter_namespace).transpose();
    let namespace = namespace.map_err(|error| Report::NoPidNamespace(error.to_string()))?;

    let (mut gate, childs_end) = UnixStream::pair().map_err(failed)?;
    let forked = sys::fork_keeper(cgroup.as_ref().map(Cgroup::folder));
    let ready = forked.as_ref().ok().copied().flatten().map(|child| Report::Ready {
        child: child.as_raw(),
        init: namespace.as_ref().map(|namespace| namespace.init.as_raw()),
        cgroup: cgroup.as_ref().map(|cgroup| cgroup.path().into()),
    });
    let in_cgroup = cgroup.is_some();
    let mut tree = Tree::new(descendants, cgroup, namespace);
    let failure = match (forked, ready) {
        (Ok(Some(child)), Some(ready)) => {
            drop(childs_end);
            let prepared = hear_outcome(&mut gate)
                .map_err(|error| Report::Failed(format!("cannot prepare the command: {error}")));
            match prepared.and_then(|()| prove(&tree, child, plan)) {
                Ok(()) => return Ok(Prepared { tree, child, gate, ready }),
                Err(report) => {
                    // It has not been reaped, so the id is still its own.
                    _ = kill(child, Signal::SIGKILL);
                    report
                }
            }
        }
        (Ok(_), _) => {
            drop(gate);
            be_child(plan, childs_end)
        }
        (Err(error), _) if in_cgroup => {
            Report::NoCgroup(format!("cannot start a process in it: {error}"))
        }
        (Err(error), _) => failed(error),
    };
    crate::launch::purge(&mut tree);
    Err(failure)
}

fn prove(tree: &Tree, child: Pid, plan: &Plan) -> Result<(), Report> {
    tree.prove_cgroup().map_err(|error| Report::NoCgroup(error.to_string()))?;
    tree.prove_signals(child).map_err(|error| {
        if plan.containment.pid_namespace {
            Report::NoPidNamespace(error.to_string())
        } else {
            Report::Failed(format!("this host could not freeze the command: {error}"))
        }
    })
}

/// A forked process says how its set-up went: with a zero byte, or by ending after an error's text.
fn tell_outcome(channel: &mut UnixStream, outcome: io::Result<()>) {
    let told = channel
        .write_all(outcome.as_ref().map_or_else(ToString::to_string, |()| "\0".into()).as_bytes());
    if outcome.and(told).is_err() {
        sys::exit_fork(1);
    }
}

fn hear_outcome(channel: &mut UnixStream) -> io::Result<()> {
    let mut said = [0; 256];
    let length = channel.read(&mut said)?;
    match &said[..length] {
        b"\0" => Ok(()),
        error => Err(io::Error::other(String::from_utf8_lossy(error))),
    }
}

/// From here on the keeper's children are born in a new PID namespace, with a `/proc` to match.
fn enter_namespace() -> io::Result<Namespace> {
    let flags = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
    if unshare(flags).is_err() {
        // Root in a user namespace would lose its rights over other users' files.
        let (uid, gid) = (geteuid(), getegid());
        if uid.is_root() {
            return Err(io::Error::other("root lacks CAP_SYS_ADMIN here"));
        }
        unshare(flags | CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    // The host's later mounts still come in; ours do not go out.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;

    let (mut channel, mut inits_end) = UnixStream::pair()?;
    let Some(init) = sys::fork_keeper(None)? else {
        drop(channel);
        // When init dies the kernel kills the whole namespace, so this ties the tree to the keeper.
        // Had the keeper died already, telling it would fail.
        let tied = prctl::set_pdeathsig(Signal::SIGKILL);
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        let mounted =
            tied.and_then(|()| mount(Some("proc"), "/proc", Some("proc"), flags, None::<&str>));
        _ = prctl::set_name(c"kc-init");
        // The kernel then reaps the orphans that come to init.
        sys::ignore(Signal::SIGCHLD);
        tell_outcome(
            &mut inits_end,
            mounted.map_err(|errno| io::Error::other(format!("cannot mount /proc: {errno}"))),
        );
        sys::close_all_and_sleep()
    };
    drop(inits_end);
    if let Err(error) = hear_outcome(&mut channel) {
        _ = nix::sys::wait::waitpid(init, None);
        return Err(error);
    }
    Ok(Namespace { init, processes: Processes::of_mounted_namespace()? })
}

fn be_child(plan: &Plan, mut gate: UnixStream) -> ! {
    let prepare = || -> nix::Result<()> {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        // With only signals to hold the tree, `sudo` would put a process beyond their reach.
        let by_signals_alone = !plan.containment.cgroup && !geteuid().is_root();
        if by_signals_alone || plan.user.is_some() {
            prctl::set_no_new_privs()?;
        }
        plan.user.as_ref().map(|user| user.become_it()).transpose()?;
        // Last, since a change of user clears it.
        prctl::set_pdeathsig(Signal::SIGKILL)
    };
    tell_outcome(&mut gate, prepare().map_err(Into::into));
    match io::read_to_string(&mut gate) {
        Ok(ticket) if ticket.ends_with('\n') => exec(plan, ticket.trim_end()),
        _ => sys::exit_fork(1),
    }
}

fn exec(Plan { command, nice, .. }: &Plan, ticket: &str) -> ! {
    priority::fall_back_to(*nice);
    _ = SigSet::empty().thread_set_mask();
    let error = Command::new(&command[0]).args(&command[1..]).env(settings::TICKET, ticket).exec();
    _ = writeln!(
        io::stderr(),
        "killcord: cannot run {}: {error}",
        Plain(&command[0].to_string_lossy())
    );
    sys::exit_fork(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
