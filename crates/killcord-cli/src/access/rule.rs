//! `killcord rule`.

use killcord::{Epoch, Scope};
use killcord_client::Client;
use killcord_proto::api::{RuleRequest, StatusQuery};
use killcord_proto::base::limits;

use crate::args::{self, Rule, RuleTarget};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::verdict;

fn request(target: &RuleTarget) -> RuleRequest {
    let scope = target.scope.as_ref().map(ToString::to_string);
    RuleRequest { scope, all: target.all, reason: args::reason(target.reason.as_ref()) }
}

fn name(target: &RuleTarget) -> String {
    verdict::scope(target.scope.as_ref().unwrap_or(&Scope::root())).into()
}

async fn timed_pauses(client: &Client) -> Vec<(Epoch, String)> {
    let query = StatusQuery { limit: Some(limits::PAGE), ..Default::default() };
    let stops = client.status(&query).await.map(|it| it.stops).unwrap_or_default();
    let timed = stops.iter().filter(|it| it.lifts_at.is_some());
    timed.map(|it| (it.epoch, verdict::title(it))).collect()
}

pub async fn rule(client: &Client, action: Rule, out: Output) -> Outcome {
    match action {
        Rule::Set(target) => {
            let timed = timed_pauses(client).await;
            let (set, name) = (client.set_rule(&request(&target)).await?, name(&target));
            out.result(&set, || {
                _ = output::line(match set.epoch {
                    Some(epoch) => format!("from epoch {epoch}, two people must resume {name}"),
                    None => format!("the rule on {name} was already so"),
                })
            });
            let still_timed = timed_pauses(client).await;
            for (_, title) in timed.iter().filter(|it| !still_timed.contains(it)) {
                output::warning(format_args!("{title} will no longer lift itself"));
            }
            if client.sign_on().await.is_ok_and(|it| it.provider.is_none()) {
                output::warning(
                    "sign-on is not set up, so only an admin's `resume --override` can lift what the rule locks",
                );
            }
        }
        Rule::List => {
            let list = client.rules().await?;
            let line =
                |scope| output::line(format_args!("two people resume {}", verdict::scope(scope)));
            out.result(&list, || _ = list.scopes.iter().all(line));
        }
        Rule::Remove(target) => {
            let (removed, name) = (client.remove_rule(&request(&target)).await?, name(&target));
            let epoch = removed.epoch;
            out.result(&removed, || {
                _ = output::line(format_args!("removed the rule on {name} at epoch {epoch}"))
            });
            output::hint("what is in force under it stays locked");
        }
    }
    Ok(Exit::Done)
}
