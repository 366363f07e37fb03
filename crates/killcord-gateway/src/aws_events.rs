//! Bedrock's binary stream, passed on in whole messages so that an error can follow any of them.
//!
//! A message is its length, its headers' length, a checksum, the headers, a payload and a checksum.

use std::sync::Arc;

use bytes::{BufMut, Bytes};

use crate::events::EVENT_BYTES;
use crate::memory::{Buffer, NoRoom};

pub(crate) const MEDIA_TYPE: &str = "application/vnd.amazon.eventstream";
const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;
const TEXT_HEADER: u8 = 7;

pub(crate) struct Messages {
    pub partial: Buffer,
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// The whole messages with which `bytes` begins.
fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..length_at(bytes, 0)?.max(1)))
}

impl Messages {
    pub fn new(agent: &Arc<str>) -> Self {
        Self { partial: Buffer::new(agent, EVENT_BYTES) }
    }

    /// The whole messages that this chunk completes.
    pub fn push(&mut self, chunk: &[u8]) -> Result<Bytes, NoRoom> {
        self.partial.push(chunk)?;
        let end = split(self.partial.as_mut_slice()).map(<[u8]>::len).sum();
        if end == 0 {
            return Ok(Bytes::new());
        }
        let mut whole = self.partial.take();
        self.partial.push(&whole.split_off(end))?;
        Ok(whole)
    }
}

pub(crate) fn payloads(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
    split(batch).filter_map(|message| {
        let end = message.len().checked_sub(CHECKSUM_BYTES)?;
        message.get(PRELUDE_BYTES + length_at(message, 4)?..end)
    })
}

/// The message that AWS's clients raise.
pub(crate) fn error(code: &str, text: &str) -> Bytes {
    let text = killcord_proto::base::text::cut(text, i16::MAX as usize);
    let mut headers = Vec::new();
    for (name, value) in
        [(":message-type", "error"), (":error-code", code), (":error-message", text)]
    {
        headers.put_u8(name.len() as u8);
        headers.put(name.as_bytes());
        headers.put_u8(TEXT_HEADER);
        headers.put_u16(value.len() as u16);
        headers.put(value.as_bytes());
    }
    let mut message = Vec::new();
    message.put_u32((PRELUDE_BYTES + headers.len() + CHECKSUM_BYTES) as u32);
    message.put_u32(headers.len() as u32);
    message.put_u32(crc32fast::hash(&message));
    message.extend(headers);
    message.put_u32(crc32fast::hash(&message));
    message.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_a_stream_is_split_only_whole_messages_pass() {
        let (one, stream) = (error("a", "b").len(), error("a", "b").repeat(3));
        for size in 1..=stream.len() {
            let (mut messages, mut passed, mut given) = (Messages::new(&"a".into()), vec![], 0);
            for chunk in stream.chunks(size) {
                passed.extend(messages.push(chunk).unwrap());
                given += chunk.len();
                assert_eq!(passed, stream[..given - given % one]);
            }
        }
    }
}
