//! The JSON API, for `Client`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use killcord_client::{Call, Client};
use killcord_net::settings::Settings;
use napi::bindgen_prelude::{External, Object};
use napi::{Env, Result};
use napi_derive::napi;

use crate::{errors, promise};

#[napi]
pub fn client(url: Option<String>, token: Option<String>) -> Result<External<Arc<Client>>> {
    let settings = Settings::new(url.as_deref(), token.as_deref()).map_err(errors::invalid)?;
    Ok(External::new(Client::new(settings).into()))
}

/// `json` is the body of a `POST`, or else the query.
#[napi]
pub fn call<'a>(
    env: &'a Env,
    client: &External<Arc<Client>>,
    is_post: bool,
    route: String,
    json: String,
    wait_ms: u32,
) -> Result<Object<'a>> {
    let given: BTreeMap<String, serde_json::Value> =
        serde_json::from_str(&json).map_err(errors::invalid)?;
    let call = if is_post { Call::post(&route, &given) } else { Call::get(&route, &given) };
    let (client, call) = (Arc::clone(client), call.waiting(Duration::from_millis(wait_ms.into())));
    promise::spawn(env, async move { client.call_raw(&call).await }, |_, reply| {
        let reply =
            reply.map_err(|error| errors::of_kind(&format!("{:?}", error.blame()), &error))?;
        Ok(String::from_utf8_lossy(&reply).into_owned())
    })
}
