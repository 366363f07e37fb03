//! The guard's errors as JSON, from which `ts/errors.ts` makes its classes.

use killcord::{Error, Refusal};
use serde_json::json;

pub fn of_kind(kind: &str, message: impl ToString) -> napi::Error {
    napi::Error::from_reason(json!({"kind": kind, "message": message.to_string()}).to_string())
}

pub fn invalid(message: impl ToString) -> napi::Error {
    of_kind("Invalid", message)
}

pub fn describe(refusal: &Refusal) -> String {
    let kind = match refusal.is_held() {
        true if refusal.is_brief() => "Fetching",
        true => "Held",
        false => "Stopped",
    };
    let mut described = json!({"kind": kind, "message": refusal.to_string()});
    if let Refusal::Stopped { epoch, scope, reason, .. }
    | Refusal::Paused { epoch, scope, reason, .. } = refusal
    {
        described["hold"] = json!({"epoch": epoch, "scope": scope.as_str(), "reason": reason});
    }
    described.to_string()
}

pub fn throw(error: impl Into<Error>) -> napi::Error {
    match error.into() {
        Error::Refused(refusal) => napi::Error::from_reason(describe(&refusal)),
        error @ Error::Denied(_) => of_kind("Denied", error),
        error @ Error::Unreachable(_) => of_kind("Unreachable", error),
        error => invalid(error),
    }
}
