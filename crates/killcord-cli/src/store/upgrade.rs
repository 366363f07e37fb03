//! `killcord upgrade`.

use anyhow::bail;
use futures_util::future::join_all;

use killcord_proto::api::{StatusQuery, UpgradeRequest, Upgraded};
use killcord_proto::base::format::Format;
use killcord_proto::base::role::Role;
use killcord_proto::base::text::Plain;

use crate::access::login;
use crate::args::{self, Consent};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

pub async fn upgrade(consent: Consent, out: Output) -> Outcome {
    // Each controller is asked by itself, since it is their differences that matter here.
    let clients = login::client_for_each_controller()?;
    let query = StatusQuery { limit: Some(1), ..Default::default() };
    let replies = join_all(clients.iter().map(|client| client.status(&query))).await;
    let answered =
        clients.iter().zip(&replies).filter_map(|(c, reply)| Some((c, reply.as_ref().ok()?)));
    let Some((client, status)) =
        answered.max_by_key(|(_, status)| (status.newest_format, status.trouble.is_none()))
    else {
        bail!(replies.into_iter().find_map(Result::err).expect("there is an address"));
    };
    if let Some(trouble) = &status.trouble {
        bail!("{} cannot upgrade the ledger: {trouble}", client.address());
    }
    let (from, to) = (status.format, status.newest_format);
    for (other, reply) in clients.iter().zip(&replies) {
        let address = other.address();
        match reply {
            Ok(status) if status.newest_format >= to.max(Format::NEWEST) => {}
            Ok(status) => output::warning(format_args!(
                "{address} is older, and serves only up to format {}",
                status.newest_format
            )),
            Err(_) => output::warning(format_args!("{address} did not answer, and may be older")),
        }
    }
    if to < Format::NEWEST {
        bail!(
            "no controller that answered knows format {}; restart them with the new version first",
            Format::NEWEST
        );
    }
    if from == to {
        out.result(&Upgraded { format: to, epoch: None }, || {
            output::line(format_args!("the ledger has format {to} already, which is the newest"));
        });
        return Ok(Exit::Done);
    }
    let token = client.whoami().await?.token;
    if token.role != Role::Admin || !token.scopes.is_empty() {
        bail!(
            "the token `{}` may not upgrade the ledger; that takes an admin's without scopes",
            Plain(&token.name)
        );
    }

    output::progress(format_args!(
        "This moves ledger {} from format {from} to format {to}. Older controllers will stop serving it, \
         and workers that can reach only those will be held. An older command line will be unable to back \
         it up. The only way back is to restore an earlier backup, which stops everything.",
        status.ledger
    ));
    output::confirm("Does every controller run the new version?", consent.yes)?;
    let request = UpgradeRequest { format: to, reason: args::reason(consent.reason.as_ref()) };
    let upgraded = match client.upgrade(&request).await {
        Err(error) if error.is_transient() => bail!(
            "the upgrade may or may not be committed ({error}); it is safe to run this command again"
        ),
        reply => reply?,
    };
    out.result(&upgraded, || _ = output::line(format_args!("the ledger now has format {to}")));
    Ok(Exit::Done)
}
