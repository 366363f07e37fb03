//! The routes for budgets.

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use killcord_proto::api::{
    BudgetList, BudgetQuery, BudgetRequest, BudgetSet, Recorded, ResetRequest,
};
use killcord_proto::base::budget::word;
use killcord_proto::base::scope::Scope;
use killcord_proto::controller::{Command, Outcome};
use tokio::time::timeout;

use super::extract::{Authenticated, Body, Failure, Params, invalid, unexpected};
use super::operate::{self, Reply};

type NameInPath = Result<Path<String>, PathRejection>;

fn name(path: NameInPath) -> Result<Arc<str>, Failure> {
    word("budget's name", &path.map_err(invalid)?).map_err(invalid)
}

pub(super) async fn list(
    caller: Authenticated,
    Params(query): Params<BudgetQuery>,
) -> Reply<BudgetList> {
    caller.engine.refresh().await?;
    Ok(Json(BudgetList { budgets: caller.read(move |reader| reader.budgets(&query)).await? }))
}

pub(super) async fn set(
    caller: Authenticated,
    Body(request): Body<BudgetRequest>,
) -> Reply<BudgetSet> {
    let (budget, wait) = (request.budget().map_err(invalid)?, operate::wait(request.wait)?);
    let query = BudgetQuery { name: Some(budget.name.to_string()), limit: None };
    let epoch =
        match caller.command(Command::SetBudget { budget: budget.into() }, request.reason).await? {
            Outcome::Recorded(epoch) | Outcome::Repeated(epoch) => epoch,
            other => return Err(unexpected(&other).into()),
        };
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    let verdict = caller.peek(|reader| reader.verdict(epoch))?;
    let budget = caller.read(move |reader| reader.budgets(&query)).await?.pop();
    Ok(Json(BudgetSet { verdict, budget }))
}

pub(super) async fn reset(
    caller: Authenticated,
    path: NameInPath,
    Body(request): Body<ResetRequest>,
) -> Reply<Recorded> {
    let only = request.scope.as_deref().map(Scope::parse).transpose().map_err(invalid)?;
    let command = Command::ResetBudget { name: name(path)?, only };
    Ok(Json(caller.record(command, request.reason).await?.into()))
}

pub(super) async fn remove(caller: Authenticated, path: NameInPath) -> Reply<Recorded> {
    Ok(Json(caller.record(Command::RemoveBudget { name: name(path)? }, None).await?.into()))
}
