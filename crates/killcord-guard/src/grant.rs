//! Authority for one unit of work, and the check.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use killcord_proto::base::budget::Spend;
use killcord_proto::base::refusal::{GrantError, Refusal};
use killcord_proto::base::scope::Scope;
use killcord_proto::base::{grant, ticket};
use killcord_proto::worker::{Call, Reservation, Worker};

use crate::blanks::Slot;
use crate::error::from_grant;
use crate::runtime::block_on;
use crate::shared::{KeepOpen, Shared};
use crate::{Action, Error};
use killcord_net::linux::boot_time;

/// Authority for one unit of work. Once a stop has covered it, it never passes again.
///
/// It keeps its guard open. Clones are cheap.
#[derive(Clone)]
pub struct Grant(Arc<Inner>);

struct Inner {
    keep_open: Arc<KeepOpen>,
    grant: grant::Grant,
    /// For a grant that was taken before the first view: what that view has made of it.
    filled_in: Option<Slot>,
    /// The view's generation when this last passed, or zero. While the view is unchanged the check
    /// need not look at it, which is why the number of stops makes no difference.
    passed_at: AtomicU64,
    /// Whether the worker counts it among its live grants.
    counted: bool,
    /// What each of its actions spends.
    spend: Box<[Spend]>,
}

impl Grant {
    pub(crate) fn make(
        keep_open: &Arc<KeepOpen>,
        take: impl FnOnce(&Worker) -> Result<grant::Grant, GrantError>,
    ) -> Result<Self, Error> {
        Self::make_for(keep_open, [], take)
    }

