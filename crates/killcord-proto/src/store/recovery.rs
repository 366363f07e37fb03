//! Starting a ledger, its successor after lost history, and an admin token after a lost one.

use std::sync::Arc;
use std::time::Duration;

use super::budgets::StoredBudget;
use crate::base::format::Format;
use crate::base::head::{Lineage, SecretKey};
use crate::base::ids::{Digest, Epoch, LedgerId, Revision, TokenId, WorkerId};
use crate::base::mode::Mode;
use crate::base::role::Role;
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::time::{WallTime, millis};
use crate::store::record::{Author, Event, Record};
use crate::store::roster::{Entry, Presence};
use crate::store::rows::{Change, Counters, Identity, Key, Row, Snapshot, Write};
use crate::store::state::State;
use crate::store::tokens::Token;
use crate::store::verdict::StoredVerdict;

pub const FIRST_ADMIN: &str = "admin";
/// The name of the entry that stands for every worker of a retired ledger.
pub const LOST_ROSTER: &str = "workers-before-recovery";

fn identity(
    format: Format,
    secret_key: SecretKey,
    ledger: LedgerId,
    retired: Vec<LedgerId>,
) -> Row {
    let lineage = Lineage::sign(&secret_key, ledger, retired);
    Row::Identity(Arc::new(Identity { format, secret_key, lineage }))
}

/// A new ledger, whose one record creates its admin token.
pub fn genesis(
    format: Format,
    ledger: LedgerId,
    key: SecretKey,
    admin_secret_hash: Digest,
    at: WallTime,
) -> Snapshot {
    let (epoch, role) = (Epoch(1), Role::Admin);
    let event = Event::TokenCreated {
        name: FIRST_ADMIN.into(),
        role,
        scopes: vec![],
        allow: vec![],
        rule: None,
        expires_ms: None,
    };
    let record = Record::new(epoch, Digest::ZERO, at, event, Author::controller("a new ledger"));
    let token = Token::new(epoch, FIRST_ADMIN, role, vec![], admin_secret_hash, at);
    let rows = vec![
        identity(format, key, ledger, vec![]),
        Row::Record(record.into()),
        Row::Token(token.into()),
    ];
    Snapshot { revision: Revision(1), rows }
}

/// Gives the first admin a new secret and ends its old ones, or makes another admin if that one is
/// gone. Returns the token's name, and the changes.
pub fn replace_admin(
    state: &State,
    secret_hash: Digest,
    author: Author,
    at: WallTime,
) -> (Arc<str>, Vec<Change>) {
    let (tip, first) = (state.ledger.tip(), state.tokens.valid_named(FIRST_ADMIN));
    let (token, event) = match first.filter(|token| token.is_unlimited_admin()) {
        Some(lost) => (
            Token { expiry: None, ..lost.rotated(secret_hash, Duration::ZERO, at) },
            Event::TokenRotated { name: FIRST_ADMIN.into(), overlap_ms: 0, agent: None },
        ),
        None => {
            let name =
                first.map_or(FIRST_ADMIN.into(), |_| format!("{FIRST_ADMIN}-{secret_hash:?}"));
            let token = Token::new(tip.epoch.next(), &name, Role::Admin, vec![], secret_hash, at);
            (
                token,
                Event::TokenCreated {
                    name,
                    role: Role::Admin,
                    scopes: vec![],
                    allow: vec![],
                    rule: None,
                    expires_ms: None,
                },
            )
        }
    };
    let record = Record::new(tip.epoch.next(), tip.hash, at, event, author);
    (
        token.name.clone(),
        [Row::Record(record.into()), Row::Token(token.into())].map(Change::Put).into(),
    )
}

/// What is known of workers that failed open under a ledger whose history was lost. Any admin's
/// token allows that mode, so the records that are left can never rule it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailOpen {
    /// On an admin's word.
    NeverUsed,
    Unknown,
    /// A roster that is left has such a worker, whatever anybody says.
    Seen,
}

impl FailOpen {
    pub fn given(never_used: bool) -> Self {
        if never_used { Self::NeverUsed } else { Self::Unknown }
    }

    fn after_reading(self, state: &State) -> Self {
        if state.roster.failing_open().is_empty() { self } else { Self::Seen }
    }

