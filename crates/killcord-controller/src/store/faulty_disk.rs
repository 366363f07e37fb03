//! The real store on a disk that loses what was not synced, and that fails when told to.
//! `kill -9` cannot show this, since it spares the page cache.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use killcord_proto::base::format::Format;
use killcord_proto::base::head::SecretKey;
use killcord_proto::base::ids::{Digest, Epoch, LedgerId};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::controller::{Command, Config, Outcome, Request};
use killcord_proto::store::recovery::genesis;
use killcord_proto::store::state::State;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::Embedded;
use super::disk::Disk;
use crate::engine::Engine;

const ADMIN: Digest = Digest([1; 32]);
const SECTOR: usize = 512;

#[derive(Debug, Default)]
struct Platter {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
    syncs: usize,
    /// Every write and sync fails once this many more have been made.
    fails_after: Option<usize>,
    /// A sync that fails has saved everything even so.
    saves_despite_failing: bool,
}

#[derive(Clone, Debug, Default)]
struct FaultyDisk(Arc<Mutex<Platter>>);

impl Platter {
    fn wear(&mut self) -> Result<(), BackendError> {
        match &mut self.fails_after {
            Some(0) => return Err(io::Error::other("the disk has failed").into()),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    fn save(&mut self, mut reaches_the_disk: impl FnMut() -> bool) {
        self.durable.resize(self.cached.len(), 0);
        for (at, sector) in self.unsynced.drain(..).filter(|_| reaches_the_disk()) {
            if let Some(place) = self.durable.get_mut(at..at + sector.len()) {
                place.copy_from_slice(&sector);
            }
        }
    }
}

impl StorageBackend for FaultyDisk {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.lock().cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let platter = self.0.lock();
        let stored = platter.cached.get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(stored.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut platter = self.0.lock();
        platter.wear().map(|()| platter.cached.resize(len as usize, 0))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        std::thread::sleep(Duration::from_micros(200));
        let mut platter = self.0.lock();
        let synced = platter.wear();
        let saves = synced.is_ok() || platter.saves_despite_failing;
        platter.save(|| saves);
        platter.syncs += 1;
        synced
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut platter, offset) = (self.0.lock(), offset as usize);
        platter.wear()?;
        platter.cached[offset..offset + data.len()].copy_from_slice(data);
        platter.unsynced.extend((offset..).step_by(SECTOR).zip(data.chunks(SECTOR).map(Vec::from)));
        Ok(())
    }
}

impl FaultyDisk {
    fn with_a_new_ledger() -> Self {
        let (disk, snapshot) = (
            Self::default(),
            genesis(
                Format::NEWEST,
                LedgerId([0; 16]),
                SecretKey([2; 32]),
                ADMIN,
                Default::default(),
            ),
        );

        Disk::open(disk.clone()).unwrap().commit(&snapshot.into()).unwrap();
        disk
    }

    /// What is there after the power has gone: each unsynced sector may or may not be.
    fn after_a_power_cut(&self, random: &mut Rng) -> Self {
        let mut platter = self.0.lock();
        let odds = random.f64();
        platter.save(|| random.f64() < odds);
        platter.fails_after = Some(0);
        let (cached, durable) = (platter.durable.clone(), platter.durable.clone());
        Self(Arc::new(Mutex::new(Platter { cached, durable, ..Platter::default() })))
    }

