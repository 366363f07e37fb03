//! `killcord run`.

use killcord::Guard;
use killcord_supervisor::{Containment, Ending, Error, Options};

use crate::args::Run;
use crate::exit::{Exit, Outcome};
use crate::output;

pub fn run(args: Run) -> Outcome {
    let (first, more) = args.scope.split_first().expect("a scope is required");
    let worker = more
        .iter()
        .fold(Guard::builder(first.as_str()), |worker, scope| worker.scope(scope.as_str()));
    let options = Options {
        worker: args.name.iter().fold(worker, |worker, name| worker.name(name)),
        mode: args.mode.chosen()?,
        command: args.command,
        lease: args.lease,
        grace: args.grace.unwrap_or_default(),
        wait: args.wait,
        cleanup: args.cleanup,
        user: args.user,
        containment: args.weaken_containment.map_or(Containment::STRONGEST, Containment::only),
        required: args.require_containment.into_iter().chain(args.weaken_containment).collect(),
    };
    match killcord_supervisor::run(options) {
        Ok(Ending::Status(status)) => killcord_supervisor::exit_like(status),
        Ok(Ending::Refused { refusal, started }) => {
            output::progress(format_args!(
                "killcord: {}: {refusal}",
                if started { "ended" } else { "not started" }
            ));
            Ok(if refusal.is_held() { Exit::Held } else { Exit::Stopped })
        }
        Err(Error::Usage(why)) => Err(Exit::Usage.because(why)),
        Err(Error::Guard(killcord::Error::Unreachable(why))) => Err(Exit::Held.because(why)),
        Err(error) => Err(error.into()),
    }
}
