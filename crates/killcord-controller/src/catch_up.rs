//! Sends a long view to a worker, a batch of frames at a time and as fast as the worker reads them.

use std::sync::Arc;

use killcord_proto::base::ids::Epoch;
use killcord_proto::controller::CatchUp;
use killcord_proto::wire::Encoder;
use tokio::sync::Semaphore;

use crate::connections::WorkerConnection;
use crate::turns::Turns;

const BATCH_BYTES: usize = 64 * 1024;
/// A view that takes no more batches than this never waits for a longer one to end.
const FEW_BATCHES: usize = 4;
/// With more at once, a crowd would all be served late, and not one after another.
const MOST_LONG_VIEWS: usize = 8;

struct Lane {
    turns: Turns,
    long_views: Semaphore,
}

/// Workers that are joining must not keep waiting those who have a lease to lose.
pub(crate) struct CatchUps {
    joining: Lane,
    returning: Lane,
}

impl CatchUps {
    pub fn new() -> Self {
        let lane = || Lane { turns: Turns::new(), long_views: Semaphore::new(MOST_LONG_VIEWS) };
        Self { joining: lane(), returning: lane() }
    }

    /// Returns how far the frames reached, unless the connection ended first.
    pub async fn send(
        &self,
        mut frames: Box<CatchUp>,
        line: Arc<WorkerConnection>,
    ) -> Option<Epoch> {
        let lane = if frames.is_joining { &self.joining } else { &self.returning };
        let mut _place = None;
        for sent in 0.. {
            if sent == FEW_BATCHES {
                _place = lane.long_views.acquire().await.ok();
            }
            let batch;
            (batch, frames) = lane.turns.run(move || (next_batch(&mut frames), frames)).await;
            if batch.is_empty() {
                break;
            }
            line.send_batch(batch).await.ok()?;
        }
        Some(frames.through)
    }
}

fn next_batch(frames: &mut CatchUp) -> Vec<String> {
    const MOST_FRAMES: usize = 8;
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES
        && batch.len() < MOST_FRAMES
        && let Some(frame) = frames.next()
    {
        let frame = Encoder::default().encode(&frame);
        bytes += frame.len();
        batch.push(frame);
    }
    batch
}
