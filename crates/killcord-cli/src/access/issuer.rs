//! `killcord issuer`.

use killcord_client::Client;
use killcord_proto::api::IssuerRequest;
use killcord_proto::base::ids::Digest;

use crate::args::Issuer;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::processes::files;

pub async fn issuer(client: &Client, action: Issuer, out: Output) -> Outcome {
    match action {
        Issuer::Set { name, url, keys, client_id, audience } => {
            let keys = keys.map(|file| {
                files::read(&file, files::CONFIG_BYTES, |text| {
                    serde_json::from_str(text.trim_start_matches('\u{feff}'))
                        .map_err(|why| format!("it is not a JSON Web Key Set: {why}"))
                })
            });
            let (keys, sign_on) = (keys.transpose()?.unwrap_or_default(), client_id.is_some());
            let audience = client_id.unwrap_or(audience);
            let request = IssuerRequest { name, url, audience, keys, sign_on };
            let set = client.set_issuer(&request).await?;
            out.result(&set, || {
                _ = output::line(match set.epoch {
                    Some(epoch) => format!("set the issuer {} at epoch {epoch}", request.name),
                    None => format!("the issuer {} was already so", request.name),
                })
            });
        }
        Issuer::List => {
            let list = client.issuers().await?;
            let rows = list.issuers.iter().map(|it| {
                let keys = match it.is_sign_on() {
                    true => "(sign-on)".into(),
                    false => format!("{:?}", Digest::of(&it.keys)),
                };
                [it.name.to_string(), it.url.clone(), it.audience.clone(), keys]
            });
            let header = ["NAME", "URL", "AUDIENCE", "KEYS"].map(String::from);
            out.result(&list, || output::table([header].into_iter().chain(rows)));
        }
        Issuer::Remove { name } => {
            let removed = client.remove_issuer(&name).await?;
            out.result(&removed, || {
                output::line(format_args!("removed the issuer {name} at epoch {}", removed.epoch));
            });
        }
    }
    Ok(Exit::Done)
}
