//! Verifies signed tokens against the issuers' stored keys. It asks nobody anything.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, JwkSet};
use jsonwebtoken::{DecodingKey, Header, Validation};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::time::{BootTime, Now, WallTime};
use killcord_proto::base::{limits, text};
use killcord_proto::store::issuers::Issuer;
use killcord_proto::store::state::State;
use serde_json::Value;

/// For the issuer's clock, which need not agree with the controller's.
const LEEWAY: Duration = Duration::from_secs(60);

/// A token whose signature, issuer and audience are good. It may have expired.
#[derive(Clone)]
pub(crate) struct Verified {
    issuer: Arc<str>,
    claims: Value,
}

/// Returns the set as it is stored, with nothing but its keys' public parts.
pub(crate) fn public_keys(given: Value) -> Result<String, String> {
    let mut set: JwkSet = serde_json::from_value(given)
        .map_err(|why| format!("the keys are not a JSON Web Key Set: {why}"))?;
    if set.keys.iter().any(|key| matches!(key.algorithm, AlgorithmParameters::OctetKey(_))) {
        return Err("the keys hold a shared secret, and only public keys are taken".into());
    }
    set.keys.retain(|key| DecodingKey::from_jwk(key).is_ok());
    // Replicas of an issuer may list the same keys in another order.
    set.keys.sort_by(|one, other| one.common.key_id.cmp(&other.common.key_id));
    let stored = serde_json::to_string(&set).map_err(|why| why.to_string())?;
    let (most, bytes) = (limits::KEYS_PER_ISSUER, limits::KEY_SET_BYTES);
    if !(1..=most).contains(&set.keys.len()) || stored.len() > bytes {
        return Err(format!("an issuer needs from 1 to {most} usable keys, in {bytes} bytes"));
    }
    Ok(stored)
}

/// None if the secret is not a signed token at all.
pub(crate) fn verify(state: &State, secret: &str) -> Option<Result<Verified, Problem>> {
    let header = jsonwebtoken::decode_header(secret).ok()?;
    let claimed: Value = jsonwebtoken::dangerous::insecure_decode_claims(secret).ok()?;
    let url = claimed["iss"].as_str().unwrap_or_default();
    let mut why = format!("no issuer has the URL {:?}", text::cut(url, limits::CLAIM_BYTES));
    // Several clusters may go by one URL, and then their keys tell them apart.
    for issuer in state.issuers.values().filter(|issuer| issuer.url == url) {
        if issuer.is_sign_on() {
            why = "people sign in with `killcord login`, or in the console".into();
            continue;
        }
        match verify_with(issuer, &header, secret) {
            Ok(claims) => return Some(Ok(Verified { issuer: issuer.name.clone(), claims })),
            Err(cause) => why = format!("for the issuer `{}`, {cause}", issuer.name),
        }
    }
    Some(Err(Code::Unauthorized.because(format!("the signed token is refused: {why}"))))
}

/// It has come straight from the provider, so it is fresh whatever the clocks say.
pub(crate) fn verify_id_token(issuer: &Issuer, token: &str) -> Result<Value, String> {
    let header = jsonwebtoken::decode_header(token).map_err(|why| why.to_string())?;
    let claims = verify_with(issuer, &header, token)?;
    if claims["iss"] != issuer.url {
        return Err(format!("its issuer must be {}", issuer.url));
    }
    Ok(claims)
}

fn verify_with(issuer: &Issuer, header: &Header, secret: &str) -> Result<Value, String> {
    let set: JwkSet = serde_json::from_str(&issuer.keys).map_err(|why| why.to_string())?;
    let is_meant = |key: &&Jwk| header.kid.is_none() || key.common.key_id == header.kid;
    let mut why = "no stored key verifies it".to_owned();
    for key in set.keys.iter().filter(is_meant).filter_map(|key| DecodingKey::from_jwk(key).ok()) {
        // The key says which algorithms are allowed, and the token does not.
        let mut validation = Validation::new_for_family(key.family());
        validation.set_audience(&[&issuer.audience]);
        validation.set_required_spec_claims(&["exp", "aud"]);
        validation.validate_exp = false;
        match jsonwebtoken::decode(secret, &key, &validation) {
            Ok(token) => return Ok(token.claims),
            Err(error) => match error.kind() {
                ErrorKind::InvalidAudience => {
                    why = format!("its audience must be {}", issuer.audience)
                }
                ErrorKind::MissingRequiredClaim(claim) => why = format!("it lacks `{claim}`"),
                _ => {}
            },
        }
    }
    Err(why)
}

impl Verified {
    /// That of the stored token which it acts as.
    pub fn credential(&self, state: &State) -> Result<Digest, Problem> {
        let token = state.tokens.matching(&self.issuer, &self.claims).ok_or_else(|| {
            let subject = self.claims["sub"].as_str().unwrap_or_default();
            Code::Unauthorized.because(format!(
                "no token goes by the claims of {:?}; an admin can make one with `killcord token \
                 create NAME --role ROLE --issuer {} --claim CLAIM=VALUE`",
                text::cut(subject, limits::CLAIM_BYTES),
                self.issuer
            ))
        });
        Ok(token?.secret_hash)
    }

    /// No later than now, if it has expired or is not yet valid.
    pub fn valid_until(&self, now: Now) -> BootTime {
        let time = |claim: &str| {
            let seconds = self.claims[claim].as_f64().unwrap_or_default();
            WallTime::from_unix(Duration::try_from_secs_f64(seconds).unwrap_or_default())
        };
        if now.wall.after(LEEWAY) < time("nbf") {
            return now.boot;
        }
        now.boot + time("exp").after(LEEWAY).since(now.wall)
    }
}
