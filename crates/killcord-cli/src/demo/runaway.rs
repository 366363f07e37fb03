//! The demo's last story: find the tenant that is in a loop, and set the budget that catches it.

use killcord_proto::api::{BudgetSet, Status, Top};
use serde_json::Value;

use super::fleet::Fleet;
use super::{Rule, tell};
use crate::output::Output;
use crate::verdict;

pub const EMAIL: &str = "tools/send_email";
pub const LOOPER: &str = "tenants/acme";
const MAILERS: usize = 5;
const LIMIT: u64 = 200;

pub(super) async fn play(fleet: &mut Fleet, out: Output) -> anyhow::Result<Rule> {
    tell(
        out,
        format_args!(
            "\n6. One tenant's agent loops, on {MAILERS} more workers. Find it, and set the budget that would have caught it."
        ),
    );
    fleet.start_mailers(MAILERS)?;
    let mut tenants = Vec::new();
    fleet
        .until("the looper to show", async |fleet| {
            let Ok((_, top)) = fleet.operate::<Top>(&format!("top {EMAIL}")).await else {
                return false;
            };
            tenants = Vec::from_iter(
                top.scopes.into_iter().filter(|it| it.scope.as_str().starts_with("tenants/")),
            );
            tenants.len() == 2 && top.workers.len() == MAILERS
        })
        .await?;
    tell(out, format_args!("  $ killcord top {EMAIL}"));
    for tenant in &tenants {
        tell(out, format_args!("    {:16}{:5} actions", tenant.scope, tenant.busy.actions));
    }

    // Held meanwhile, so that every email that is counted below was sent under the budget.
    let (_, hold) = fleet.operate::<Value>(&format!("pause {LOOPER}")).await?;
    let line = format!(
        "budget set emails --scope {EMAIL} --each tenants --limit {LIMIT} --per 1d --then pause"
    );
    tell(
        out,
        format_args!(
            "  $ killcord pause {LOOPER}\n  $ killcord {line}\n  $ killcord resume {LOOPER}"
        ),
    );
    let (_, set) = fleet.operate::<BudgetSet>(&line).await?;
    let [before, _] = fleet.emails();
    fleet.operate::<Value>(&format!("resume --epoch {} --yes", hold["epoch"])).await?;
    let mut trip = None;
    fleet
        .until("the budget to trip", async |fleet| {
            let stops = fleet.operate::<Status>("status").await.map(|(_, status)| status.stops);
            trip =
                stops.unwrap_or_default().into_iter().find(|it| it.author.budgets_name().is_some());
            trip.is_some()
        })
        .await?;
    let (trip, [_, others_at_trip]) = (trip.expect("it was waited for"), fleet.emails());
    tell(out, format_args!("  {}, {}", verdict::title(&trip), trip.author));
    fleet
        .until("the other tenant to work", async |fleet| {
            fleet.emails()[1] >= others_at_trip + MAILERS as u64
        })
        .await?;
    let [after, others] = fleet.emails();
    fleet.operate::<Value>("stop mail").await?;
    fleet.until("the mailers to exit", async |fleet| fleet.have_mailers_exited()).await?;
    for scope in ["mail", LOOPER] {
        fleet.operate::<Value>(&format!("resume {scope} --yes")).await?;
    }
    let (sent, others) = (after - before, others - others_at_trip);
    let has_window_turned = set.budget.is_some_and(|it| it.window_ends_at <= trip.at);
    Ok(Rule {
        rule: "No more than a budget's limit begin",
        held: (sent == LIMIT || has_window_turned) && trip.scope.as_str() == LOOPER,
        measured: format!(
            "the looper sent {sent} under a limit of {LIMIT}, and the other tenant {others} more after the trip"
        ),
    })
}
