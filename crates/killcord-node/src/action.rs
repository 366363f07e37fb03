//! Running actions, and the processes that they start.

use std::borrow::Cow;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use killcord::{Action, Grant};
use killcord_guard::roles::{self, Call};
use killcord_proto::base::budget::{Place, Spend};
use killcord_proto::base::{limits, text};
use napi::Result;
use napi_derive::napi;
use parking_lot::Mutex;

use crate::children::Family;
use crate::errors::{self, throw};
use crate::handles::Handles;
use crate::{grant, guard};

const MOST_LABELS: usize = 256;
static LABELS: Mutex<Vec<&str>> = Mutex::new(Vec::new());

pub(crate) struct Running {
    action: Arc<Action>,
    family: Option<Arc<Family>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.family.iter().for_each(|family| family.release());
    }
}

thread_local! {
    pub(crate) static ACTIONS: Handles<Running> = const { Handles::new() };
}

/// What a budget needs to know, beyond an action's label.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Terms {
    spend: std::collections::BTreeMap<String, f64>,
    /// Tells apart the layers that give a call the same label.
    layer: u32,
    at_server: bool,
}

/// `outer` is the innermost action that is running around this one.
#[napi]
pub fn begin(grant: u32, label: String, outer: Option<u32>, terms: Option<String>) -> Result<u32> {
    let terms = terms.map(|json| serde_json::from_str(&json)).transpose();
    let Terms { spend, layer, at_server } = terms
        .map_err(|_| errors::invalid("`spend` takes a number for each unit"))?
        .unwrap_or_default();
    let spend = Spend::list(spend.iter().map(|(unit, amount)| (unit.as_str(), *amount)));
    let spend = spend.map_err(errors::invalid)?;
    let mut label = label;
    label.truncate(text::cut(&label, limits::NOTE_BYTES).len());
    let action = grant::with(grant, |grant| {
        let (mut call, mut around) = (Call { spend: &spend, ..Call::default() }, None);
        if roles::has_budgets(grant) {
            let find = |outer| ACTIONS.with(|all| all.with(outer, |it| it.action.clone())).ok();
            around = outer.and_then(find);
            call.layer =
                BuildHasherDefault::<DefaultHasher>::new().hash_one((layer, &label)) as u32;
            call.place = if at_server { Place::Server } else { Place::default() };
        }
        Call { outer: around.as_deref(), ..call }.begin(grant, Cow::Owned(label))
    })?;
    let running = Running { action: action.map_err(throw)?.into(), family: None };
    Ok(ACTIONS.with(|all| all.add(running)))
}

/// Gives a number for [`begin_plainly`], unless too many labels have one.
#[napi]
pub fn remember_label(label: String) -> Option<u32> {
    let (label, mut all) = (text::cut(&label, limits::NOTE_BYTES), LABELS.lock());
    if !all.contains(&label) && all.len() < MOST_LABELS {
        all.push(String::leak(label.into()));
    }
    all.iter().position(|it| *it == label).map(|place| place as u32)
}

/// Gives `None` if [`begin`] is needed, for a budget or to say why it is refused.
pub(crate) fn begin_plainly(grant: u32, label: u32) -> Option<u32> {
    let label = *LABELS.lock().get(label as usize)?;
    // It checks first, or a refusal would be counted here and again there.
    let is_plain = |grant: &Grant| !roles::has_budgets(grant) && grant.check().is_ok();
    let begun = grant::with(grant, |it| is_plain(it).then(|| it.begin(label).ok())?).ok()??;
    Some(ACTIONS.with(|all| all.add(Running { action: begun.into(), family: None })))
}

/// Its children stay counted. Gives whether its grant still passes.
pub(crate) fn end(action: u32) -> bool {
    ACTIONS.with(|all| all.remove(action)).is_some_and(|it| it.action.check().is_ok())
}

/// The word for `KILLCORD_ACTIONS` by which the action's children are found.
#[napi]
pub fn mark(guard: u32, action: u32, label: String) -> Result<String> {
    let guard = guard::by_handle(guard)?;
    let mark = |it: &mut Running| {
        let family = match it.family.take() {
            Some(family) => family,
            None => Family::start(guard, it.action.clone(), label)?,
        };
        Ok(it.family.insert(family).mark.clone())
    };
    ACTIONS.with(|all| all.with(action, mark))?
}

#[napi]
pub fn add_child(action: u32, pid: i32) -> Result<()> {
    ACTIONS.with(|all| all.with(action, |it| it.family.iter().for_each(|family| family.add(pid))))
}
