//! The routes for issuers.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use killcord_proto::api::{IssuerList, IssuerRequest, IssuerSet, Recorded};
use killcord_proto::controller::{Command, Outcome};
use killcord_proto::store::issuers::{self, Issuer, word};

use super::extract::{Authenticated, Body, invalid};
use super::operate::Reply;
use crate::signed;

pub(super) async fn list(caller: Authenticated) -> Reply<IssuerList> {
    caller.engine.refresh().await?;
    Ok(Json(IssuerList { issuers: caller.read(|reader| reader.issuers()).await? }))
}

pub(super) async fn set(
    caller: Authenticated,
    Body(request): Body<IssuerRequest>,
) -> Reply<IssuerSet> {
    let issuer = Issuer {
        name: issuers::name(&request.name).map_err(invalid)?.into(),
        url: word("the issuer's URL", &request.url).map_err(invalid)?,
        audience: word("the audience", &request.audience).map_err(invalid)?,
        keys: signed::public_keys(request.keys).map_err(invalid)?,
    };
    let outcome = caller.command(Command::SetIssuer { issuer: issuer.into() }, None).await?;
    let epoch = if let Outcome::Recorded(epoch) = outcome { Some(epoch) } else { None };
    Ok(Json(IssuerSet { epoch }))
}

pub(super) async fn remove(
    caller: Authenticated,
    name: Result<Path<String>, PathRejection>,
) -> Reply<Recorded> {
    let name = issuers::name(&name.map_err(invalid)?).map_err(invalid)?.into();
    Ok(Json(caller.record(Command::RemoveIssuer { name }, None).await?.into()))
}