    /// A ledger of the first format has no modes, and has to stay as an older release can read it.
    fn mode_of_lost_roster(self, format: Format) -> Mode {
        match self {
            Self::Seen => Mode::FailOpen,
            Self::Unknown if format >= Format::MODES => Mode::FailOpen,
            Self::Unknown | Self::NeverUsed => Mode::Enforce,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Succession {
    /// Random.
    pub ledger: LedgerId,
    /// The last epochs of any other copies that the caller knows. Their ledgers retire too.
    pub also_known: Vec<(LedgerId, Epoch)>,
    pub max_lease: Duration,
    pub fail_open: FailOpen,
    pub author: Author,
    pub at: WallTime,
}

impl Succession {
    /// For restoring `backup` over a store that holds `present`. If that is a later state of the same
    /// Killcord, its ledgers retire too, and its workers' leases are waited out.
    fn replacing(&mut self, present: &State, backup: &State) {
        if present.identity.lineage.key != backup.identity.lineage.key {
            return;
        }
        self.max_lease = self.max_lease.max(Duration::from_millis(present.counters.max_lease_ms));
        self.fail_open = self.fail_open.after_reading(present);
        let epoch = present.ledger.tip().epoch;
        self.also_known.push((present.ledger_id(), epoch));
        self.also_known
            .extend(present.identity.lineage.retired.iter().map(|&older| (older, epoch)));
        self.also_known.extend(present.halt.iter().map(|head| (head.ledger, head.epoch)));
    }
}

/// The names of the tokens that `present` has revoked, and that restoring `backup` would bring back.
pub fn revived_tokens<'a>(backup: &'a State, present: &State) -> Vec<&'a str> {
    let was_revoked = |token: &&Token| {
        present.tokens.with_hash(token.secret_hash).is_some_and(|later| later.revoked)
    };
    backup.tokens.valid().filter(was_revoked).map(|token| &*token.name).collect()
}

/// The successor of `backup`, to take the place of `present`, and the epoch of its stop on everything.
pub fn restore(
    mut backup: State,
    present: Option<&State>,
    mut succession: Succession,
) -> (State, Epoch) {
    if let Some(present) = present {
        succession.replacing(present, &backup);
    }
    let (changes, stop) = succeed(&backup, succession);
    let write = Write { revision: backup.revision.next(), changes };
    backup.apply(&write).expect("a succession continues its ledger");
    (backup, stop)
}

/// The changes that retire `state`'s ledger, and the epoch of the stop on everything among them.
pub(crate) fn succeed(state: &State, succession: Succession) -> (Vec<Change>, Epoch) {
    let Succession { ledger, mut also_known, max_lease, fail_open, author, at } = succession;
    let (old, tip) = (&state.identity, state.ledger.tip());
    also_known.push((state.ledger_id(), tip.epoch));
    also_known.extend(state.halt.iter().map(|head| (head.ledger, head.epoch)));
    let mut retired = old.lineage.retired.clone();
    retired.extend(also_known.iter().map(|(ledger, _)| ledger));
    retired.sort();
    retired.dedup();

    let first = also_known.iter().fold(tip.epoch, |highest, (_, epoch)| highest.max(*epoch)).next();
    let event = Event::Recover { retired: state.ledger_id(), ledger };
    let recover = Record::new(first, tip.hash, at, event, author.clone());
    let event = Event::Stop {
        scope: Scope::root(),
        id: format!("recovery-{ledger}").into(),
        skip_grace: false,
        worker: None,
        lock: false,
    };
    let stop = Record::new(first.next(), recover.hash, at, event, author);

    let counters = Counters {
        last_serial: state.counters.last_serial.next(),
        max_lease_ms: state.counters.max_lease_ms.max(millis(max_lease)),
    };
    let mode = fail_open.after_reading(state).mode_of_lost_roster(old.format);
    let format = if mode == Mode::Enforce { old.format } else { old.format.max(Format::MODES) };
    let stand_in = lost_roster(&old.secret_key, ledger, counters, mode, at);
    let verdict = StoredVerdict {
        epoch: stop.epoch,
        concerned: 1,
        matched: true,
        waiting: [stand_in.serial].into_iter().collect(),
        failing_open: stand_in.fails_open().then_some(stand_in.serial).into_iter().collect(),
        ..StoredVerdict::default()
    };

    let mut changes = vec![Change::Delete(Key::Halt)];
    changes.extend(state.roster.entries().map(|entry| {
        if state.verdicts.awaits(entry.serial) {
            Change::Put(Row::Entry(Entry { kept_for_verdict: true, ..entry.clone() }))
        } else {
            Change::Delete(Key::Entry(entry.serial))
        }
    }));
    // Allowances may have been given, and spent, in the lost writes.
    let limiting = state.budgets.all().filter(|stored| stored.budget.limits());
    changes.extend(
        limiting.map(|it| {
            Change::Put(Row::Budget(StoredBudget { held: true, ..(**it).clone() }.into()))
        }),
    );
    let epoch = stop.epoch;
    let rows = [
        identity(format, old.secret_key.clone(), ledger, retired),
        Row::Counters(counters),
        Row::Record(recover.into()),
        Row::Record(stop.into()),
        Row::Entry(stand_in),
        Row::Verdict(verdict.into()),
    ];
    changes.extend(rows.map(Change::Put));
    (changes, epoch)
}

/// Nobody knows who held leases under the lost records, so one entry stands for them all. It
/// watches everything, has the longest lease allowed, and is marked so that only `forget` ends it.
fn lost_roster(
    key: &SecretKey,
    ledger: LedgerId,
    counters: Counters,
    mode: Mode,
    at: WallTime,
) -> Entry {
    let unguessable = Digest::of([key.0.as_slice(), &ledger.0].concat());
    let spec = Spec {
        name: LOST_ROSTER.into(),
        watch: vec![Scope::root()],
        lease_ms: counters.max_lease_ms,
        mode,
        ..Spec::default()
    };
    Entry {
        serial: counters.last_serial,
        id: WorkerId(*unguessable.0.first_chunk().expect("a digest is longer than an id")),
        token: TokenId::NONE,
        spec: spec.into(),
        presence: Presence::Closed,
        joined_at: at,
        has_external_work: true,
        external_work_version: 0,
        inside: None,
        kept_for_verdict: false,
        trouble: None,
        counts_budgets: false,
    }
}
