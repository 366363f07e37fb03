//! `killcord stop --dry-run`, and the same for a pause.

use killcord_client::Client;
use killcord_proto::api::{Hit, Preview, PreviewQuery, Top, TopQuery};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope;
use killcord_proto::base::text::{Plain, some_of};
use serde::Serialize;

use crate::args::Restrict;
use crate::exit::{Exit, Outcome};
use crate::incident::stop;
use crate::inspect::top;
use crate::output::{self, Output, count};
use crate::verdict;

#[derive(Serialize)]
struct DryRun<'a> {
    #[serde(flatten)]
    preview: &'a Preview,
    activity: Option<&'a Top>,
}

pub async fn dry_run(
    client: &Client,
    kind: RestrictionKind,
    args: Restrict,
    out: Output,
) -> Outcome {
    let query = PreviewQuery {
        scope: args.scope.map(|scope| scope.to_string()),
        all: args.all,
        worker: args.worker.clone(),
    };
    let preview: Preview = client.preview(&query).await?;
    // A dry run is worth having without it: from an older controller, say.
    let busiest = TopQuery { scope: query.scope, worker: query.worker, limit: Some(5) };
    let activity = client.top(&busiest).await.ok();
    let is_pause = kind == RestrictionKind::Pause;
    let verb = if is_pause { "hold" } else { "end" };
    out.result(&DryRun { preview: &preview, activity: activity.as_ref() }, || {
        let Preview { scope, workers_total, watchers_total, agents, agents_total, .. } = &preview;
        output::line(format_args!(
            "a {kind} on {} would {verb} the work of {}",
            args.worker
                .as_ref()
                .map_or(verdict::scope(scope).into(), |name| format!("the worker {}", Plain(name))),
            count(*workers_total, "worker")
        ));
        list(&preview.workers, *workers_total);
        if *watchers_total > 0 {
            output::line(format_args!("and any work under that scope in {} more", watchers_total));
            list(&preview.watchers, *watchers_total);
        }
        if is_pause {
            let obeying = preview.workers.iter().filter(|it| it.mode.obeys());
            verdict::warn_of_hold_limits(obeying.map(|it| (&it.name, it.hold_limit_ms)));
        }
        if preview.locked || args.lock {
            output::line("it would take two people to lift");
        }
        if preview.observers > 0 {
            output::line(format_args!(
                "but {} of them would only observe it, so it would stay `committed`",
                preview.observers
            ));
        }
        if preview.failing_open > 0 {
            output::line(format_args!(
                "{} of them would go on if cut off, being fail-open",
                preview.failing_open
            ));
        }
        if *agents_total > 0 {
            output::line(format_args!(
                "gateways would refuse {}: {}",
                count(*agents_total, "agent"),
                some_of(agents.iter())
            ));
        }
        if let Some(top) = &activity {
            output::line(format_args!("its actions: {}", top::in_words(&top.total)));
            output::table(
                top.scopes.iter().map(|it| [it.scope.to_string(), top::in_words(&it.busy)]),
            );
        }
        let voided = if args.worker.is_some() || is_pause {
            "no ticket"
        } else {
            "every earlier ticket under that scope"
        };
        output::line(format_args!("it would void {voided}. Nothing was written"));
    });
    let is_in_use = activity.is_some_and(|top| !top.scopes.is_empty());
    if let Some(near) = preview.near.as_ref().filter(|_| !is_in_use) {
        stop::suggest(near, &preview.scope);
    }
    let matches_nothing =
        preview.workers_total + preview.watchers_total + preview.agents_total == 0;
    Ok(if matches_nothing && !args.allow_unmatched { Exit::Unmatched } else { Exit::Done })
}

fn list(workers: &[Hit], total: usize) {
    output::table(workers.iter().map(|worker| {
        [
            worker.name.clone(),
            format!("#{}", worker.serial),
            scope::list(&worker.scopes),
            verdict::presence(worker.presence).into(),
            worker.mode.to_string(),
        ]
    }));
    if total > workers.len() {
        output::line(format_args!("  and {} more", total - workers.len()));
    }
}
