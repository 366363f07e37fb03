//! `killcord` on a real terminal, typed at through tmux.

use std::thread::sleep;

use crate::support::{LEASE, Lab, Process, Run, eventually};

const KINDS: [&str; 3] =
    ["", "--weaken-containment pid-namespace", "--weaken-containment subreaper"];

struct Screen<'a> {
    lab: &'a Lab,
    _server: Process,
}

impl<'a> Screen<'a> {
    fn open(lab: &'a Lab) -> Self {
        let server = lab.program("tmux").args(["-S", "tmux", "-f", "/dev/null", "-D"]).start();
        eventually("tmux's start", || lab.path("tmux").exists());
        let screen = Self { lab, _server: server };
        screen.tmux(&[
            "new-session",
            "-d",
            "-x",
            "160",
            "-y",
            "50",
            "env",
            "PS1=outer> ",
            "bash",
            "--norc",
        ]);
        screen.expect("outer>");
        screen
    }

    #[track_caller]
    fn tmux(&self, arguments: &[&str]) -> String {
        self.lab.program("tmux").args(["-S", "tmux", "-N"]).args(arguments).run().exits(0).stdout
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", line]);
        self.press("Enter");
    }

    #[track_caller]
    fn expect(&self, text: &str) {
        eventually(&format!("{text:?} on the screen"), || {
            self.tmux(&["capture-pane", "-p"]).contains(text)
        });
    }

    /// Waits for the shell's prompt, checks the last exit status, and clears the screen.
    #[track_caller]
    fn expect_status(&self, status: i32) {
        eventually("the prompt", || {
            self.tmux(&["capture-pane", "-p"]).trim_end().ends_with("outer>")
        });
        self.enter("echo status=$?.");
        self.expect(&format!("status={status}."));
        self.press("C-l");
        eventually("a clear screen", || self.tmux(&["capture-pane", "-p"]).trim() == "outer>");
    }
}

impl Drop for Screen<'_> {
    fn drop(&mut self) {
        let tmux = |command: &[&str]| {
            self.lab.program("tmux").args(["-S", "tmux", "-N"]).args(command).run().stdout
        };
        if std::thread::panicking() {
            eprintln!("--- the screen:\n{}", tmux(&["capture-pane", "-p"]).trim_end());
        }
        tmux(&["kill-server"]);
    }
}

#[test]
fn an_interactive_shell_works_under_run_and_survives_a_pause() {
    let lab = Lab::new();
    let screen = Screen::open(&lab);
    for kind in KINDS {
        let effects = lab.effects("job");
        screen.enter(&format!(
            "killcord run --scope prod/a {kind} -- env PS1=in''ner%' ' bash --norc"
        ));
        screen.expect("inner%");
        screen.enter(&format!("sh -c '{}'", effects.busy()));
        effects.assert_growing();
        lab.kc("pause prod").exits(0);
        effects.assert_still();
        lab.kc("resume prod --yes").exits(0);
        effects.assert_growing();
        screen.press("C-c");
        screen.expect("^C");
        screen.enter("echo job=$?.");
        screen.expect("job=130.");
        screen.enter("exit 4");
        screen.expect_status(4);
    }
}

#[test]
fn ctrl_z_freezes_the_whole_tree_and_fg_does_not_thaw_a_paused_one() {
    let lab = Lab::new();
    let screen = Screen::open(&lab);
    for kind in KINDS {
        let [child, detached] = ["child", "detached"].map(|name| lab.effects(name));
        std::fs::write(
            lab.path("job"),
            format!("setsid sh -c '{}' & {}", detached.busy(), child.busy()),
        )
        .unwrap();
        screen.enter(&format!("killcord run --scope prod/a --lease 1s {kind} -- bash job"));
        detached.assert_growing();
        screen.press("C-z");
        screen.expect("Stopped");
        screen.expect_status(148);
        let suspended_at = [child.count(), detached.count()];
        sleep(LEASE);

        lab.kc("pause prod");
        screen.enter("fg");
        screen.expect("bash job");
        child.assert_still();
        assert_eq!([child.count(), detached.count()], suspended_at);
        lab.kc("resume prod --yes").exits(0);
        [&child, &detached].into_iter().for_each(|effects| effects.assert_growing());
        screen.press("C-c");
        screen.expect_status(130);
        detached.assert_still();
    }
}

