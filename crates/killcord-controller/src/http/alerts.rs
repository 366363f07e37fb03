//! Prometheus Alertmanager's webhook.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::HttpBody;
use axum::extract::Request;
use futures_util::{StreamExt, stream};
use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::role::Permission;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::text;
use killcord_proto::base::time::WallTime;
use killcord_proto::store::firing::Firing;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::sync::Semaphore;

use super::extract::{Authenticated, Failure, invalid, parse, read_body};
use super::operate::{self, Reply};

const SCOPE_LABEL: &str = "killcord_scope";
const ACTION_LABEL: &str = "killcord_action";
/// Grafana sends these, with the labels of the rule, when it cannot evaluate that rule.
const ABOUT_THE_METRICS: [&str; 2] = ["DatasourceNoData", "DatasourceError"];

const MOST_ALERTS: usize = 5000;
/// Over 6 KiB for each alert.
const BODY_BYTES: usize = 32 << 20;
const ALERTS_AT_ONCE: usize = 256;
/// How long the alerts of one notification may wait for room in the queue of stops.
const PATIENCE: Duration = Duration::from_secs(120);

/// The bytes of all the notifications that are being dealt with.
static ROOM: Semaphore = Semaphore::const_new(4 * BODY_BYTES);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Notification {
    alerts: Vec<Alert>,
    /// How many the sender left out, because of its `max_alerts`.
    truncated_alerts: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Alert {
    status: String,
    labels: BTreeMap<String, String>,
    annotations: Option<BTreeMap<String, String>>,
    starts_at: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Taken {
    /// For each alert, the epoch of its stop or pause, or null if it asked for none.
    epochs: Vec<Option<Epoch>>,
    /// About alerts that stopped nothing, though their sender may think so.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

pub(super) async fn receive(caller: Authenticated, request: Request) -> Reply<Taken> {
    caller.peek(|reader| reader.caller().require(Permission::Restrict))?;
    let stated = request.body().size_hint().upper().unwrap_or(u64::MAX).min(BODY_BYTES as u64);
    // Alertmanager retries only after a 5xx.
    let room = ROOM.try_acquire_many(stated as u32).map_err(|_| {
        Code::Unavailable.because("too many notifications are being dealt with; send it again")
    })?;
    let body = read_body(request, BODY_BYTES).await?;
    // A sender that times out must not leave the later alerts of a large group without their stops.
    let taking = tokio::spawn(async move {
        let _room = room;
        take_all(&caller, tokio::task::block_in_place(move || parse(&body))?).await
    });
    taking.await.map_err(|error| Code::Unavailable.because(error))?.map(Json)
}

async fn take_all(caller: &Authenticated, notification: Notification) -> Result<Taken, Failure> {
    let Notification { alerts, truncated_alerts } = notification;
    if alerts.len() > MOST_ALERTS {
        return Err(invalid(format!("a notification holds at most {MOST_ALERTS} alerts")));
    }
    let warnings = warn(caller, &alerts, truncated_alerts.unwrap_or(0));
    let give_up_at = Instant::now() + PATIENCE;
    // One bad alert must not cost the others their stops.
    let outcomes = stream::iter(alerts).map(|alert| take(caller, alert, give_up_at));
    let outcomes: Vec<_> = outcomes.buffered(ALERTS_AT_ONCE).collect().await;
    let problems = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    // The one that makes Alertmanager retry outranks any other.
    match problems.max_by_key(|problem| problem.code == Code::Unavailable) {
        Some(problem) => Err(problem.clone().into()),
        None => Ok(Taken { epochs: outcomes.into_iter().flatten().collect(), warnings }),
    }
}

fn warn(caller: &Authenticated, alerts: &[Alert], truncated: u64) -> Vec<String> {
    let mut warnings = Vec::new();
    if truncated > 0 {
        caller.engine.metrics.truncated_alerts.inc_by(truncated.min(u32::MAX.into()));
        warnings.push(format!(
            "the sender left out {truncated} alerts, which stopped nothing; raise its `max_alerts`, or \
             make its groups smaller"
        ));
    }
    let blind =
        alerts.iter().filter(|it| it.scope().is_some() && it.is_about_the_metrics()).count();
    if blind > 0 {
        warnings.push(format!(
            "{blind} alerts only say that their rule had no data, and stopped nothing"
        ));
    }
    for warning in &warnings {
        tracing::warn!(event = "alerts_passed_over", "{warning}");
    }
    warnings
}

async fn take(
    caller: &Authenticated,
    alert: Alert,
    give_up_at: Instant,
) -> Result<Option<Epoch>, Problem> {
    let Some(scope) = alert.scope().filter(|_| !alert.is_about_the_metrics()) else {
        return Ok(None);
    };
    let name = text::cut(alert.name(), 100);
    let wrong = |why: &dyn std::fmt::Display| {
        Code::Invalid.because(format!("the alert `{name}` stopped nothing: {why}"))
    };
    let scope = Scope::parse(scope).map_err(|why| wrong(&why))?;
    let action = alert.labels.get(ACTION_LABEL).map(|action| action.trim().to_ascii_lowercase());
    let kind = match action.as_deref() {
        None | Some("stop") => RestrictionKind::Stop,
        Some("pause") => RestrictionKind::Pause,
        Some(_) => return Err(wrong(&format_args!("`{ACTION_LABEL}` must be stop or pause"))),
    };
    let summary = alert.annotations.as_ref().and_then(|notes| notes.get("summary"));
    let reason = format!("alert {name}{}", summary.map(|it| format!(": {it}")).unwrap_or_default());
    let id = alert.id(caller);
    loop {
        match operate::commit(
            caller,
            kind,
            scope.clone().into(),
            &id,
            Default::default(),
            Some(reason.clone()),
        )
        .await
        {
            Err(full) if full.code == Code::Limit && Instant::now() > give_up_at => {
                return Err(Code::Unavailable.because(full.message));
            }
            Err(full) if full.code == Code::Limit => {
                tokio::time::sleep(Duration::from_millis(500)).await
            }
            outcome => return outcome.map(Some),
        }
    }
}

impl Alert {
    fn name(&self) -> &str {
        self.labels.get("alertname").map_or("", String::as_str)
    }

    /// What it asks to have stopped.
    fn scope(&self) -> Option<&String> {
        self.labels.get(SCOPE_LABEL).filter(|_| self.status == "firing")
    }

    fn is_about_the_metrics(&self) -> bool {
        ABOUT_THE_METRICS.contains(&self.name())
    }

    /// A ledger may hold this firing under a hash of its labels and its start as it was written. That
    /// id also serves for a start that is not a time.
    fn id(&self, caller: &Authenticated) -> String {
        let whole = Digest::of(json!([self.labels, self.starts_at]).to_string());
        let whole = format!("alert-{}", &whole.to_string()[..32]);
        let is_known = caller.engine.moment().state.ledger.restriction_with_id(&whole).is_some();
        let Ok(start) = OffsetDateTime::parse(&self.starts_at, &Rfc3339) else { return whole };
        let since_1970 = (start - OffsetDateTime::UNIX_EPOCH).try_into().unwrap_or_default();
        let labels = Digest::of(json!(self.labels).to_string());
        if is_known {
            whole
        } else {
            Firing::new(labels, WallTime::from_unix(since_1970)).to_string()
        }
    }
}
