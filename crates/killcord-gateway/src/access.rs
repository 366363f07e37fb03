//! How each request ended, for the access log and the metrics.

use std::sync::Arc;
use std::time::Instant;

use http::{Method, StatusCode};
use killcord::{Epoch, Grant, Refusal, Scope};
use killcord_guard::roles::GatewayGuard;
use killcord_proto::base::{scope, text};

use crate::Route;
use crate::metrics::Metrics;
use crate::refusals::Denial;

/// Where the requests' ends are told.
pub(crate) struct Audience {
    pub log: bool,
    pub metrics: Option<Arc<Metrics>>,
}

/// One request. It is told when this is dropped, with the last of its reply.
pub(crate) struct Access {
    audience: Arc<Audience>,
    route: Arc<Route>,
    method: Method,
    began: Instant,
    pub agent: Option<Arc<str>>,
    /// All that is known of its scopes until it has a grant.
    pub asked: Vec<Scope>,
    pub grant: Option<Grant>,
    pub status: Option<StatusCode>,
    denied: Option<(&'static str, Option<Epoch>)>,
}

impl Access {
    pub fn begin(audience: Arc<Audience>, route: Arc<Route>, method: Method) -> Box<Self> {
        audience.metrics.iter().for_each(|metrics| metrics.open.inc());
        let (agent, asked, grant, status, denied) = Default::default();
        let began = Instant::now();
        Box::new(Self { audience, route, method, began, agent, asked, grant, status, denied })
    }

    pub fn deny(&mut self, denial: &Denial) {
        self.denied = Some((denial.code.trim_start_matches("killcord_"), denial.epoch));
    }

    /// With the epoch of the stop or the pause that it met.
    fn outcome(&self) -> (&'static str, Option<Epoch>) {
        match (self.denied, self.grant.as_ref().map(Grant::check)) {
            (Some(denied), _) => denied,
            (None, Some(Err(Refusal::Stopped { epoch, .. }))) => ("stopped", Some(epoch)),
            (None, _) if self.status.is_none() => ("abandoned", None),
            (None, _) => ("carried", None),
        }
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        let ((outcome, hold), took) = (self.outcome(), self.began.elapsed());
        let route = if self.route.prefix.is_empty() { "/" } else { &self.route.prefix };
        if let Some(metrics) = &self.audience.metrics {
            metrics.ended(route, outcome, took);
        }
        if self.audience.log {
            let stamped = self.grant.as_ref().map_or(&[][..], GatewayGuard::scopes_of);
            let scopes = stamped.iter().map(|(scope, _)| scope.clone());
            let scopes = if stamped.is_empty() { &self.asked } else { &scopes.collect() };
            // Not the path, which is the caller's text and may hold a secret.
            tracing::info!(
                event = "access",
                agent = self.agent.as_deref(),
                method = text::cut(self.method.as_str(), 16),
                route,
                status = self.status.map(|status| status.as_u16()),
                outcome,
                scopes = scope::list(scopes),
                grant_epoch = stamped.iter().map(|(_, epoch)| epoch.0).min(),
                hold_epoch = hold.map(|epoch| epoch.0),
                ms = took.as_micros() as f64 / 1000.0,
            );
        }
    }
}
