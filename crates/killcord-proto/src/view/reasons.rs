//! The reasons given for a view's stops. They are read only to word a refusal, so they are kept
//! compressed.

use std::sync::Arc;

const REASONS_PER_BLOCK: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Reasons {
    /// Each is a full block's JSON, compressed.
    full: Vec<Box<[u8]>>,
    newest: Vec<Arc<str>>,
}

impl Reasons {
    pub fn push(&mut self, reason: Arc<str>) {
        self.newest.push(reason);
        if self.newest.len() == REASONS_PER_BLOCK {
            let json = serde_json::to_vec(&self.newest).expect("reasons are text");
            // A copy, since shrinking the compressor's buffer would leave a hole in the heap.
            self.full.push(lz4_flex::block::compress_prepend_size(&json).as_slice().into());
            self.newest.clear();
        }
    }

    /// They are numbered from zero, in the order in which they were pushed.
    pub fn get(&self, number: usize) -> Arc<str> {
        let within = number % REASONS_PER_BLOCK;
        let Some(block) = self.full.get(number / REASONS_PER_BLOCK) else {
            return self.newest[within].clone();
        };
        let json = lz4_flex::block::decompress_size_prepended(block).expect("it was made here");
        let reasons: Vec<&serde_json::value::RawValue> =
            serde_json::from_slice(&json).expect("it was made here");
        serde_json::from_str(reasons[within].get()).expect("it was made here")
    }
}