#[test]
fn ctrl_c_ends_a_script_that_calls_run_and_a_pipeline_keeps_its_terminal() {
    let lab = Lab::new();
    let (screen, effects) = (Screen::open(&lab), lab.effects("a"));
    std::fs::write(
        lab.path("script"),
        format!("for n in 1 2 3; do killcord run --scope a -- sh -c '{}'; done", effects.busy()),
    )
    .unwrap();
    screen.enter("bash script");
    effects.assert_growing();
    screen.press("C-c");
    screen.expect_status(130);

    screen.enter("killcord run --scope a -- sh -c 'echo up; sleep 60' | (read up; echo $up$up; read word < /dev/tty; echo got $word$word)");
    screen.expect("upup");
    screen.enter("key");
    screen.expect("got keykey");
    screen.press("C-c");
    eventually("the goodbye", || lab.status()["workers_total"] == 0);

    screen.enter(
        "killcord run --scope a -- sh -c 'echo $0$0; read word; echo read $word$word' ask | cat",
    );
    screen.expect("askask");
    screen.enter("late");
    screen.expect("read latelate");
}

#[test]
fn the_terminal_is_usable_after_a_stop_kills_a_full_screen_program() {
    let lab = Lab::new();
    let (screen, effects) = (Screen::open(&lab), lab.effects("a"));
    screen.enter(&format!(
        "stty -g > before; killcord run --scope prod/a -- sh -c 'stty raw -echo; tput smcup; {}'",
        effects.busy()
    ));
    effects.assert_growing();
    lab.kc("stop prod").exits(0);
    screen.expect("killcord: ended: stopped at epoch");
    screen.expect_status(77);
    assert_eq!(screen.tmux(&["display-message", "-p", "#{alternate_on}"]).trim(), "0");
    screen.enter("stty -g | cmp - before; echo compared");
    screen.expect("compared\nouter>");
    assert!(!screen.tmux(&["capture-pane", "-p"]).contains("differ"));
}

#[test]
fn stop_shows_answers_arriving_and_resume_asks_first() {
    let lab = Lab::new();
    let screen = Screen::open(&lab);
    let (_healthy, (hung, _)) =
        (lab.worker("a", "--scope prod/a"), lab.worker("b", "--scope prod/b"));
    hung.signal(nix::sys::signal::SIGSTOP);
    screen.enter("killcord stop prod");
    screen.expect("1 of 2 workers confirmed, 1 waiting; leases end within");
    screen.expect("stop 2 on prod: fenced after");
    screen.expect_status(3);

    for (answer, status, check) in [("n", 1, 77), ("Y", 0, 0)] {
        screen.enter("killcord resume prod");
        screen.expect("Resume? [y/N]");
        screen.enter(answer);
        screen.expect_status(status);
        lab.kc("check --scope prod").exits(check);
    }
}

#[test]
fn a_tree_that_was_suspended_when_a_stop_came_does_not_run_on_fg() {
    let lab = Lab::new();
    let (screen, effects) = (Screen::open(&lab), lab.effects("a"));
    // Not dash, which never stops if Ctrl-Z catches it in `vfork`.
    screen.enter(&format!(
        "killcord run --scope prod/a --lease 30s --grace 5s -- bash -c 'trap \"{}\" TERM; {}'",
        effects.once(),
        effects.busy()
    ));
    effects.assert_growing();
    screen.press("C-z");
    screen.expect_status(148);
    let suspended_at = effects.count();
    lab.kc("stop prod --timeout 200ms").exits(4);
    screen.enter("fg");
    screen.expect("killcord: ended");
    screen.expect_status(77);
    assert_eq!(effects.count(), suspended_at);
}

#[test]
fn ctrl_c_runs_the_clean_up_once_and_says_goodbye() {
    let lab = Lab::new();
    let (screen, effects, cleaned) = (Screen::open(&lab), lab.effects("a"), lab.effects("cleaned"));
    screen.enter(&format!(
        "killcord run --scope a --cleanup '{}' -- sh -c '{}'",
        cleaned.once(),
        effects.busy()
    ));
    effects.assert_growing();
    screen.press("C-c");
    screen.expect_status(130);
    assert_eq!(
        (cleaned.assert_still(), &lab.status()["workers_total"]),
        (1, &serde_json::json!(0))
    );
}

#[test]
fn the_terminal_goes_to_whichever_command_of_a_pipeline_reads_it() {
    let lab = Lab::new();
    let screen = Screen::open(&lab);
    screen.enter("killcord run --scope a -- sh -c 'echo $0$0 >&2; read x; echo $x; sleep 60' ask | (read x; echo $x$x; read y </dev/tty; echo $y$y)");
    for (prompt, answer) in [("askask", "one"), ("oneone", "two")] {
        screen.expect(prompt);
        screen.enter(answer);
    }
    screen.expect("twotwo");
    lab.kc("stop a").exits(0);
}
