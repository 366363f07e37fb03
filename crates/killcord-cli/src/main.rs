//! The `killcord` executable: arguments in, words out.

mod access;
mod args;
mod budget;
mod demo;
mod exit;
mod incident;
mod inspect;
mod notify;
mod output;
mod processes;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_names;
mod store;
mod verdict;

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use clap::{CommandFactory, Parser};
use killcord_client::Client;
use killcord_net::settings::Settings;
use killcord_proto::base::restriction::RestrictionKind;

use crate::access::{grants, issuer, login, reset_admin, rule, token};
use crate::args::{Cli, Command, Token};
use crate::exit::{Exit, Outcome};
use crate::incident::{drill, dry_run, forget, resume, stop};
use crate::inspect::{doctor, log, receipt, status, top};
use crate::output::Output;
use crate::processes::{gateway, run, serve};
use crate::store::{backup, migrate, recover, upgrade};

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_names::use_only_files_and_dns();
    killcord_supervisor::become_keeper_if_asked();
    if let Some(signal) = killcord_guard::roles::last_goodbye::say_if_asked() {
        killcord_supervisor::exit_like(ExitStatus::from_raw(signal));
    }
    let Cli { command, json } = Cli::parse();
    let exit = dispatch(command, Output { json }).unwrap_or_else(|failure| {
        output::error(&failure);
        failure.downcast_ref().map_or(Exit::Failed, |exit::Failure(exit, _)| *exit)
    });
    ExitCode::from(exit as u8)
}

fn dispatch(command: Command, out: Output) -> Outcome {
    match command {
        Command::Serve(args) => serve::serve(args, out),
        Command::Gateway(args) => call_as(Settings::new(None, None)?, async |client| {
            gateway::gateway(client, args, out).await
        }),
        Command::Run(args) => run::run(args),
        #[cfg(feature = "kubernetes")]
        Command::Node(args) => processes::cluster::node(args),
        #[cfg(feature = "kubernetes")]
        Command::Cluster(part) => block_on(processes::cluster::play(part)),
        Command::Restore(args) => block_on(recover::restore(args, out)),
        Command::Migrate(args) => block_on(migrate::migrate(args, out)),
        Command::Token(Token::ResetAdmin(args)) => block_on(reset_admin::reset_admin(args, out)),
        Command::Demo { keep } => block_on(demo::demo(keep, out)),
        Command::DemoPart(part) => demo::part::play(part),
        Command::Doctor => block_on(doctor::doctor(out)),
        Command::Stop { args, .. } if args.dry_run => {
            call(async |client| dry_run::dry_run(client, RestrictionKind::Stop, args, out).await)
        }
        Command::Pause { args, .. } if args.dry_run => {
            call(async |client| dry_run::dry_run(client, RestrictionKind::Pause, args, out).await)
        }
        Command::Drill(args) => call(async |client| drill::drill(client, args, out).await),
        Command::Receipt { epoch } => {
            call(async |client| receipt::receipt(client, epoch, out).await)
        }
        Command::Verify { file, key } => receipt::verify(&file, key, out),
        Command::Stop { args, now, .. } => call(async |client| {
            stop::restrict(client, RestrictionKind::Stop, args, now, None, out).await
        }),
        Command::Pause { args, lasts } => call(async |client| {
            stop::restrict(client, RestrictionKind::Pause, args, false, lasts, out).await
        }),
        Command::Resume(args) => call(async |client| resume::resume(client, args, out).await),
        Command::Status(args) => call(async |client| status::status(client, args, out).await),
        Command::Top(args) => call(async |client| top::top(client, args, out).await),
        Command::Budget(action) => call(async |client| budget::budget(client, action, out).await),
        Command::Notify(args::Notify::Test) => call(async |client| notify::test(client, out).await),
        Command::Log(args) => call(async |client| log::log(client, args, out).await),
        Command::Ticket { scope } => call(async |client| grants::ticket(client, &scope, out).await),
        Command::Check { scope, ticket } => {
            call(async |client| grants::check(client, &scope, ticket, out).await)
        }
        Command::Token(action) => call(async |client| token::token(client, action, out).await),
        Command::Login => {
            call_as(Settings::new(None, None)?, async |client| login::login(client, out).await)
        }
        Command::Logout => block_on(login::logout(out)),
        Command::Rule(action) => call(async |client| rule::rule(client, action, out).await),
        Command::Issuer(action) => call(async |client| issuer::issuer(client, action, out).await),
        Command::Forget(args) => call(async |client| forget::forget(client, args, out).await),
        Command::Backup { file } => call(async |client| backup::backup(client, &file, out).await),
        Command::Recover(args) => call(async |client| recover::recover(client, args, out).await),
        Command::Upgrade(consent) => block_on(upgrade::upgrade(consent, out)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "killcord", &mut script);
            output::line(String::from_utf8_lossy(&script).trim_end());
            Ok(Exit::Done)
        }
    }
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// For what a person may do, who may have signed in.
fn call(command: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
    call_as(login::with_sign_in(Settings::new(None, None)?), command)
}

fn call_as(settings: Settings, command: impl AsyncFnOnce(&Client) -> Outcome) -> Outcome {
    block_on(command(&Client::new(settings)))
}
