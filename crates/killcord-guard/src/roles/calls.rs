//! Actions of which budgets need to know more than a Rust program says.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use killcord_net::linux::boot_time;
use killcord_proto::base::budget::{Place, Spend};
use killcord_proto::base::refusal::Refusal;
use killcord_proto::worker::{self, Reservation};

use crate::{Action, Grant};

/// See [`worker::Call`].
#[derive(Clone, Copy, Default)]
pub struct Call<'a> {
    pub place: Place,
    pub spend: &'a [Spend],
    pub outer: Option<&'a Action>,
    pub layer: u32,
    pub is_paid: bool,
}

impl Call<'_> {
    fn for_machine(&self, grant: &Grant) -> worker::Call<'_> {
        let Self { place, spend, outer, layer, is_paid } = *self;
        let outer = outer.filter(|it| Arc::ptr_eq(it.grant.keep_open(), grant.keep_open()));
        worker::Call { place, spend, outer: outer.map(|it| it.id), layer, is_paid }
    }

    /// For a call with no estimates.
    #[inline]
    pub fn begin(&self, grant: &Grant, label: Cow<'static, str>) -> Result<Action, Refusal> {
        grant.begin_call(label, self.for_machine(grant)).map(|(action, _)| action)
    }

    pub fn reserve(
        &self,
        grant: &Grant,
        label: Cow<'static, str>,
    ) -> Result<(Action, Reserved), Refusal> {
        let (action, reservation) = grant.begin_call(label, self.for_machine(grant))?;
        Ok((action, Reserved { grant: grant.clone(), reservation: Some(reservation) }))
    }
}

/// What was set aside for a call. Dropped unsettled, it is charged its estimates.
pub struct Reserved {
    grant: Grant,
    reservation: Option<Reservation>,
}

impl Reserved {
    pub fn settle(&mut self, spent: &[Spend]) {
        if let Some(reservation) = self.reservation.take().filter(|it| !it.is_empty()) {
            _ = self.grant.shared().with(|worker| worker.settle(reservation, spent, boot_time()));
        }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.settle(&[]);
    }
}

/// Whether the grant's worker has heard of any. It takes no lock.
#[inline]
pub fn has_budgets(grant: &Grant) -> bool {
    grant.shared().has_budgets.load(Ordering::Relaxed)
}

/// Whether a budget in one of these units counts the grant's actions.
pub fn counts_any(grant: &Grant, units: &[&str]) -> bool {
    let counts = |worker: &mut worker::Worker| {
        worker.budgets_of(grant.inner()).any(|it| units.contains(&&*it.unit))
    };
    has_budgets(grant) && grant.shared().with(counts) == Ok(true)
}
