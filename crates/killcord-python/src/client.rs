//! The JSON API, for `killcord.Client`.

use std::collections::BTreeMap;
use std::sync::Arc;

use killcord_client::{Blame, Call, Client};
use killcord_guard::roles;
use killcord_net::settings::Settings;
use pyo3::prelude::*;

use crate::errors::{Denied, Invalid, Unreachable};
use crate::waiting::{self, seconds};

#[pyclass(frozen, name = "_Api", module = "killcord._native")]
pub struct Api(Arc<Client>);

#[pymethods]
impl Api {
    #[new]
    fn new(url: Option<&str>, token: Option<&str>) -> PyResult<Self> {
        Ok(Self(Arc::new(Client::new(
            Settings::new(url, token).map_err(|error| Invalid::new_err(error.to_string()))?,
        ))))
    }

    fn get(
        &self,
        py: Python<'_>,
        route: &str,
        query: BTreeMap<String, String>,
        wait: f64,
    ) -> PyResult<Vec<u8>> {
        self.call(py, Call::get(route, &query).waiting(seconds("timeout", wait)?))
    }

    fn post(&self, py: Python<'_>, route: &str, json: &str, wait: f64) -> PyResult<Vec<u8>> {
        let body: serde_json::Value =
            serde_json::from_str(json).map_err(|error| Invalid::new_err(error.to_string()))?;
        self.call(py, Call::post(route, &body).waiting(seconds("timeout", wait)?))
    }
}

impl Api {
    fn call(&self, py: Python<'_>, call: Call) -> PyResult<Vec<u8>> {
        let client = self.0.clone();
        let reply =
            waiting::finish(py, roles::spawn(async move { client.call_raw(&call).await })?)?;
        reply.map_err(|error| Unreachable::new_err(error.to_string()))?.map(Vec::from).map_err(
            |error| match error.blame() {
                Blame::Invalid => Invalid::new_err(error.to_string()),
                Blame::Denied => Denied::new_err(error.to_string()),
                Blame::Unreachable => Unreachable::new_err(error.to_string()),
            },
        )
    }
}
