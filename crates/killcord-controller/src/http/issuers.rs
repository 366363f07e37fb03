//! The routes for issuers.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use killcord_proto::api::{Changed, IssuerList, IssuerRequest, Recorded};
use killcord_proto::controller::Command;
use killcord_proto::store::issuers::{self, Issuer, word};

use super::extract::{Authenticated, Body, invalid};
use super::operate::Reply;
use crate::{provider, signed};

pub(super) async fn list(caller: Authenticated) -> Reply<IssuerList> {
    caller.engine.refresh().await?;
    Ok(Json(IssuerList { issuers: caller.read(|reader| reader.issuers()).await? }))
}

pub(super) async fn set(
    caller: Authenticated,
    Body(request): Body<IssuerRequest>,
) -> Reply<Changed> {
    let url = word("the issuer's URL", &request.url).map_err(invalid)?;
    let keys = match request.sign_on {
        true if !request.keys.is_null() => Err("`sign_on` goes without `keys`".into()),
        true => provider::checked_url(&url).map(|_| String::new()),
        false => signed::public_keys(request.keys),
    };
    let issuer = Issuer {
        name: issuers::name(&request.name).map_err(invalid)?.into(),
        url,
        audience: word("the audience", &request.audience).map_err(invalid)?,
        keys: keys.map_err(invalid)?,
    };
    Ok(Json(caller.change(Command::SetIssuer { issuer: issuer.into() }, None).await?))
}

pub(super) async fn remove(
    caller: Authenticated,
    name: Result<Path<String>, PathRejection>,
) -> Reply<Recorded> {
    let name = issuers::name(&name.map_err(invalid)?).map_err(invalid)?.into();
    Ok(Json(caller.record(Command::RemoveIssuer { name }, None).await?.into()))
}
