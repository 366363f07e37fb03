//! The operator's client: one method for each route of the API.
//!
//! This crate is internal to Killcord.

mod calls;

use std::time::Duration;

use bytes::Bytes;
use killcord_proto::api::*;
use killcord_proto::api::{
    BudgetList, BudgetQuery, BudgetRequest, BudgetSet, ResetRequest, Tested,
};
use killcord_proto::base::ids::Epoch;
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::time::{millis, parse_duration};
use serde_json::Value;

pub use crate::calls::{Blame, Call, Client, ClientError};

type Reply<T> = Result<T, ClientError>;

const BACKUP_TIMEOUT: Duration = Duration::from_secs(120);
/// For the three requests that a controller makes of the provider.
const SIGN_ON_TIMEOUT: Duration = Duration::from_secs(15);

impl Client {
    /// A stop or a pause. With an id, it is safe to repeat.
    pub async fn restrict(
        &self,
        kind: RestrictionKind,
        request: &RestrictionRequest,
    ) -> Reply<Verdict> {
        self.call(&Call::post(&format!("/v1/{kind}s"), request).waiting(wait(&request.wait))).await
    }

    pub async fn drill(&self, request: &DrillRequest) -> Reply<Verdict> {
        self.call(&Call::post("/v1/drills", request).waiting(wait(&request.wait)).once()).await
    }

    pub async fn resume(&self, request: &ResumeRequest) -> Reply<Resumed> {
        self.call(&Call::post("/v1/resumes", request)).await
    }

    /// The controller holds its reply for up to `wait`, until the verdict has settled.
    pub async fn verdict(&self, epoch: Epoch, wait: Duration) -> Reply<Verdict> {
        let query = VerdictQuery { wait: Some(format!("{}ms", millis(wait))) };
        self.call(&Call::get(&format!("/v1/stops/{epoch}"), &query).waiting(wait)).await
    }

    /// As it came, since the signature also covers fields that this version does not know.
    pub async fn signed_receipt(&self, epoch: Epoch) -> Reply<Value> {
        self.call(&Call::get(&format!("/v1/stops/{epoch}/receipt"), &())).await
    }

    pub async fn top(&self, query: &TopQuery) -> Reply<Top> {
        self.call(&Call::get("/v1/top", query)).await
    }

    pub async fn budgets(&self, query: &BudgetQuery) -> Reply<BudgetList> {
        self.call(&Call::get("/v1/budgets", query)).await
    }

    pub async fn set_budget(&self, request: &BudgetRequest) -> Reply<BudgetSet> {
        self.call(&Call::post("/v1/budgets", request).waiting(wait(&request.wait))).await
    }

    pub async fn reset_budget(&self, name: &str, request: &ResetRequest) -> Reply<Recorded> {
        self.call(&Call::post(&format!("/v1/budgets/{name}/reset"), request).once()).await
    }

    pub async fn remove_budget(&self, name: &str) -> Reply<Recorded> {
        self.call(&Call::delete(&format!("/v1/budgets/{name}"), &())).await
    }

    pub async fn test_notifications(&self) -> Reply<Tested> {
        self.call(
            &Call::post("/v1/notifications/test", &()).waiting(Duration::from_secs(10)).once(),
        )
        .await
    }

    pub async fn preview(&self, query: &PreviewQuery) -> Reply<Preview> {
        self.call(&Call::get("/v1/preview", query)).await
    }

    pub async fn status(&self, query: &StatusQuery) -> Reply<Status> {
        self.call(&Call::get("/v1/status", query)).await
    }

    pub async fn log(&self, query: &LogQuery) -> Reply<Log> {
        self.call(&log_call(query)).await
    }

    /// A [`Log`] as it came, so that its signature still holds.
    pub async fn signed_log(&self, query: &LogQuery) -> Reply<Value> {
        self.call(&log_call(query)).await
    }

