//! The few messages of etcd's v3 API that are used, with only the fields that are used. Declaring
//! them here spares the build a `protoc`.

use prost::{Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
}

/// Serves as both `RangeRequest` and `DeleteRangeRequest`, whose first two fields are the same.
#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub range_end: String,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    #[prost(int64, tag = "4")]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Put {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

/// Always a test for equality, which is the default `result`.
#[derive(Clone, PartialEq, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    pub target: i32,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(int64, optional, tag = "4")]
    pub version: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "7")]
    pub value: Option<Vec<u8>>,
}

impl Compare {
    /// A key that does not exist has version 0.
    pub fn has_version(key: String, version: i64) -> Self {
        Self { target: 0, key, version: Some(version), value: None }
    }

    /// `None` tests that the key does not exist.
    pub fn holds(key: String, value: Option<Vec<u8>>) -> Self {
        if value.is_some() {
            Self { target: 3, key, version: None, value }
        } else {
            Self::has_version(key, 0)
        }
    }
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Operation {
    #[prost(message, tag = "1")]
    Get(Range),
    #[prost(message, tag = "2")]
    Put(Put),
    #[prost(message, tag = "3")]
    Delete(Range),
}

#[derive(Clone, PartialEq, Message)]
pub struct RequestOp {
    #[prost(oneof = "Operation", tags = "1, 2, 3")]
    pub operation: Option<Operation>,
}

pub fn get(key: String) -> RequestOp {
    get_range(Range { key, ..Range::default() })
}

pub fn get_range(range: Range) -> RequestOp {
    RequestOp { operation: Some(Operation::Get(range)) }
}

pub fn put(key: String, value: Vec<u8>) -> RequestOp {
    RequestOp { operation: Some(Operation::Put(Put { key, value })) }
}

pub fn delete(key: String, range_end: String) -> RequestOp {
    RequestOp { operation: Some(Operation::Delete(Range { key, range_end, ..Range::default() })) }
}

#[derive(Clone, PartialEq, Message)]
pub struct ResponseOp {
    #[prost(message, optional, tag = "1")]
    pub range: Option<RangeResponse>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<RequestOp>,
    #[prost(message, repeated, tag = "3")]
    pub failure: Vec<RequestOp>,
}

impl Txn {
    pub fn of(success: impl Into<Vec<RequestOp>>) -> Self {
        Self { success: success.into(), ..Self::default() }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct TxnResponse {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub responses: Vec<ResponseOp>,
}

impl TxnResponse {
    /// What the operation at `index` read.
    pub fn take(&mut self, index: usize) -> RangeResponse {
        self.responses.get_mut(index).and_then(|response| response.range.take()).unwrap_or_default()
    }

    pub fn take_value(&mut self, index: usize) -> Option<Vec<u8>> {
        self.take(index).kvs.pop().map(|pair| pair.value)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchRequest {
    /// A `WatchCreateRequest` begins with the same two fields.
    #[prost(message, optional, tag = "1")]
    pub create: Option<Range>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchEvent {
    #[prost(message, required, tag = "2")]
    pub kv: KeyValue,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchResponse {
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<WatchEvent>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Authenticate {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct AuthenticateResponse {
    #[prost(string, tag = "2")]
    pub token: String,
}
