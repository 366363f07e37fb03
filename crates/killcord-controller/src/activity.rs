//! Gathers the whole fleet's activity from the controllers that serve it.
//!
//! Nothing passes between them until somebody asks. A message is its sender's name, followed by a
//! summary, or by nothing if it asks for the others'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::problem::Problem;
use killcord_proto::controller::activity::{Board, Summary, leave_somebody_out};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::engine::Engine;
use crate::store::{Channel, Space};
use crate::turns::Turns;

/// The least time between one controller's questions, and between its summaries.
const PACE: Duration = Duration::from_secs(1);
const FRESH_FOR: Duration = Duration::from_secs(2);
/// A controller whose workers have all left still has their last minute, and nothing says so.
const SHORTEST_WAIT: Duration = Duration::from_millis(150);
/// A client asks the next controller as well after 400 ms, and gives up after 6 s.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);
/// What a controller may save up, and also what it earns in an hour.
const ALLOWANCE_BYTES: f64 = (8 << 20) as f64;
/// What etcd keeps for a value, besides the value.
const OVERHEAD_BYTES: f64 = 256.0;
/// Summaries get smaller as the allowance runs down, until they cost what is earned meanwhile.
const SUMMARIES_PER_ALLOWANCE: f64 = 32.0;

type Name = [u8; 8];
/// An encoded summary, with when it came.
type Heard = (Instant, Arc<[u8]>);

pub(crate) struct Activity {
    /// It is taken under the engine's lock, so whoever holds it must be quick.
    pub board: Mutex<Board>,
    name: Name,
    turns: Turns,
    heard: watch::Sender<BTreeMap<Name, Heard>>,
    is_asked: Notify,
    asked_at: Mutex<Option<Instant>>,
    /// In bytes, as of that time.
    allowance: Mutex<(f64, Instant)>,
}

impl Activity {
    pub fn new() -> Self {
        Self {
            board: Mutex::default(),
            name: killcord_net::random(),
            turns: Turns::new(),
            heard: watch::Sender::default(),
            is_asked: Notify::new(),
            asked_at: Mutex::default(),
            allowance: Mutex::new((ALLOWANCE_BYTES, Instant::now())),
        }
    }

    /// Returns what is left. If there is too little, nothing is spent.
    fn spend(&self, bytes: f64) -> Option<f64> {
        let (left, at) = &mut *self.allowance.lock();
        let earned = ALLOWANCE_BYTES * at.elapsed().as_secs_f64() / 3600.0;
        (*left, *at) = (ALLOWANCE_BYTES.min(*left + earned), Instant::now());
        *left -= Some(bytes).filter(|bytes| bytes <= left)?;
        Some(*left)
    }

    fn hear(&self, message: &[u8]) {
        match message.split_first_chunk() {
            Some((name, [])) if *name != self.name => self.is_asked.notify_one(),
            Some((name, summary)) if *name != self.name => self.heard.send_modify(|heard| {
                heard.retain(|_, (at, _)| at.elapsed() < FRESH_FOR);
                heard.insert(*name, (Instant::now(), summary.into()));
            }),
            _ => {}
        }
    }
}

/// The last half of etcd's quota is kept for the ledger.
async fn send(engine: &Engine, channel: &dyn Channel, summary: &[u8]) {
    let is_filling = engine.store.space().and_then(Space::warning).is_some();
    if !is_filling && engine.activity.spend(summary.len() as f64 + OVERHEAD_BYTES).is_some() {
        channel.send([&engine.activity.name, summary].concat()).await;
    }
}

fn own_summary(engine: &Engine) -> Summary {
    let board = engine.activity.board.lock().clone();
    board.summary(&engine.moment())
}

/// Keeps the board tidy, and answers the other controllers. It never completes.
pub(crate) async fn keep(engine: Arc<Engine>) {
    let activity = &engine.activity;
    let review = async {
        loop {
            sleep(PACE).await;
            let own = engine.clone();
            activity.turns.run(move || review(&own)).await;
        }
    };
    let Some(channel) = engine.store.channel() else { return review.await };
    let answer = async {
        loop {
            activity.is_asked.notified().await;
            let (own, next_at) = (engine.clone(), Instant::now() + PACE);
            let bytes = (activity.spend(0.0).unwrap_or(0.0) / SUMMARIES_PER_ALLOWANCE) as usize;
            let summary = activity.turns.run(move || own_summary(&own).encode_within(bytes));
            if let Some(summary) = summary.await {
                send(&engine, channel, &summary).await;
            }
            sleep_until(next_at).await;
        }
    };
    let hear = |message: &[u8]| activity.hear(message);
    tokio::join!(review, answer, channel.listen(&hear));
}

fn review(engine: &Engine) {
    let board = engine.activity.board.lock().clone();
    let moment = engine.moment();
    let unconnected = board.unconnected(&moment);
    // The empty slice is for a board whose ledger has been retired.
    for slice in [&[][..]].into_iter().chain(unconnected.chunks(16)) {
        engine.activity.board.lock().review(slice, &moment);
    }
}

/// Returns when the others were last asked.
fn ask(engine: &Arc<Engine>) -> Instant {
    let mut asked_at = engine.activity.asked_at.lock();
    asked_at.take_if(|at| at.elapsed() >= PACE);
    *asked_at.get_or_insert_with(|| {
        let engine = engine.clone();
        tokio::spawn(async move {
            send(&engine, engine.store.channel()?, &[]).await;
            Some(())
        });
        Instant::now()
    })
}

/// This controller's summary, and those of as many others as answer in time.
pub(crate) async fn gather(engine: &Arc<Engine>) -> Result<Vec<Arc<Summary>>, Problem> {
    let (activity, began) = (&engine.activity, Instant::now());
    let mut heard = activity.heard.subscribe();
    let mut give_up_at = began;
    if engine.store.channel().is_some() {
        give_up_at += LONGEST_WAIT;
        sleep_until(ask(engine) + SHORTEST_WAIT).await;
    }
    let own = engine.clone();
    let own = engine.reads.run(move || Ok(Arc::new(own_summary(&own)))).await?;
    loop {
        let (others, own, looker) =
            (heard.borrow_and_update().clone(), own.clone(), engine.clone());
        let look = move || {
            let fresh =
                others.into_values().filter(|(at, _)| began.duration_since(*at) < FRESH_FOR);
            let others = fresh.filter_map(|(_, encoded)| Summary::decode(&encoded)).map(Arc::new);
            let all: Vec<_> = others.chain([own]).collect();
            let moment = looker.moment();
            Ok((!leave_somebody_out(&moment.state, moment.now, &all), all))
        };
        let (is_whole, all) = engine.reads.run(look).await?;
        if is_whole || timeout_at(give_up_at, heard.changed()).await.is_err() {
            return Ok(all);
        }
    }
}
