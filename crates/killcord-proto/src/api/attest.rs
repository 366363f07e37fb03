//! Signed receipts and pages of the log, and checking them with no controller at hand.
//!
//! A signature is over the JSON's content and not its text, so a file may be reformatted.

use std::fmt;

use schemars::JsonSchema;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::api::{Log, LogQuery, Seal, Verdict};
use crate::base::head::{SecretKey, verifies};
use crate::base::ids::{Digest, PublicKey, Signature};
use crate::base::scope::Scope;
use crate::base::tally::Effect;
use crate::base::time::WallTime;

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unsigned {
    pub killcord_receipt: u32,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The hash of the record before.
    pub previous: Digest,
    pub hash: Digest,
    pub issued_at: WallTime,
    /// For a stop: what workers have reported of it to the controllers that are running now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Effect>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    #[serde(flatten)]
    pub account: Unsigned,
    pub key: PublicKey,
    pub signature: Signature,
}

/// Writes `2.0` as `2`, since tools that reformat JSON turn either into the other.
fn plain_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(plain_numbers),
        Value::Object(members) => members.values_mut().for_each(plain_numbers),
        Value::Number(number) if number.is_f64() => {
            let whole =
                number.as_f64().filter(|float| float.fract() == 0.0 && (0.0..9e15).contains(float));
            *number = whole.map_or(number.clone(), |whole| (whole as u64).into());
        }
        _ => {}
    }
}

/// Everything but `signature`, with sorted keys, no white space, and plain numbers.
fn statement(mut signed: Value) -> String {
    if let Some(members) = signed.as_object_mut() {
        members.remove("signature");
    }
    signed.sort_all_objects();
    plain_numbers(&mut signed);
    format!("killcord document v1 {}", Digest::of(signed.to_string()))
}

const UNSIGNED: Signature = Signature([0; 64]);

impl Unsigned {
    pub fn sign(self, key: &SecretKey) -> Receipt {
        let receipt = Receipt { account: self, key: key.public(), signature: UNSIGNED };
        Receipt { signature: key.sign(&statement(json!(receipt))), ..receipt }
    }
}

impl Seal {
    /// Whether this is the next page of the same listing, so that nothing lies between the two.
    fn continues(&self, last: &Self) -> bool {
        let listing = |seal: &Self| {
            let LogQuery { scope, since, after, find, drills, .. } = seal.asked.clone();
            (seal.key, seal.ledger, seal.token_scopes.clone(), scope, since, after, find, drills)
        };
        last.cursor.is_some()
            && last.cursor == self.asked.cursor
            && self.asked.after.is_none()
            && listing(self) == listing(last)
    }
}

impl Log {
    pub fn seal(
        &mut self,
        asked: LogQuery,
        token_scopes: Vec<Scope>,
        issued_at: WallTime,
        key: &SecretKey,
    ) {
        let Self { ledger, epoch, cursor, .. } = *self;
        let seal = Seal {
            killcord_log: FORMAT,
            asked,
            token_scopes,
            issued_at,
            ledger,
            epoch,
            cursor,
            count: self.records.len(),
            key: key.public(),
            signature: UNSIGNED,
        };
        let mut page = json!(seal);
        page["records"] = json!(self.records);
        self.seals.push(Seal { signature: key.sign(&statement(page)), ..seal });
    }
}

pub enum Verified {
    Receipt(Box<Receipt>),
    Log(Vec<Seal>),
}

impl Verified {
    pub fn key(&self) -> PublicKey {
        match self {
            Self::Receipt(receipt) => receipt.key,
            Self::Log(seals) => seals[0].key,
        }
    }
}

const CHANGED: &str = "it has been changed since it was signed";

pub fn verify(text: &str) -> Result<Verified, String> {
    const SAVE: &str = "save `receipt --json`, or `log --json` without --follow";
    let Strict(mut document) = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("it is not one JSON document ({error}); {SAVE}"))?;
    plain_numbers(&mut document);
    let format = document.get("killcord_receipt").or(document.pointer("/seals/0/killcord_log"));
    match format.and_then(Value::as_u64) {
        None => return Err("it is neither a receipt nor a signed log".into()),
        Some(format) if format != u64::from(FORMAT) => {
            return Err(format!(
                "it has format {format}, and this version of Killcord reads format {FORMAT}"
            ));
        }
        Some(_) => {}
    }
    let verified = match document.get("killcord_receipt") {
        Some(_) => signed(document).map(Verified::Receipt),
        None => pages(&document).map(Verified::Log),
    };
    verified.ok_or_else(|| CHANGED.into())
}

fn signed<T: for<'de> Deserialize<'de>>(document: Value) -> Option<T> {
    let (key, signature) = (
        PublicKey::deserialize(&document["key"]).ok()?,
        Signature::deserialize(&document["signature"]).ok()?,
    );
    let as_written = document["signature"] == signature.to_string();
    let read = T::deserialize(&document).ok()?;
    (as_written && verifies(key, &statement(document), signature)).then_some(read)
}

fn pages(log: &Value) -> Option<Vec<Seal>> {
    let (mut records, mut seals) = (log["records"].as_array()?.as_slice(), Vec::<Seal>::new());
    for seal in log["seals"].as_array()? {
        let (own, later) =
            records.split_at_checked(usize::try_from(seal["count"].as_u64()?).ok()?)?;
        let mut page = seal.as_object().filter(|seal| !seal.contains_key("records"))?.clone();
        page.insert("records".into(), own.into());
        let seal: Seal = signed(page.into())?;
        seals.last().is_none_or(|last| seal.continues(last)).then_some(())?;
        seals.push(seal);
        records = later;
    }
    let last = seals.last()?;
    let whole = json!({"ledger": last.ledger, "epoch": last.epoch, "cursor": last.cursor, "records": log["records"], "seals": log["seals"]});
    (records.is_empty() && whole == *log).then_some(seals)
}

/// JSON without repeated keys. A reader could take the other of two than the one that was signed.
struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Strict(Value::Null)).map(Self)
    }
}

macro_rules! scalars {
    ($($visit:ident($kind:ty)),*) => {$(
        fn $visit<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Strict {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|item| item.map(|Strict(item)| item))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((key, Strict(value))) = members.next_entry()? {
            if object.insert(key, value).is_some() {
                return Err(A::Error::custom("a key is repeated"));
            }
        }
        Ok(object.into())
    }
}
