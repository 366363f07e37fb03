//! The protocol's bounds on sizes and counts. `docs/limits.md` lists them, with the servers' own.

use std::time::Duration;

pub const SCOPE_BYTES: usize = 512;
pub const SCOPE_DEPTH: usize = 16;
/// For a grant, a token, a worker's own scopes, and the roots that it watches.
pub const SCOPES_PER_LIST: usize = 32;
/// Above the longest ticket that the scope limits allow.
pub const TICKET_BYTES: usize = 24 * 1024;
pub const REASON_BYTES: usize = 1024;
/// For the names of workers and tokens, and the ids of stops.
pub const NAME_BYTES: usize = 200;
/// For a stop by name. A fork may cut its parent's name beyond this, to make room for its own part.
pub const STOPPED_NAME_BYTES: usize = 150;
/// How many scopes are suggested for a stop that matched nothing.
pub const NEAR_SCOPES: usize = 3;
pub const NOTE_BYTES: usize = 500;

pub const SHORTEST_LEASE: Duration = Duration::from_millis(100);
/// The most that `--max-lease`, a lease or a grace period may be.
pub const LONGEST_LEASE: Duration = Duration::from_secs(24 * 3600);

pub const BODY_BYTES: usize = 1024 * 1024;
pub const WORKER_FRAME_BYTES: usize = 128 * 1024;
/// Above the largest update that [`NOTICES_PER_FRAME`] and [`LIFTS_PER_RESUME`] allow.
pub const CONTROLLER_FRAME_BYTES: usize = 8 * 1024 * 1024;
pub const NOTICES_PER_FRAME: usize = 256;
pub const LIFTS_PER_RESUME: usize = 1000;
pub const EPOCHS_PER_ANSWER: usize = 1000;
pub const GUARDS_PER_TREE: usize = 1000;
pub const PODS_PER_NODE: usize = 1000;
/// Above a node's pods and the goodbyes that it says for their guards.
pub const ENTRIES_PER_CONNECTION: usize = 2500;

pub const DEFAULT_ENTRIES_PER_TOKEN: usize = 20_000;
pub const TOKENS: usize = 100_000;
pub const OLD_SECRETS_PER_TOKEN: usize = 8;
pub const ISSUERS: usize = 100;
pub const KEYS_PER_ISSUER: usize = 32;
pub const KEY_SET_BYTES: usize = 64 * 1024;
/// The valid tokens that go by claims.
pub const RULES: usize = 10_000;
pub const CLAIMS_PER_RULE: usize = 16;
/// For a claim's name or value, and for an issuer's URL or audience.
pub const CLAIM_BYTES: usize = 512;
/// Longer than a shift on call, so that an outage of the provider locks nobody out of one.
pub const SIGN_IN_LASTS: Duration = Duration::from_secs(12 * 3600);
pub const SIGN_INS: usize = 10_000;
pub const SIGN_INS_PER_PERSON: usize = 100;
/// The tokens that go by one person's claims.
pub const ROLES_PER_SIGN_IN: usize = 100;
pub const RESUME_RULES: usize = 1000;
/// How long a request to resume waits for a second person.
pub const REQUEST_LASTS: Duration = Duration::from_secs(3600);
pub const REMEMBERED_GOODBYES: usize = 200_000;
/// Counted apart for stops and for other commands, so that the others cannot crowd out a stop.
pub const QUEUED_COMMANDS: usize = 10_000;
/// Renewals, and likewise goodbyes, that one connection may have waiting.
pub const QUEUED_PER_CONNECTION: usize = 64;
/// The same for all connections together, which bounds what closed ones can leave waiting.
pub const QUEUED_FOR_WORKERS: usize = 200_000;
/// Keeps a write short, since a stop may have to wait for it.
pub const ROSTER_CHANGES_PER_WRITE: usize = 512;

pub const PAGE: usize = 1000;
/// A search looks at no more records than this for one page, however few of them it keeps.
pub const RECORDS_SEARCHED: usize = 10_000;
pub const NAMES_PER_VERDICT: usize = 1000;
/// Applies where one reply holds many verdicts.
pub const NAMES_PER_LISTED_VERDICT: usize = 20;

pub const OPEN_BRANCHES: usize = 100;
/// Beneath each open branch.
pub const BRANCHES_SHOWN: usize = 100;

/// For a worker's report of its activity.
pub const ACTIVITY_BYTES: usize = 48 * 1024;
/// The reports that one controller keeps.
pub const ACTIVITY_BYTES_KEPT: usize = 16 << 20;
/// What was cut and refused is remembered for this many of the latest stops that did either.
pub const STOPS_WITH_ACTIVITY: usize = 200;

pub const BUDGETS: usize = 1000;
/// For a budget's name, and for a unit.
pub const BUDGET_WORD_BYTES: usize = 64;
pub const UNITS_PER_ACTION: usize = 16;
/// The counts that one worker spends within a lease.
pub const ACCOUNTS_PER_WORKER: usize = 100_000;
/// The counts that are spent within a window, over all budgets.
pub const ACCOUNTS: usize = 1_000_000;
pub const LINES_PER_STATEMENT: usize = 128;
/// For one budget, in an hour or in a longer window.
pub const BUDGET_WARNINGS: u32 = 100;