    /// If a stop refuses it, that is counted under the scopes that were `asked` for.
    pub(crate) fn make_for<'a>(
        keep_open: &Arc<KeepOpen>,
        asked: impl IntoIterator<Item = &'a Scope>,
        take: impl FnOnce(&Worker) -> Result<grant::Grant, GrantError>,
    ) -> Result<Self, Error> {
        let taken = keep_open.0.with(|worker| {
            let grant = take(worker).inspect_err(|error| {
                if let GrantError::Refused(refusal) = error {
                    worker.count_refusal(&Vec::from_iter(asked), refusal, boot_time());
                }
            })?;
            let counted = worker.track_grant(&grant);
            let filled_in = grant.is_blank().then(|| keep_open.0.blanks.lock().add(grant.clone()));
            Ok((grant, filled_in, counted))
        })?;
        let (grant, filled_in, counted) = taken.map_err(from_grant)?;
        Ok(Self(Arc::new(Inner {
            keep_open: keep_open.clone(),
            grant,
            filled_in,
            passed_at: AtomicU64::new(0),
            counted,
            spend: Box::default(),
        })))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.keep_open.0
    }

    pub(crate) fn keep_open(&self) -> &Arc<KeepOpen> {
        &self.0.keep_open
    }

    pub(crate) fn inner(&self) -> &grant::Grant {
        self.0.filled_in.as_ref().and_then(|slot| slot.get()).unwrap_or(&self.0.grant)
    }

    /// Whether work may start now. It reads the clock, and uses no network, disk or allocation.
    ///
    /// Work that takes time belongs in [`Grant::begin`], so that a stop's verdict waits for it.
    #[inline]
    pub fn check(&self) -> Result<(), Refusal> {
        if self.shared().is_unchanged_since(self.0.passed_at.load(Ordering::Relaxed)) {
            return Ok(());
        }
        self.check_against_view()
    }

    #[cold]
    fn check_against_view(&self) -> Result<(), Refusal> {
        self.shared().with(|worker| {
            let now = boot_time();
            worker.check(self.inner(), now)?;
            worker.observe_check(self.inner(), now);
            self.0.passed_at.store(worker.generation(), Ordering::Relaxed);
            Ok(())
        })?
    }

    /// Checks, and counts an action as running until the value is dropped. It never waits.
    ///
    /// `label` tells the operator what a stop is still waiting for. Under a budget it needs an
    /// allowance, which [`Grant::allowed`] fetches.
    pub fn begin(&self, label: impl Into<Cow<'static, str>>) -> Result<Action, Refusal> {
        let call = Call { spend: &self.0.spend, ..Call::default() };
        self.begin_call(label.into(), call).map(|(action, _)| action)
    }

    #[inline]
    pub(crate) fn begin_call(
        &self,
        label: Cow<'static, str>,
        call: Call,
    ) -> Result<(Action, Reservation), Refusal> {
        let (id, reservation) = self.shared().with(|worker| {
            let passed_at = self.0.passed_at.load(Ordering::Relaxed);
            let begun = worker.begin_call(self.inner(), passed_at, label, call, boot_time())?;
            self.0.passed_at.store(worker.generation(), Ordering::Relaxed);
            Ok::<_, Refusal>(begun)
        })??;
        Ok((Action { grant: self.clone(), id }, reservation))
    }

    /// The same authority, for actions that each spend these amounts of budgets' units.
    ///
    /// An action spends one of `actions` unless this says otherwise. A derived grant starts afresh.
    pub fn spending(&self, amounts: &[(&str, f64)]) -> Result<Self, Error> {
        let spend = Spend::list(amounts.iter().copied()).map_err(Error::Invalid)?.into();
        let Inner { keep_open, grant, filled_in, .. } = &*self.0;
        let (keep_open, grant, filled_in) = (keep_open.clone(), grant.clone(), filled_in.clone());
        let counted = keep_open.0.with(|worker| worker.track_grant(&grant))?;
        Ok(Self(Arc::new(Inner {
            keep_open,
            grant,
            filled_in,
            passed_at: AtomicU64::new(0),
            counted,
            spend,
        })))
    }

    /// A grant for part of the work, which a stop on `scope` refuses too. It never waits.
    ///
    /// `scope` must lie at or beneath one that the guard named or watches.
    pub fn derive(&self, scope: &str) -> Result<Self, Error> {
        let scope = Scope::parse(scope)?;
        let asked = self.inner().scopes().chain([&scope]);
        Self::make_for(&self.0.keep_open, asked, |worker| {
            worker.derive(self.inner(), scope.clone())
        })
    }

    /// This grant as text, for a queue message, a header or a child's environment. It is no secret.
    pub fn ticket(&self) -> String {
        ticket::encode(self.inner())
    }

    /// Waits out a pause or a lapse, and fetches an allowance for one action from each budget that
    /// counts it. Fails on a stop, since no wait would help.
    pub async fn allowed(&self) -> Result<(), Refusal> {
        let shared = self.shared();
        let settled = |worker: &mut Worker| match self.allow(worker) {
            Err(refusal) if refusal.is_held() => None,
            checked => Some(checked),
        };
        shared.until(&shared.progressed, settled).await?
    }

    /// [`Grant::allowed`] for code without an async runtime. After `limit`, it gives the refusal.
    pub fn allowed_blocking(&self, limit: Option<Duration>) -> Result<(), Refusal> {
        let shared = self.shared();
        let allow_now = || match shared.has_budgets.load(Ordering::Relaxed) {
            true => shared.with(|worker| self.allow(worker))?,
            false => self.check(),
        };
        match allow_now() {
            Err(refusal) if refusal.is_held() => {
                let waited = block_on(shared.background.within(limit, self.allowed()));
                waited.unwrap_or_else(allow_now)
            }
            checked => checked,
        }
    }

    pub(crate) async fn ended(&self) -> Refusal {
        let shared = self.shared();
        let ended =
            |worker: &mut Worker| worker.check_view(self.inner()).err().filter(|r| !r.is_held());
        shared.until(&shared.view_changed, ended).await.unwrap_or_else(|closed| closed)
    }

    fn allow(&self, worker: &mut Worker) -> Result<(), Refusal> {
        worker.allow(self.inner(), &self.0.spend, boot_time())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.counted {
            _ = self.keep_open.0.with(|worker| worker.untrack_grant(&self.grant));
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}
