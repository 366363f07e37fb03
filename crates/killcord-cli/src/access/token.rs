//! `killcord token`.

use std::collections::BTreeMap;

use killcord_client::Client;
use killcord_proto::api::{Recorded, RotateRequest, TokenInfo, TokenList, TokenRequest};
use killcord_proto::base::scope;
use killcord_proto::base::text::Plain;
use killcord_proto::base::time::millis;

use crate::args::Token;
use crate::exit::{Exit, Outcome};
use crate::incident::stop;
use crate::output::{self, Output};
use crate::verdict;

pub async fn token(client: &Client, action: Token, out: Output) -> Outcome {
    match action {
        Token::Create { name, role, scope, allow, issuer, claim, expires } => {
            let claims = BTreeMap::from_iter(claim.iter().cloned());
            if claims.len() < claim.len() {
                return Err(
                    Exit::Usage.because("a claim is named twice; make a token for each value")
                );
            }
            let request = TokenRequest {
                name,
                role: role.to_string(),
                scopes: scope.iter().map(ToString::to_string).collect(),
                allow: allow.iter().map(ToString::to_string).collect(),
                issuer,
                claims,
                expires: expires.map(|lifetime| format!("{}ms", millis(lifetime))),
            };
            let created: TokenInfo = client.create_token(&request).await?;
            out.result(&created, || print_secret(&created));
        }
        Token::Rotate { name, overlap } => {
            let request = RotateRequest { overlap: format!("{}ms", millis(overlap)) };
            let rotated: TokenInfo = client.rotate_token(&name, &request).await?;
            out.result(&rotated, || print_secret(&rotated));
            match rotated.overlap_until {
                Some(until) => output::hint(format_args!(
                    "the old secret works until {until}; put this one in each KILLCORD_TOKEN_FILE by then"
                )),
                None => output::hint(
                    "the old secret has ended; its workers are held until they have this one",
                ),
            }
        }
        Token::ResetAdmin(_) => unreachable!("it needs no controller"),
        Token::List => {
            let list: TokenList = client.tokens().await?;
            let header = ["NAME", "ROLE", "CREATED", "SCOPES"].map(String::from);
            let row = |token: &TokenInfo| {
                let scopes =
                    if token.scopes.is_empty() { "all".into() } else { scope::list(&token.scopes) };
                let allowed: String = token.allow.iter().map(|it| format!(" +{it}")).collect();
                let rule = token.rule.iter().map(|rule| format!(" (for {rule})"));
                let person = token
                    .person
                    .iter()
                    .zip(&token.roles)
                    .map(|(name, roles)| format!(" (for {name}, as {roles})"));
                let expiry = token.expires_at.iter().map(|at| format!(" (until {at})"));
                [
                    token.name.to_string(),
                    format!("{}{allowed}", token.role),
                    token.created_at.to_string(),
                    [scopes].into_iter().chain(rule).chain(person).chain(expiry).collect(),
                ]
            };
            out.result(&list, || {
                output::table([header].into_iter().chain(list.tokens.iter().map(row)))
            });
        }
        Token::Revoke { name } => {
            let mut revoked: Recorded = client.revoke_token(&name).await?;
            if let Some(first) = revoked.verdict.take() {
                revoked.verdict = Some(stop::await_verdict(client, first, None).await);
            }
            out.result(&revoked, || {
                let next = if revoked.verdict.is_none() {
                    "; its workers are held within a lease, unless they observe, or fail open and are cut off"
                } else {
                    ""
                };
                output::line(format_args!("revoked {name} at epoch {}{next}", revoked.epoch));
                if let Some(gateways) = &revoked.verdict {
                    verdict::print(gateways, false);
                }
            });
            if let Some(gateways) = &revoked.verdict {
                verdict::advise(gateways);
                return Ok(verdict::exit(gateways, true));
            }
        }
    }
    Ok(Exit::Done)
}

fn print_secret(token: &TokenInfo) {
    if let Some(secret) = &token.token {
        output::line(secret);
    } else if let Some(rule) = &token.rule {
        output::line(format_args!("the token {} is for {}", token.name, Plain(&rule.to_string())));
    }
    if let Some(at) = token.expires_at {
        output::hint(format_args!("it expires at {at}"));
    }
}
