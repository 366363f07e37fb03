//! The one background thread that serves all the guards of a process.

use std::future::{Future, pending};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::linux;
use crate::witness::notes::Notes;

const DIALS_AT_ONCE: usize = 64;
/// After this a dial gives up its turn, so that a far or silent address holds up no others.
const LONGEST_TURN: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) struct Background {
    runtime: Handle,
    dials: Arc<Semaphore>,
    /// This process's, unless it can or may leave none.
    pub notes: Option<Arc<Notes>>,
}

impl Background {
    pub fn get() -> io::Result<Self> {
        static STARTED: Mutex<Option<(u64, Background)>> = Mutex::new(None);
        let mut started = STARTED.lock();
        linux::count_forks();
        if let Some((forks, background)) = &*started
            && *forks == linux::forks()
        {
            return Ok(background.clone());
        }
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let background = Self {
            runtime: runtime.handle().clone(),
            dials: Semaphore::new(DIALS_AT_ONCE).into(),
            notes: Notes::open().map(Arc::new),
        };
        std::thread::Builder::new()
            .name("killcord".into())
            .spawn(move || runtime.block_on(pending::<()>()))?;
        // Threads do not survive a fork, and the parent's runtime must not be touched after one.
        std::mem::forget(started.replace((linux::forks(), background.clone())));
        Ok(background)
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }

    /// Thousands of guards that dialled together would all time out on their one thread.
    pub async fn in_turn<T>(&self, dial: impl Future<Output = T>) -> T {
        let (turn, mut dial) = (self.dials.acquire().await, pin!(dial));
        if let Ok(dialled) = tokio::time::timeout(LONGEST_TURN, &mut dial).await {
            return dialled;
        }
        drop(turn);
        dial.await
    }

    /// Gives `None` if `limit` passes first. It can be polled from any executor, since the
    /// background thread keeps the time.
    pub async fn within<T>(
        &self,
        limit: Option<Duration>,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let Some(limit) = limit else { return Some(future.await) };
        let timeout = {
            let _entered = self.runtime.enter();
            tokio::time::timeout(limit, future)
        };
        timeout.await.ok()
    }
}

/// Unconstrained, since inside a Tokio task that is out of budget the timers would never be ready.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    pollster::block_on(tokio::task::unconstrained(future))
}