    pub async fn ticket(&self, request: &GrantRequest) -> Reply<Ticket> {
        self.call(&Call::post("/v1/tickets", request)).await
    }

    pub async fn check(&self, request: &GrantRequest) -> Reply<Checked> {
        self.call(&Call::post("/v1/checks", request)).await
    }

    pub async fn whoami(&self) -> Reply<WhoAmI> {
        self.call(&Call::get("/v1/whoami", &())).await
    }

    pub async fn tokens(&self) -> Reply<TokenList> {
        self.call(&Call::get("/v1/tokens", &())).await
    }

    pub async fn create_token(&self, request: &TokenRequest) -> Reply<TokenInfo> {
        self.call(&Call::post("/v1/tokens", request).once()).await
    }

    pub async fn rotate_token(&self, name: &str, request: &RotateRequest) -> Reply<TokenInfo> {
        self.call(&Call::post(&format!("/v1/tokens/{name}/rotate"), request).once()).await
    }

    pub async fn revoke_token(&self, name: &str) -> Reply<Recorded> {
        self.call(&Call::delete(&format!("/v1/tokens/{name}"), &())).await
    }

    pub async fn issuers(&self) -> Reply<IssuerList> {
        self.call(&Call::get("/v1/issuers", &())).await
    }

    pub async fn set_issuer(&self, request: &IssuerRequest) -> Reply<Changed> {
        self.call(&Call::post("/v1/issuers", request)).await
    }

    pub async fn remove_issuer(&self, name: &str) -> Reply<Recorded> {
        self.call(&Call::delete(&format!("/v1/issuers/{name}"), &())).await
    }

    pub async fn sign_on(&self) -> Reply<SignOn> {
        self.call(&Call::get("/v1/sign-on", &()).without_token()).await
    }

    /// By the device flow.
    pub async fn start_sign_on(&self) -> Reply<SignOnStarted> {
        let call = Call::post("/v1/sign-on/start", &SignOnStart::default());
        self.call(&call.without_token().waiting(SIGN_ON_TIMEOUT)).await
    }

    pub async fn finish_sign_on(&self, request: &SignOnFinish) -> Reply<SignOnFinished> {
        let call = Call::post("/v1/sign-on/finish", request);
        self.call(&call.without_token().waiting(SIGN_ON_TIMEOUT).once()).await
    }

    pub async fn rules(&self) -> Reply<RuleList> {
        self.call(&Call::get("/v1/rules", &())).await
    }

    pub async fn set_rule(&self, request: &RuleRequest) -> Reply<Changed> {
        self.call(&Call::post("/v1/rules", request)).await
    }

    pub async fn remove_rule(&self, request: &RuleRequest) -> Reply<Recorded> {
        self.call(&Call::delete("/v1/rules", request)).await
    }

    pub async fn forget(&self, request: &ForgetRequest) -> Reply<Recorded> {
        self.call(&Call::post("/v1/forget", request).once()).await
    }

    pub async fn recover(&self, request: &RecoverRequest) -> Reply<Recorded> {
        self.call(&Call::post("/v1/recover", request).once()).await
    }

    pub async fn upgrade(&self, request: &UpgradeRequest) -> Reply<Upgraded> {
        self.call(&Call::post("/v1/upgrade", request).once()).await
    }

    /// The bytes of a backup file.
    pub async fn backup(&self) -> Reply<Bytes> {
        self.call_raw(&Call::get("/v1/backup", &()).waiting(BACKUP_TIMEOUT)).await
    }
}

fn log_call(query: &LogQuery) -> Call {
    let wait = query.wait.as_deref().and_then(|wait| parse_duration(wait).ok());
    Call::get("/v1/log", query).waiting(wait.unwrap_or_default())
}

/// The controller refuses a wait that cannot be read, and does so at once.
fn wait(asked: &Option<Wait>) -> Duration {
    asked.as_ref().and_then(|wait| wait.duration().ok()).unwrap_or_default()
}
