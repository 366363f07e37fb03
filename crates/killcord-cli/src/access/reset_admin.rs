//! `killcord token reset-admin`, which goes straight to the store, with no token.

use anyhow::bail;
use killcord_net::linux;
use killcord_net::settings::Secret;
use killcord_proto::store::record::Author;
use killcord_proto::store::recovery;
use killcord_proto::store::rows::{Write, Written};
use serde_json::json;

use crate::args::StoreArgs;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::store::storage::{self, Opened, Storage};

pub async fn reset_admin(args: StoreArgs, out: Output) -> Outcome {
    let secret = Secret::generate("kc");
    // On etcd, running controllers may get a write in first.
    for _ in 0..10 {
        let Opened { store, state, token_file } = Storage::named(&args)?.open().await?;
        let author = Author {
            by: "(store)".into(),
            person: None,
            from: linux::user_and_host().into(),
            reason: "the admin token was lost".into(),
        };
        let (name, changes) =
            recovery::replace_admin(&state, secret.hash(), author, linux::now().wall);
        match store.write(Write { revision: state.revision.next(), changes }.into()).await {
            Written::Conflict => continue,
            Written::Unknown(cause) => {
                bail!("the new token is not known to be stored: {cause}. Run this again")
            }
            Written::Committed => {}
        }
        out.result(&json!({"name": name, "token": secret.expose()}), || {
            _ = output::line(secret.expose())
        });
        if let Some(path) = token_file.filter(|path| path.exists()) {
            storage::save_token(&path, &secret)?;
        }
        return Ok(Exit::Done);
    }
    bail!("controllers keep writing to the store; run this again")
}
