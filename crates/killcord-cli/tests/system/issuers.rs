//! Signed tokens, and the name that a controller's certificate must have.

use std::fs;
use std::thread::sleep;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use serde_json::{Value, json};

use crate::support::{LEASE, Lab, Run};

fn new_key() -> EncodingKey {
    let pair = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new());
    EncodingKey::from_ec_der(pair.unwrap().as_ref())
}

fn key_set(key: &EncodingKey) -> String {
    let set = json!({"keys": [Jwk::from_encoding_key(key, Algorithm::ES256).unwrap()]});
    serde_json::to_string_pretty(&set).unwrap()
}

fn claims(changes: Value) -> Value {
    let expiry = get_current_timestamp() + 600;
    let mut claims =
        json!({"iss": "https://cluster", "aud": ["killcord"], "sub": "pods:a", "exp": expiry});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims
}

fn signed(key: &EncodingKey, changes: Value) -> String {
    jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims(changes), key).unwrap()
}

const SET: &str = "issuer set main --url https://cluster --keys keys.json";

fn trusting(key: &EncodingKey) -> Lab {
    let lab = Lab::new();
    fs::write(lab.path("keys.json"), key_set(key)).unwrap();
    lab.kc(SET).exits(0);
    lab.kc("token create pods --role worker --scope prod --issuer main --claim sub=pods:*")
        .exits(0);
    lab
}

#[test]
fn a_signed_token_acts_as_the_token_that_its_claims_match_and_no_other_does() {
    let key = new_key();
    let lab = trusting(&key);
    let good = signed(&key, json!({}));
    assert_eq!(lab.http(&good, "GET /v1/whoami", "").1["token"]["name"], "pods");
    assert!(lab.guard("prod/a").token(&good).connect_blocking().is_ok());
    assert!(lab.guard("test/a").token(&good).connect_blocking().is_err());

    let public = EncodingKey::from_secret(key_set(&key).as_bytes()).unwrap();
    let with_the_public_key = jsonwebtoken::encode(&Header::default(), &claims(json!({})), &public);
    let now = get_current_timestamp();
    for (token, why) in [
        (signed(&new_key(), json!({})), "no stored key"),
        (with_the_public_key.unwrap(), "no stored key"),
        (format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap()), "token"),
        (signed(&key, json!({"aud": "vault"})), "audience"),
        (signed(&key, json!({"iss": "https://other"})), "no issuer"),
        (signed(&key, json!({"sub": "people:a"})), "no token goes by"),
        (signed(&key, json!({"exp": now - 600})), "expired"),
        (signed(&key, json!({"nbf": now + 600})), "not yet valid"),
        (signed(&key, json!({"exp": null})), "exp"),
    ] {
        let (status, reply) = lab.http(&token, "GET /v1/whoami", "");
        assert!(status == 401 && reply.to_string().contains(why), "{why}: {reply}");
        let refused =
            lab.guard("prod/a").token(&token).connect_blocking().err().unwrap().to_string();
        assert!(refused.contains(why) && !refused.contains(&token), "{why}: {refused}");
    }
}

#[test]
fn a_worker_outlives_its_tokens_expiry_and_a_restart_but_not_a_revocation() {
    let key = new_key();
    let mut lab = trusting(&key);
    let (token, effects) = (lab.path("token"), lab.effects("a"));
    fs::write(&token, signed(&key, json!({}))).unwrap();
    let mut run = lab.supervise("--scope prod/a", &effects.busy());
    let _worker = run.env("KILLCORD_TOKEN_FILE", &token).start();
    effects.assert_growing();

    fs::write(lab.path("next"), signed(&key, json!({"exp": 1}))).unwrap();
    fs::rename(lab.path("next"), &token).unwrap();
    lab.kill_controller();
    lab.start_controller();
    sleep(2 * LEASE);
    effects.assert_growing();

    lab.kc("token revoke pods").exits(0);
    sleep(2 * LEASE);
    effects.assert_still();
}

#[test]
fn a_file_of_keys_is_read_as_people_save_it_and_holds_no_secret() {
    let key = new_key();
    let lab = trusting(&key);
    let saved = format!("\u{feff}{}\r\n", key_set(&key).replace('\n', "\r\n"));
    fs::write(lab.path("keys.json"), saved).unwrap();
    assert!(lab.kc(SET).exits(0).stdout.contains("already"));
    let shared = r#"{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}"#;
    for (text, why) in
        [(shared, "shared secret"), (r#"{"keys": []}"#, "usable"), ("-----BEGIN", "Key Set")]
    {
        fs::write(lab.path("keys.json"), text).unwrap();
        assert!(lab.kc(SET).exits(1).stderr.contains(why), "{why}");
    }
    assert_eq!(lab.http(&signed(&key, json!({})), "GET /v1/whoami", "").0, 200);
}

#[test]
fn a_certificate_is_checked_against_the_name_that_is_given() {
    let lab = Lab::without_controller();
    lab.certificate("own");
    let _controller = lab.controller_on(7117, "--data data --tls-cert own.pem --tls-key own.key");
    for (name, status) in [(lab.address.ip().to_string(), 0), ("other.example".into(), 1)] {
        let mut status_command = lab.command("status");
        status_command.env("KILLCORD_URL", format!("https://{}", lab.address));
        status_command
            .env("KILLCORD_CA_FILE", "ca.pem")
            .env("KILLCORD_TLS_NAME", name)
            .run()
            .exits(status);
    }
}
