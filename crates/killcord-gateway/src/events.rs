//! Server-sent events, passed on only when whole. Clients repair half an event, and then act on it.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use crate::memory::{Buffer, NoRoom};

pub(crate) const EVENT_BYTES: usize = 64 << 20;

pub(crate) struct Events {
    pub partial: Buffer,
    last_byte: Option<u8>,
}

impl Events {
    pub fn new(agent: &Arc<str>) -> Self {
        Self { partial: Buffer::new(agent, EVENT_BYTES), last_byte: None }
    }

    /// The whole events that this chunk completes, and the comments that follow them.
    pub fn push(&mut self, mut chunk: Bytes) -> Result<Bytes, NoRoom> {
        let before = |at: usize| at.checked_sub(1).map(|at| chunk[at]).or(self.last_byte);
        // A line ends with CR, LF or both, and an event with an empty line.
        let ends_empty_line = |&at: &usize| {
            matches!((before(at), chunk[at]), (None | Some(b'\n'), _) | (Some(b'\r'), b'\r'))
                || (at == 0 && self.partial.is_empty())
        };
        let after = |at: usize| at + if chunk[at..].starts_with(b"\r\n") { 2 } else { 1 };
        let mut end =
            memchr::memrchr2_iter(b'\n', b'\r', &chunk).find(ends_empty_line).map_or(0, after);
        // A comment keeps the caller from timing out, and often has no empty line after it.
        let begun = self.partial.as_mut_slice().first().copied();
        while begun.filter(|_| end == 0).or(chunk.get(end).copied()) == Some(b':')
            && let Some(length) = memchr::memchr2(b'\n', b'\r', &chunk[end..])
        {
            end = after(end + length);
        }
        self.last_byte = chunk.last().copied().or(self.last_byte);
        let mut whole = chunk.split_to(end);
        if end > 0 && !self.partial.is_empty() {
            self.partial.push(&whole)?;
            whole = self.partial.take();
        }
        self.partial.push(&chunk)?;
        Ok(whole)
    }
}

#[derive(Default)]
pub(crate) struct Event<'a> {
    pub kind: &'a [u8],
    pub id: &'a [u8],
    pub data: Cow<'a, [u8]>,
}

/// Reads what [`Events::push`] has given.
pub(crate) fn parse(mut batch: &[u8]) -> impl Iterator<Item = Event<'_>> {
    std::iter::from_fn(move || {
        let mut event = Event::default();
        loop {
            let (line, rest) = batch.split_at(memchr::memchr2(b'\n', b'\r', batch)?);
            batch = rest.strip_prefix(b"\r\n").unwrap_or(&rest[1..]);
            if line.is_empty() {
                return Some(event);
            }
            let Some(colon) = memchr::memchr(b':', line) else { continue };
            let value = &line[colon + 1..];
            let value = value.strip_prefix(b" ").unwrap_or(value);
            match &line[..colon] {
                b"event" => event.kind = value,
                b"id" => event.id = value,
                b"data" if event.data.is_empty() => event.data = value.into(),
                b"data" => {
                    event.data.to_mut().push(b'\n');
                    event.data.to_mut().extend_from_slice(value);
                }
                _ => {}
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_events_fields_are_read_whatever_ends_its_lines() {
        for end in ["\n", "\r", "\r\n"] {
            let batch = ": hi\nevent: a\nid:7\ndata: {\ndata:  }\n\ndata: 2\n\n".replace('\n', end);
            let events: Vec<_> = parse(batch.as_bytes())
                .map(|event| [event.kind, event.id, &event.data].join(&b'|'))
                .collect();
            assert_eq!(events, [&b"a|7|{\n }"[..], b"||2"], "{end:?}");
        }
    }

    #[test]
    fn however_a_stream_is_split_it_passes_whole_and_without_delay() {
        for end in ["\n", "\r", "\r\n"] {
            let events =
                ["event: a\n: in\ndata: 1\n\n", ": ping\n", ":\n", "\n", "data: 2\ndata: 3\n\n"]
                    .map(|event| event.replace('\n', end));
            let stream = events.concat();
            for size in 1..=stream.len() {
                let (mut framing, mut passed, mut given) =
                    (Events::new(&"a".into()), Vec::new(), 0);
                for chunk in stream.as_bytes().chunks(size) {
                    passed.extend(framing.push(Bytes::copy_from_slice(chunk)).unwrap());
                    given += chunk.len();
                    let ends = (0..=events.len()).map(|count| events[..count].concat().len());
                    let due = ends
                        .flat_map(|at| [at.saturating_sub(end.len() - 1), at])
                        .filter(|&at| at <= given)
                        .max()
                        .unwrap();
                    assert_eq!(passed, stream.as_bytes()[..due], "{end:?} in chunks of {size}");
                }
            }
        }
    }
}
