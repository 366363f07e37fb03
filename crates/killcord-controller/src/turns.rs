//! Long work is done off the engine's lock, and each kind of it on one thread at a time. So however
//! much of it is asked for, the threads that serve renewals get their share of the processor.

use std::sync::Arc;

use killcord_proto::base::problem::{Code, Problem};
use tokio::sync::Semaphore;

/// Enough for a large team's consoles, and few enough that the last is served within seconds.
const MOST_READS_WAITING: usize = 1024;

/// Runs jobs one at a time, in the order in which they came.
pub(crate) struct Turns(Arc<Semaphore>);

impl Turns {
    pub fn new() -> Self {
        Self(Semaphore::new(1).into())
    }

    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        // The job keeps the turn, since it runs on if its caller goes away.
        let turn = self.0.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || (job(), turn).0).await;
        done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

/// The queries whose cost grows with the fleet or the ledger.
pub(crate) struct Reads {
    turns: Turns,
    places: Semaphore,
}

impl Reads {
    pub fn new() -> Self {
        Self { turns: Turns::new(), places: Semaphore::new(MOST_READS_WAITING) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce() -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let _place = self.places.try_acquire().map_err(|_| {
            Code::Limit
                .because(format!("{MOST_READS_WAITING} queries are already waiting; ask again"))
        })?;
        self.turns.run(query).await
    }
}
