//! `killcord budget`.

use std::time::Instant;

use killcord_client::Client;
use killcord_proto::api::{
    BudgetQuery, BudgetRequest, BudgetSet, BudgetStatus, Recorded, ResetRequest, StatusQuery, Wait,
};
use killcord_proto::base::scope::Scope;
use killcord_proto::base::text::Plain;

use crate::args::{self, Budget, SetBudget};
use crate::exit::{Exit, Outcome};
use crate::incident::stop;
use crate::output::{self, Output};
use crate::verdict;

const SHOWN: usize = 10;

pub async fn budget(client: &Client, action: Budget, out: Output) -> Outcome {
    match action {
        Budget::Set(args) => return set(client, args, out).await,
        Budget::List { name, limit } => {
            let query = BudgetQuery {
                name: name.as_deref().map(String::from),
                limit: limit.or((!out.json).then_some(SHOWN)),
            };
            let list = client.budgets(&query).await?;
            if let (Some(name), []) = (name, &list.budgets[..]) {
                anyhow::bail!("no budget is named `{name}`; `killcord budget list` shows them");
            }
            out.result(&list, || {
                list.budgets.iter().for_each(print);
                if list.budgets.is_empty() {
                    output::line("there are no budgets");
                }
            });
        }
        Budget::Reset { name, scope, reason } => {
            let request = ResetRequest {
                scope: scope.as_ref().map(Scope::to_string),
                reason: args::reason(reason.as_ref()),
            };
            let only = scope.as_ref().map(|scope| format!(" for {scope}")).unwrap_or_default();
            report(
                &client.reset_budget(&name, &request).await?,
                &format!("reset the budget {name}{only}"),
                out,
            );
            mention_trips(client, &name, scope).await;
        }
        Budget::Remove { name } => {
            report(&client.remove_budget(&name).await?, &format!("removed the budget {name}"), out);
            mention_trips(client, &name, None).await;
        }
    }
    Ok(Exit::Done)
}

async fn set(client: &Client, args: SetBudget, out: Output) -> Outcome {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let request = BudgetRequest {
        name: args.name.to_string(),
        scope: args.scope.to_string(),
        each: args.each.as_ref().map(Scope::to_string),
        limit: args.limit.units(),
        unit: Some(args.unit.to_string()),
        per: args.per.to_string(),
        then: args.then.to_string(),
        at: args.at.map(|at| at.to_string()),
        reason: args::reason(args.reason.as_ref()),
        wait: Some(Wait::Seconds(0.1)),
    };
    request.budget().map_err(|why| Exit::Usage.because(why))?;
    let BudgetSet { verdict, budget } = client.set_budget(&request).await?;
    let set = BudgetSet { verdict: stop::await_verdict(client, verdict, deadline).await, budget };
    out.result(&set, || {
        verdict::print(&set.verdict, false);
        set.budget.iter().for_each(print);
    });
    Ok(verdict::exit(&set.verdict, true))
}

fn report(recorded: &Recorded, what: &str, out: Output) {
    out.result(recorded, || _ = output::line(format_args!("{what} at epoch {}", recorded.epoch)));
}

fn print(budget: &BudgetStatus) {
    let BudgetStatus { name, terms, window_ends_at, limit, .. } = budget;
    output::line(format_args!(
        "{}: {}; this window ends at {window_ends_at}",
        Plain(name),
        Plain(terms)
    ));
    output::table(budget.counts.iter().map(|count| {
        let others = [(count.given_out, "given out"), (count.lost, "lost with silent workers")];
        let others = others.into_iter().filter(|(amount, _)| *amount > 0.0);
        let mut notes = Vec::from_iter(others.map(|(amount, what)| format!("{amount} {what}")));
        notes.extend(count.trip.map(|epoch| format!("tripped at epoch {epoch}")));
        [count.scope.to_string(), format!("{} of {limit}", count.spent), notes.join(", ")]
    }));
    more(budget.counts_total - budget.counts.len());
    let unbound = &budget.unbound[..budget.unbound.len().min(SHOWN)];
    output::table(unbound.iter().map(|it| {
        ["not bound".into(), it.name.clone(), format!("#{}", it.serial), it.why.clone()]
    }));
    more(budget.unbound_total - unbound.len());
    budget.warnings.iter().for_each(|warning| output::warning(format_args!("{name}: {warning}")));
}

fn more(left_out: usize) {
    if left_out > 0 {
        output::line(format_args!("  and {left_out} more"));
    }
}

/// A trip is an ordinary stop or pause, and outlasts its count.
async fn mention_trips(client: &Client, name: &str, about: Option<Scope>) {
    let query = StatusQuery { about: about.map(|scope| scope.to_string()), ..Default::default() };
    let Ok(status) = client.status(&query).await else { return };
    for trip in status.stops.iter().filter(|it| it.author.budgets_name() == Some(name)).take(SHOWN)
    {
        let (title, epoch) = (verdict::title(trip), trip.epoch);
        output::warning(format_args!(
            "{title} is still in force; `killcord resume --epoch {epoch}` lifts it"
        ));
    }
}
