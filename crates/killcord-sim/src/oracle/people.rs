//! What must be true of a resume and of a token's expiry, judged from the records and by true time.

use std::time::Duration;

use killcord_proto::base::ids::Epoch;
use killcord_proto::base::role::Role;
use killcord_proto::store::record::{Event, Record};

use super::{History, Judged, Oracle, covers};
use crate::require;
use crate::store::Store;

/// Whether it asked for a lock, or a rule has covered it at any time since it was placed.
pub fn is_locked(epoch: Epoch, store: &Store) -> bool {
    let placed = store.records().find(|record| record.epoch == epoch).map(|it| it.event.clone());
    let Some(Event::Stop { scope, worker, lock, .. } | Event::Pause { scope, worker, lock, .. }) =
        placed
    else {
        return false;
    };
    let mut rules = Vec::new();
    for record in store.records() {
        match &record.event {
            Event::RuleSet { scope } => rules.push(scope.clone()),
            Event::RuleRemoved { scope } if record.epoch < epoch => rules.retain(|it| it != scope),
            _ => {}
        }
    }
    let overlaps = |rule: &str| covers(rule, scope.as_str()) || covers(scope.as_str(), rule);
    lock || rules.iter().any(|rule| worker.is_some() || overlaps(rule.as_str()))
}

impl Oracle {
    pub(super) fn judge_people(&mut self, record: &Record, store: &Store, now: Duration) -> Judged {
        match &record.event {
            Event::Resume { lifts, overridden, .. } => {
                for &epoch in lifts {
                    if is_locked(epoch, store) {
                        require_two_people(record, epoch, *overridden, store)?;
                    } else if *record.author.by == *"(controller)" {
                        self.require_time_is_over(epoch, store, now)?;
                    }
                }
            }
            Event::TokenCreated { name, .. } | Event::TokenRotated { name, .. } => {
                self.renewed.insert(name.clone(), now);
            }
            Event::TokenRevoked { name, .. } if *record.author.by == *"(controller)" => {
                let token = store.valid_tokens().find(|token| *token.name == **name);
                let expiry = token.and_then(|it| it.expiry).ok_or("a lasting token expired")?;
                let is_sign_in = token.is_some_and(|it| it.sign_in.is_some());
                require!(expiry.warned || is_sign_in, "{name} expired with no warning");
                let age = self.renewed.get(name).map(|renewed| now - *renewed);
                let least = Duration::from_millis(expiry.lifetime_ms) * 10 / 11;
                require!(
                    self.history != History::Whole || age.is_none_or(|age| age >= least),
                    "{name} expired after only {age:?}"
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn require_time_is_over(&self, epoch: Epoch, store: &Store, now: Duration) -> Judged {
        let pause = store.records().find(|record| record.epoch == epoch);
        let Some(Event::Pause { for_ms: Some(ms), .. }) = pause.map(|it| it.event.clone()) else {
            return Err(format!("{epoch} lifted itself, and is no timed pause"));
        };
        let Some(age) = self.placed.get(&epoch).map(|placed| now - placed.at) else {
            return Ok(());
        };
        // A simulated clock rounds its nanoseconds.
        let lasts = Duration::from_millis(ms) - Duration::from_micros(1);
        require!(age >= lasts, "a pause for {ms} ms lifted itself after {age:?}");
        Ok(())
    }
}

fn require_two_people(resume: &Record, epoch: Epoch, overridden: bool, store: &Store) -> Judged {
    let author = &resume.author;
    let is_admin = store.valid_tokens().any(|it| it.name == author.by && it.role == Role::Admin);
    let another_asked = store.records().any(|record| {
        let asks = matches!(&record.event, Event::ResumeAsked { lifts } if lifts.contains(&epoch));
        asks && record.author.person.is_some() && record.author.person != author.person
    });
    require!(
        if overridden { is_admin } else { author.person.is_some() && another_asked },
        "{epoch} is locked, and {} lifted it alone",
        author.by
    );
    Ok(())
}