    fn serve(&self) -> (Arc<Engine>, tokio::task::JoinSet<()>) {
        let (disk, same) = (Disk::open(self.clone()).unwrap(), self.clone());
        let state = State::load(disk.read().unwrap()).unwrap();
        let reopen = move || {
            let mut platter = same.0.lock();
            platter.save(|| false);
            platter.cached = platter.durable.clone();
            drop(platter);
            Disk::open(same.clone())
        };
        let engine = Engine::new(
            Arc::new(Embedded::new(disk, state.revision, Box::new(reopen))),
            state,
            Config::default(),
            Default::default(),
        );
        let (mut tasks, running) = (tokio::task::JoinSet::new(), engine.clone());
        tasks.spawn(async move { _ = tokio::join!(running.keep_time(), running.follow_store()) });
        (engine, tasks)
    }
}

async fn stop(engine: &Arc<Engine>, id: String) -> Option<(Epoch, String)> {
    let command = Command::Restrict {
        kind: RestrictionKind::Stop,
        target: killcord_proto::controller::Target::Scope("prod".parse().unwrap()),
        id: id.as_str().into(),
        terms: Default::default(),
    };
    match engine
        .command(Request { credential: ADMIN, from: String::new(), reason: String::new(), command })
        .await
    {
        Ok(Outcome::Recorded(epoch)) => Some((epoch, id)),
        _ => None,
    }
}

fn epoch_of(engine: &Engine, id: &str) -> Option<Epoch> {
    engine.peek(|controller, _| {
        controller.state().ledger.restriction_with_id(id).map(|hold| hold.epoch)
    })
}

#[tokio::test]
async fn through_hundreds_of_power_cuts_every_acknowledged_stop_keeps_its_epoch() {
    let (mut disk, mut random, mut acknowledged) =
        (FaultyDisk::with_a_new_ledger(), Rng::with_seed(1), Vec::<(Epoch, String)>::new());
    for round in 0..200 {
        let (engine, _tasks) = disk.serve();
        for (epoch, id) in &acknowledged {
            assert_eq!(epoch_of(&engine, id), Some(*epoch), "after {round} power cuts");
        }
        // The power goes at one of the disk's next few operations, in the middle of some commit.
        disk.0.lock().fails_after = Some(random.usize(..20));
        for number in 0.. {
            match stop(&engine, format!("{round}-{number}")).await {
                Some(stop) => acknowledged.push(stop),
                None => break,
            }
        }
        disk = disk.after_a_power_cut(&mut random);
    }
    assert!(acknowledged.len() > 100 && acknowledged.is_sorted_by(|a, b| a.0 < b.0));
}

#[tokio::test]
async fn after_a_failed_write_or_fsync_no_lease_is_given_until_that_stop_is_saved_once() {
    for (fails_after, saves_despite_failing) in
        (0..6).flat_map(|operations| [(operations, false), (operations, true)])
    {
        let disk = FaultyDisk::with_a_new_ledger();
        let (engine, _tasks) = disk.serve();
        stop(&engine, "first".into()).await.unwrap();
        {
            let mut platter = disk.0.lock();
            (platter.fails_after, platter.saves_despite_failing) =
                (Some(fails_after), saves_despite_failing);
        }
        let mut id = 0;
        while stop(&engine, id.to_string()).await.is_some() {
            id += 1;
        }
        let gives_leases = async || {
            engine.refresh().await.is_ok()
                && engine.peek(|controller, _| controller.unavailable_reason().is_none())
        };
        assert!(engine.refresh().await.is_err(), "a barrier passed");
        assert!(!gives_leases().await && epoch_of(&engine, &id.to_string()).is_none());

        disk.0.lock().fails_after = None;
        let healed = async {
            while !gives_leases().await {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), healed).await.unwrap();
        let (after_restart, _tasks) = disk.after_a_power_cut(&mut Rng::with_seed(0)).serve();
        assert_eq!(epoch_of(&after_restart, &id.to_string()), Some(Epoch(id + 3)));
    }
}

#[tokio::test]
async fn stops_that_arrive_together_share_an_fsync() {
    let disk = FaultyDisk::with_a_new_ledger();
    let (engine, _tasks) = disk.serve();
    stop(&engine, "first".into()).await.unwrap();
    let mut stops: Vec<_> = (0..100).map(|id| Box::pin(stop(&engine, id.to_string()))).collect();
    // The disk is held until all are queued, so the first has a write alone and the rest share one.
    let before = {
        let platter = disk.0.lock();
        assert!(stops.iter_mut().all(|stop| stop.now_or_never().is_none()));
        platter.syncs
    };
    let stops = futures_util::future::join_all(stops).await;
    let syncs = disk.0.lock().syncs - before;
    assert!(stops.iter().all(Option::is_some) && syncs <= 4, "{syncs} syncs");
}
