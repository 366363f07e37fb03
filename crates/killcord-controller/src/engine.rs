//! Runs the controller's machine: feeds it events under one lock, and carries out what it asks.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use killcord_net::linux;
use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::time::{BootTime, Now, format_duration};
use killcord_proto::controller::{
    Config, ConnectionId, Controller, Moment, Outcome, Output, Request, RequestId,
};
use killcord_proto::store::rows::Written;
use killcord_proto::store::state::State;
use killcord_proto::wire::{EncodedReport, ToController, ToWorker};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;

use crate::activity::Activity;
use crate::catch_up::CatchUps;
use crate::connections::WorkerConnection;
use crate::metrics::Metrics;
use crate::notify::Recipients;
use crate::store::{Followed, Space, Store};
use crate::stream_threads::StreamThreads;
use crate::turns::Reads;

/// Longer than etcd takes to elect a leader, and shorter than a client's timeout.
const STORE_TIMEOUT: Duration = Duration::from_millis(3500);

type Reply = Result<Outcome, Problem>;

pub(crate) struct Engine {
    running: Mutex<Running>,
    pub stream_threads: StreamThreads,
    /// Where the store does its work. Requests are served elsewhere.
    runtime: Handle,
    pub store: Arc<dyn Store>,
    pub metrics: Metrics,
    pub activity: Activity,
    pub recipients: Recipients,
    timer_moved: Notify,
    appended: watch::Sender<()>,
    pub reads: Reads,
    catch_ups: CatchUps,
}

struct Running {
    controller: Controller,
    connections: HashMap<ConnectionId, Arc<WorkerConnection>>,
    requests: HashMap<RequestId, oneshot::Sender<Reply>>,
    verdicts: HashMap<Epoch, watch::Sender<()>>,
    last_id: u64,
    timer_at: BootTime,
}

impl Engine {
    pub fn new(
        store: Arc<dyn Store>,
        state: State,
        config: Config,
        recipients: Recipients,
    ) -> Arc<Self> {
        let running = Running {
            controller: Controller::new(config, state, linux::now()),
            connections: HashMap::new(),
            requests: HashMap::new(),
            verdicts: HashMap::new(),
            last_id: 0,
            timer_at: BootTime::NEVER,
        };
        Arc::new(Self {
            running: Mutex::new(running),
            store,
            stream_threads: StreamThreads::start(),
            runtime: Handle::current(),
            metrics: Metrics::new(),
            activity: Activity::new(),
            recipients,
            timer_moved: Notify::new(),
            appended: watch::Sender::new(()),
            reads: Reads::new(),
            catch_ups: CatchUps::new(),
        })
    }

    fn drive<T>(self: &Arc<Self>, act: impl FnOnce(&mut Running, Now) -> T) -> T {
        let mut running = self.running.lock();
        // Read under the lock: a time from before it could start a wait early.
        let now = linux::now();
        let result = act(&mut running, now);
        while let Some(output) = running.controller.poll(now) {
            self.carry_out(&mut running, output, now);
        }
        if running.controller.wake_at() < running.timer_at {
            running.timer_at = running.controller.wake_at();
            self.timer_moved.notify_one();
        }
        result
    }

    pub fn tell(self: &Arc<Self>, event: impl FnOnce(&mut Controller, Now)) {
        self.drive(|running, now| event(&mut running.controller, now));
    }

    fn carry_out(self: &Arc<Self>, running: &mut Running, output: Output, now: Now) {
        match output {
            Output::Send(connection, mut message) => {
                let connection = connection.whole();
                let line = running.connections.get(&connection);
                if let ToWorker::Refused { error, .. } = &mut message
                    && !matches!(error.code, Code::Unavailable | Code::Halted)
                {
                    if let Some(doubt) = line.and_then(|line| line.doubt.as_deref())
                        && error.code == Code::Unauthorized
                    {
                        *error = doubt.clone();
                    }
                    tracing::warn!(
                        event = "refused",
                        route = killcord_proto::wire::STREAM_PATH,
                        "{error}"
                    );
                }
                if line.is_some_and(|line| !line.send(message)) {
                    running.connections.remove(&connection);
                    running.controller.on_disconnected(connection);
                }
            }
            Output::Close(connection) => {
                if let Some(closed) = running.connections.remove(&connection) {
                    closed.close();
                }
            }
            Output::CatchUp(frames) => {
                let (engine, connection) = (self.clone(), frames.connection);
                let Some(line) = running.connections.get(&connection.whole()).cloned() else {
                    return;
                };
                self.runtime.spawn(async move {
                    if let Some(through) = engine.catch_ups.send(frames, line).await {
                        engine.tell(|it, now| it.on_caught_up(connection, through, now.boot));
                    }
                });
            }
            Output::Write(write) => {
                let (engine, count) =
                    (self.clone(), self.metrics.of_write(running.controller.state(), &write));
                self.runtime.spawn_blocking(move || {
                    let written = engine.runtime.block_on(engine.store.write(write));
                    if written == Written::Committed {
                        count(&engine.metrics);
                    }
                    engine.tell(|controller, now| controller.on_write_ended(written, now));
                });
            }
            Output::Barrier(barrier) if let Some(seen) = self.store.barrier_at_once() => {
                running.controller.on_barrier_ended(barrier, Ok(seen), now)
            }
            Output::Barrier(barrier) => {
                let engine = self.clone();
                self.runtime.spawn(async move {
                    let seen = timeout(STORE_TIMEOUT, engine.store.barrier()).await;
                    let seen = match seen {
                        Ok(seen) => seen.map_err(|error| error.to_string()),
                        Err(_) => Err(format!("no answer in {}", format_duration(STORE_TIMEOUT))),
                    };
                    engine.tell(|controller, now| controller.on_barrier_ended(barrier, seen, now));
                });
            }
            Output::Respond(id, reply) => {
                if let Some(sender) = running.requests.remove(&id) {
                    _ = sender.send(reply);
                }
            }
            Output::Appended(record) => {
                self.appended.send_replace(());
                tracing::info!(
                    event = "recorded",
                    epoch = record.epoch.0,
                    by = &*record.author.by,
                    "{}",
                    record.summary()
                );
            }
            Output::Damaged(damage) => {
                tracing::error!(
                    "giving no leases, and writing nothing: the stored ledger cannot be used: {damage}"
                );
            }
            // Dropping the sender wakes those who wait in `settled`.
            Output::VerdictChanged(epoch) => _ = running.verdicts.remove(&epoch),
            Output::AnyVerdictChanged => running.verdicts.clear(),
        }
    }

