//! Sends a long view to a worker, a batch of frames at a time and as fast as the worker reads them.

use std::sync::{Arc, Weak};

use killcord_proto::base::ids::Epoch;
use killcord_proto::controller::{CatchUp, SharedFrames};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::connections::WorkerConnection;
use crate::turns::Turns;

const BATCH_BYTES: usize = 64 * 1024;
const FRAMES_PER_BATCH: usize = 16;
/// A view that takes no more batches than this never waits for a longer one to end.
const FEW_BATCHES: usize = 4;
/// With more at once, a crowd would all be served late, and not one after another.
const MOST_LONG_VIEWS: usize = 64;
/// A worker that has only changed controllers is no further behind than this, unless the stops
/// concern so few workers that none has to queue.
const NEAR: u64 = 16_384;

struct Lane {
    turns: Turns,
    long_views: Semaphore,
    /// They last only while some view is being sent.
    shared: Mutex<Weak<Mutex<SharedFrames>>>,
}

impl Lane {
    fn new() -> Self {
        let (long_views, shared) = (Semaphore::new(MOST_LONG_VIEWS), Mutex::default());
        Self { turns: Turns::new(), long_views, shared }
    }

    fn shared_frames(&self) -> Arc<Mutex<SharedFrames>> {
        let mut known = self.shared.lock();
        let frames = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&frames);
        frames
    }
}

/// Workers that are joining, or have been away for long, have no lease to lose. They must not keep
/// waiting those who have.
pub(crate) struct CatchUps {
    near: Lane,
    far: Lane,
}

impl CatchUps {
    pub fn new() -> Self {
        Self { near: Lane::new(), far: Lane::new() }
    }

    /// Returns how far the frames reached, unless the connection ended first.
    pub async fn send(
        &self,
        mut frames: Box<CatchUp>,
        line: Arc<WorkerConnection>,
    ) -> Option<Epoch> {
        let lane =
            if frames.is_joining || frames.behind_by() > NEAR { &self.far } else { &self.near };
        let (shared, mut _place) = (lane.shared_frames(), None);
        for sent in 0.. {
            if sent == FEW_BATCHES {
                _place = lane.long_views.acquire().await.ok();
            }
            let shared = shared.clone();
            let job = move || (next_batch(&mut frames, &mut shared.lock()), frames);
            let (batch, is_last);
            ((batch, is_last), frames) = lane.turns.run(job).await;
            line.send_batch(batch).await.ok()?;
            if is_last {
                break;
            }
        }
        Some(frames.through)
    }
}

/// Also returns whether it is the last.
fn next_batch(frames: &mut CatchUp, shared: &mut SharedFrames) -> (Vec<String>, bool) {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES && batch.len() < FRAMES_PER_BATCH {
        let Some(frame) = frames.next_frame(shared) else { return (batch, true) };
        bytes += frame.len();
        batch.push(frame);
    }
    (batch, false)
}
