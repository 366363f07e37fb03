//! Server-sent events, passed on only when whole. Clients repair half an event, and then act on it.

use bytes::{Bytes, BytesMut};

pub(crate) const EVENT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Events {
    partial: BytesMut,
    last_byte: Option<u8>,
}

impl Events {
    /// The whole events that this chunk completes, or `None` if one is past the limit.
    pub fn push(&mut self, mut chunk: Bytes) -> Option<Bytes> {
        let before = |at: usize| at.checked_sub(1).map(|at| chunk[at]).or(self.last_byte);
        // A line ends with CR, LF or both, and an event with an empty line.
        let ends_empty_line = |&at: &usize| {
            matches!((before(at), chunk[at]), (None | Some(b'\n'), _) | (Some(b'\r'), b'\r'))
                || (at == 0 && self.partial.is_empty())
        };
        let end = memchr::memrchr2_iter(b'\n', b'\r', &chunk)
            .find(ends_empty_line)
            .map_or(0, |at| at + if chunk[at..].starts_with(b"\r\n") { 2 } else { 1 });
        self.last_byte = chunk.last().copied().or(self.last_byte);
        let mut whole = chunk.split_to(end);
        if end > 0 && !self.partial.is_empty() {
            self.partial.extend_from_slice(&whole);
            whole = std::mem::take(&mut self.partial).freeze();
        }
        self.partial.extend_from_slice(&chunk);
        (self.partial.len() <= EVENT_BYTES).then_some(whole)
    }

    /// What an upstream that ended cleanly left unfinished.
    pub fn rest(&mut self) -> Bytes {
        std::mem::take(&mut self.partial).freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_a_stream_is_split_it_passes_whole_and_without_delay() {
        for end in ["\n", "\r", "\r\n"] {
            let events = ["event: a\ndata: 1\n\n", ": ping\n\n", "data: 2\ndata: 3\n\n"]
                .map(|event| event.replace('\n', end));
            let stream = events.concat();
            for size in 1..=stream.len() {
                let (mut framing, mut passed, mut given) = (Events::default(), Vec::new(), 0);
                for chunk in stream.as_bytes().chunks(size) {
                    passed.extend(framing.push(Bytes::copy_from_slice(chunk)).unwrap());
                    given += chunk.len();
                    let ends = (0..=3).map(|count| events[..count].concat().len());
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
