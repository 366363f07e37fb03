//! Keeps the controllers trusting this cluster's service accounts. It runs beside each controller.

use std::time::Duration;

use anyhow::Context;
use killcord_client::Client;
use killcord_net::settings::Settings;
use killcord_proto::api::{IssuerRequest, TokenRequest};
use serde_json::Value;
use tokio::time::{sleep, timeout};

const EVERY: Duration = Duration::from_secs(15);
const AT_FIRST_EVERY: Duration = Duration::from_secs(1);

/// The issuer is named `cluster`, and `agents` is their service account, in this pod's namespace.
pub async fn keep_trusting(cluster: &str, agents: &str) -> anyhow::Result<()> {
    let api = crate::client().await?;
    let subject = format!("system:serviceaccount:{}:{agents}", api.default_namespace());
    let (mut has_token, mut said) = (false, String::new());
    loop {
        let round = async {
            let controllers = Client::new(Settings::new(None, None)?);
            copy_keys(&api, &controllers, cluster).await?;
            // Only at the start, so that a revocation is not undone at once.
            if !has_token {
                admit_agents(&controllers, cluster, &subject).await?;
                has_token = true;
            }
            Ok(())
        };
        let outcome = timeout(EVERY, round).await.context("no answer in time").flatten();
        let news = outcome.map_or_else(
            |error| format!("cannot bring the cluster's keys up to date: {error:#}"),
            |()| "the cluster's keys are up to date".into(),
        );
        if news != said {
            tracing::info!("{news}");
            said = news;
        }
        sleep(if has_token { EVERY } else { AT_FIRST_EVERY }).await;
    }
}

async fn copy_keys(api: &kube::Client, controllers: &Client, cluster: &str) -> anyhow::Result<()> {
    let get = async |path: &str| {
        anyhow::Ok(api.request::<Value>(http::Request::get(path).body(Vec::new())?).await?)
    };
    let discovery = get("/.well-known/openid-configuration").await?;
    let request = IssuerRequest {
        sign_on: false,
        name: cluster.into(),
        url: discovery["issuer"].as_str().context("the API server names no issuer")?.into(),
        audience: "killcord".into(),
        keys: get("/openid/v1/jwks").await?,
    };
    controllers.set_issuer(&request).await?;
    Ok(())
}

async fn admit_agents(controllers: &Client, cluster: &str, subject: &str) -> anyhow::Result<()> {
    let name = format!("nodes@{cluster}");
    if controllers.tokens().await?.tokens.iter().all(|token| *token.name != name) {
        let request = TokenRequest {
            name,
            role: "worker".into(),
            // An annotation may name any scope, and a dead guard may have had any mode.
            scopes: Vec::new(),
            allow: vec!["observe".into(), "fail-open".into()],
            issuer: Some(cluster.into()),
            expires: None,
            claims: [("sub".into(), subject.into())].into(),
        };
        controllers.create_token(&request).await?;
    }
    Ok(())
}
