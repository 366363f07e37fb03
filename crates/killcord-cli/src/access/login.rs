//! `killcord login` and `killcord logout`, and the sign-in that they keep for other commands.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use killcord_client::{Client, ClientError};
use killcord_net::address::Address;
use killcord_net::settings::{self, Credential, Secret, SettingError, Settings};
use killcord_proto::api::{SignOnFinish, TokenInfo};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::problem::Code;
use killcord_proto::base::text::Plain;
use serde_json::json;

use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::store::storage;

/// Providers' codes last ten or fifteen minutes.
const PATIENCE: Duration = Duration::from_secs(15 * 60);

/// One for each controller, so that a sign-in is sent to no other fleet.
fn files(settings: &Settings) -> Vec<PathBuf> {
    let folder = settings::user_folder().map(|folder| folder.join("sign-ins"));
    let name = |address| Digest::of(format!("{address}")).to_string();
    settings.addresses.iter().filter_map(|it| Some(folder.as_ref()?.join(name(it)))).collect()
}

/// A token that the environment names comes first. Workers never come here.
pub fn with_sign_in(mut settings: Settings) -> Settings {
    let files = files(&settings);
    if matches!(settings.credential, Credential::Saved { .. })
        && files.iter().all(|file| file.exists())
        && let Some(file) = files.into_iter().next()
    {
        settings.credential = Credential::SignIn(file);
    }
    settings
}

/// One for each controller that the environment names, which asks no other.
pub fn client_for_each_controller() -> Result<Vec<Client>, SettingError> {
    let only = |address: &Address| {
        Settings::new(Some(&address.to_string()), None).map(with_sign_in).map(Client::new)
    };
    Settings::new(None, None)?.addresses.iter().map(only).collect()
}

pub async fn login(client: &Client, out: Output) -> Outcome {
    let files = files(client.settings());
    anyhow::ensure!(!files.is_empty(), "there is no home folder to keep a sign-in in");
    let started = client.start_sign_on().await?;
    output::progress(format_args!("Open {}", started.url));
    output::progress(format_args!("and confirm the code {}", started.check));
    let request = SignOnFinish { secret: started.secret, code: None, redirect_uri: None };
    let token = await_person(client, &request, Duration::from_millis(started.interval_ms)).await?;
    let secret = Secret::parse(token.token.as_deref().unwrap_or_default(), "the reply")?;
    files.iter().try_for_each(|file| storage::save_token(file, &secret))?;

    let token = TokenInfo { token: None, ..token };
    out.result(&token, || _ = output::line(describe(&token)));
    if !matches!(client.settings().credential, Credential::Saved { .. }) {
        output::warning(
            "commands use the token in KILLCORD_TOKEN or KILLCORD_TOKEN_FILE until you unset it",
        );
    }
    Ok(Exit::Done)
}

async fn await_person(
    client: &Client,
    request: &SignOnFinish,
    mut interval: Duration,
) -> anyhow::Result<TokenInfo> {
    let (began, mut warned) = (Instant::now(), false);
    while began.elapsed() < PATIENCE {
        tokio::time::sleep(interval).await;
        match client.finish_sign_on(request).await {
            Ok(finished) if let Some(token) = finished.token.clone() => return Ok(token),
            Ok(finished) if finished.slow_down => interval += Duration::from_secs(5),
            Ok(_) => {}
            Err(error) if !error.is_transient() => return Err(error.into()),
            Err(error) if !std::mem::replace(&mut warned, true) => {
                output::warning(format_args!("still trying: {error}"))
            }
            Err(_) => {}
        }
    }
    bail!("the code was not confirmed in time; run `killcord login` again")
}

fn describe(token: &TokenInfo) -> String {
    let (name, roles) = (token.person.as_deref(), token.roles.as_deref());
    let [name, roles] = [name, roles].map(|it| Plain(it.unwrap_or_default()));
    let until = token.expires_at.map(|at| format!(", until {at}")).unwrap_or_default();
    format!("signed in as {name} ({roles}){until}")
}

/// It is kept if no controller could end it, so that the command can be repeated.
pub async fn logout(out: Output) -> Outcome {
    let mut settings = Settings::new(None, None)?;
    let kept = Vec::from_iter(files(&settings).into_iter().filter(|file| file.exists()));
    if let Some(file) = kept.first() {
        settings.credential = Credential::SignIn(file.clone());
        let client = Client::new(settings);
        let ended = async { client.revoke_token(&client.whoami().await?.token.name).await };
        match ended.await {
            Err(ClientError::Api(problem)) if problem.code == Code::Unauthorized => {}
            other => _ = other.context("you are still signed in")?,
        }
    }
    kept.iter().try_for_each(fs::remove_file)?;
    let words = if kept.is_empty() { "you were not signed in" } else { "signed out" };
    out.result(&json!({"signed_out": !kept.is_empty()}), || _ = output::line(words));
    Ok(Exit::Done)
}