    pub async fn keep_time(self: &Arc<Self>) {
        loop {
            self.drive(|running, _| running.timer_at = BootTime::AT_ONCE);
            let due = {
                let mut running = self.running.lock();
                running.timer_at = running.controller.wake_at();
                running.timer_at
            };
            _ = timeout(due.since(linux::now().boot), self.timer_moved.notified()).await;
        }
    }

    pub async fn follow_store(self: &Arc<Self>) {
        let follow = async {
            loop {
                match self.store.follow().await {
                    Followed::Write(write) => {
                        self.tell(|controller, now| controller.on_committed(&write, now))
                    }
                    Followed::Whole { state, rolled_back } => drop(self.drive(|running, now| {
                        running.verdicts.clear();
                        self.appended.send_replace(());
                        running.controller.on_reload(*state, rolled_back, now)
                    })),
                }
            }
        };
        tokio::join!(self.store.maintain(), follow);
    }

    pub fn connect(
        self: &Arc<Self>,
        credential: Digest,
        line: Arc<WorkerConnection>,
    ) -> ConnectionId {
        self.drive(|running, now| {
            running.last_id += 1;
            let connection = ConnectionId::new(running.last_id);
            running.connections.insert(connection, line);
            running.controller.on_connected(connection, credential, now.boot);
            connection
        })
    }

    /// A `report` comes with the hash of its sender's secret.
    pub fn receive(
        self: &Arc<Self>,
        connection: ConnectionId,
        message: ToController,
        report: Option<(Digest, EncodedReport)>,
    ) {
        self.tell(|controller, now| {
            if let Some((credential, report)) = report
                && let Some(entry) = controller.reporter(credential, &message)
            {
                self.activity.board.lock().post(entry, &message, report, now.boot);
            }
            self.metrics.received(controller.state(), std::slice::from_ref(&message));
            controller.on_message(connection, message, now.boot);
        });
    }

    pub fn receive_bundle(self: &Arc<Self>, connection: ConnectionId, messages: Vec<ToController>) {
        self.tell(|controller, now| {
            self.metrics.received(controller.state(), &messages);
            controller.on_bundle(connection, messages, now.boot);
        });
    }

    pub fn disconnect(self: &Arc<Self>, connection: ConnectionId) {
        self.drive(|running, _| {
            running.connections.remove(&connection);
            running.controller.on_disconnected(connection);
        });
    }

    async fn ask(
        self: &Arc<Self>,
        time_limit: Duration,
        ask: impl FnOnce(&mut Controller, RequestId, Now),
    ) -> Reply {
        let (sender, reply) = oneshot::channel();
        self.drive(|running, now| {
            running.last_id += 1;
            let id = RequestId(running.last_id);
            running.requests.insert(id, sender);
            ask(&mut running.controller, id, now);
        });
        let silent = || {
            Code::Unavailable.because(format!(
                "no outcome in {}: the store is slow, or this controller is overloaded",
                format_duration(time_limit)
            ))
        };
        timeout(time_limit, reply).await.ok().and_then(Result::ok).unwrap_or_else(|| Err(silent()))
    }

    pub async fn command(self: &Arc<Self>, request: Request) -> Reply {
        self.ask(STORE_TIMEOUT, |controller, id, now| controller.on_command(id, request, now.boot))
            .await
    }

    /// Brings the state up to date, or says why it could not.
    pub async fn refresh(self: &Arc<Self>) -> Result<(), Problem> {
        self.ask(STORE_TIMEOUT, |controller, id, _| controller.refresh(id)).await.map(drop)
    }

    /// For what costs little whatever the fleet's size.
    pub fn peek<T>(&self, look: impl FnOnce(&Controller, Now) -> T) -> T {
        look(&self.running.lock().controller, linux::now())
    }

    /// For everything else, which is then done without the lock.
    pub fn moment(&self) -> Moment {
        self.peek(Controller::moment)
    }

    pub fn warnings(&self) -> Vec<String> {
        let format = self.peek(|controller, _| controller.state().identity.format);
        let space = self.store.space().and_then(Space::warning);
        space.into_iter().chain(self.recipients.warnings(format)).collect()
    }

    /// Completes when waiting longer for this verdict is no use.
    pub async fn settled(&self, epoch: Epoch) {
        loop {
            let mut changed = {
                let mut running = self.running.lock();
                if running
                    .controller
                    .state()
                    .verdict(epoch)
                    .is_none_or(|verdict| verdict.is_settled())
                {
                    return;
                }
                running.verdicts.entry(epoch).or_default().subscribe()
            };
            _ = changed.changed().await;
        }
    }

    /// Completes when the ledger has a record after `epoch`.
    pub async fn appended_after(&self, epoch: Epoch) {
        let mut appended = self.appended.subscribe();
        while self.peek(|controller, _| controller.state().ledger.tip().epoch <= epoch) {
            _ = appended.changed().await;
        }
    }
}
