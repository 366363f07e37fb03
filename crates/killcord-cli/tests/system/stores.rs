//! What the controller needs from a store, asked of both.

use std::sync::Arc;
use std::time::Duration;

use killcord_controller::store::etcd::{self, Options};
use killcord_controller::store::{Folder, Followed, Store};
use killcord_proto::base::format::Format;
use killcord_proto::base::head::SecretKey;
use killcord_proto::base::ids::{Digest, LedgerId, Revision, WorkerId};
use killcord_proto::store::recovery::genesis;
use killcord_proto::store::rows::{Change, Key, Row, Write, Written};
use killcord_proto::store::state::State;

use crate::support::{Etcd, Lab};

struct Place {
    etcd: Option<Etcd>,
    lab: Lab,
}

impl Place {
    async fn new(on_etcd: bool) -> Self {
        let lab = Lab::without_controller();
        let place = Self { etcd: on_etcd.then(|| Etcd::start(&lab)), lab };
        let state = State::load(genesis(
            Format::NEWEST,
            LedgerId([1; 16]),
            SecretKey([2; 32]),
            Digest::ZERO,
            Default::default(),
        ))
        .unwrap();
        match place.cluster() {
            Some(cluster) => assert!(cluster.create(&state).await.unwrap()),
            None => _ = Folder::lock(&place.lab.path("data")).unwrap().install(&state).unwrap(),
        }
        place
    }

    fn cluster(&self) -> Option<etcd::Etcd> {
        let options = Options {
            urls: vec![self.etcd.as_ref()?.url.clone()],
            prefix: "/k".into(),
            ..Default::default()
        };
        Some(etcd::Etcd::new(&options).unwrap())
    }

    async fn open(&self) -> (Box<dyn Store>, State) {
        if let Some(cluster) = self.cluster() {
            let (store, state) = cluster.open().await.unwrap().unwrap();
            return (Box::new(store), state);
        }
        // A process that another test is just starting may share the old lock until its exec.
        let mut folder = None;
        crate::support::eventually("the folder's lock", || {
            folder = Folder::lock(&self.lab.path("data")).ok();
            folder.is_some()
        });
        let (store, state) = folder.unwrap().open().unwrap();
        (Box::new(store), state)
    }
}

fn id(number: u64) -> WorkerId {
    WorkerId(u128::from(number).to_be_bytes())
}

fn putting(revision: u64, numbers: impl IntoIterator<Item = u64>) -> Arc<Write> {
    let changes = numbers.into_iter().map(|number| Change::Put(Row::Goodbye(id(number))));
    Arc::new(Write { revision: Revision(revision), changes: changes.collect() })
}

macro_rules! on_both_stores {
    ($($promise:ident),*) => {$(
        mod $promise {
            #[tokio::test]
            async fn embedded() { super::$promise(super::Place::new(false).await).await }
            #[tokio::test]
            async fn etcd() { super::$promise(super::Place::new(true).await).await }
        }
    )*};
}

on_both_stores!(
    one_write_makes_each_revision,
    a_write_of_any_size_is_whole,
    a_long_history_opens_whole
);

async fn one_write_makes_each_revision(place: Place) {
    let (store, _) = place.open().await;
    assert_eq!(store.write(putting(3, [9])).await, Written::Conflict);
    let raced =
        futures_util::future::join_all((0..8).map(|number| store.write(putting(2, [number]))))
            .await;
    let winners: Vec<_> =
        (0..8).filter(|&number| raced[number as usize] != Written::Conflict).collect();
    assert_eq!(winners.len(), 1, "{raced:?}");
    assert_eq!(store.barrier().await, Ok(Revision(2)));
    drop(store);
    assert_eq!(place.open().await.1.goodbyes, [id(winners[0])].into_iter().collect());
}

/// Far past etcd's 128 operations and 1.5 MiB.
async fn a_write_of_any_size_is_whole(place: Place) {
    let (store, _) = place.open().await;
    assert_eq!(store.write(putting(2, 0..50_000)).await, Written::Committed);
    drop(store);
    assert_eq!(place.open().await.1.goodbyes.len(), 50_000);
}

/// Past a page of etcd's log, and past a checkpoint.
async fn a_long_history_opens_whole(place: Place) {
    let (store, mut expected) = place.open().await;
    for revision in 2..1250 {
        let changes = vec![
            Change::Put(Row::Goodbye(id(revision))),
            Change::Delete(Key::Goodbye(id(revision / 2))),
        ];
        let write = Arc::new(Write { revision: Revision(revision), changes });
        expected.apply(&write).unwrap();
        assert_eq!(store.write(write).await, Written::Committed);
    }
    drop(store);
    assert!(place.open().await.1 == expected);
}

async fn next(store: &dyn Store) -> Followed {
    tokio::time::timeout(Duration::from_secs(30), store.follow()).await.unwrap()
}

#[tokio::test]
async fn a_replica_hears_of_the_write_that_beat_it_and_knows_its_own_when_repeated() {
    let place = Place::new(true).await;
    let [(a, _), (b, _), (retry, _)] = [place.open().await, place.open().await, place.open().await];
    assert_eq!(a.write(putting(2, [1])).await, Written::Committed);
    assert_eq!(b.write(putting(2, [2])).await, Written::Conflict);
    assert!(matches!(next(&*b).await, Followed::Write(write) if write == putting(2, [1])));
    assert_eq!(retry.write(putting(2, [1])).await, Written::Committed);
    assert_eq!(retry.barrier().await, Ok(Revision(2)));
}

#[tokio::test]
async fn a_replica_left_behind_a_checkpoint_and_a_compaction_reloads() {
    let place = Place::new(true).await;
    let ([(a, _), (behind, _)], etcd) =
        ([place.open().await, place.open().await], place.etcd.as_ref().unwrap());
    for revision in 2..=1000 {
        assert_eq!(a.write(putting(revision, [revision])).await, Written::Committed);
    }
    let logged = || {
        etcd.ctl(&place.lab, "get --prefix --keys-only /k/log/").stdout.split_whitespace().count()
    };
    for _ in 0..300 {
        if logged() < 300 {
            break;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(logged(), 201);
    etcd.ctl(&place.lab, &format!("compact {}", etcd.status(&place.lab)["header"]["revision"]))
        .exits(0);
    assert!(behind.barrier().await.is_err());
    assert!(
        matches!(next(&*behind).await, Followed::Whole { state, rolled_back: false } if state.goodbyes.len() == 999)
    );
}

#[tokio::test]
async fn a_replica_that_has_lost_a_race_marks_that_until_the_next_write() {
    let place = Place::new(true).await;
    let [(a, _), (b, _)] = [place.open().await, place.open().await];
    let is_marked = || {
        !place
            .etcd
            .as_ref()
            .unwrap()
            .ctl(&place.lab, "get --keys-only /k/waiting")
            .stdout
            .is_empty()
    };
    assert_eq!(a.write(putting(2, [1])).await, Written::Committed);
    assert_eq!((b.write(putting(2, [2])).await, is_marked()), (Written::Conflict, true));
    assert_eq!((a.write(putting(3, [3])).await, is_marked()), (Written::Committed, false));
    // It gives way for a moment only, since the other may have nothing more to write.
    assert_eq!(a.write(putting(4, [4])).await, Written::Committed);
}
