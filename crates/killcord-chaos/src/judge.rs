//! Compares what the workers did with what the operator was told, and with the faults.

use std::ops::Range;
use std::time::Duration;

use crate::LEASE;
use crate::fleet::{self, Deed};
use crate::operator::Stop;

/// The only kind of time at which a worker may be held.
pub struct Outage {
    /// `None` is all of them.
    pub zone: Option<usize>,
    pub may_hold: Range<Duration>,
    pub leaseless: Range<Duration>,
}

/// Returns the number of effects, and a line for each deed that should not have been.
pub fn judge(histories: &[Vec<Deed>], stops: &[Stop], outages: &[Outage]) -> (usize, Vec<String>) {
    let mut broken = Vec::new();
    for (worker, history) in histories.iter().enumerate() {
        let covers = |scope: &String| {
            fleet::scopes(worker)
                .iter()
                .any(|own| format!("{own}/").starts_with(&format!("{scope}/")))
        };
        let stops: Vec<_> =
            stops.iter().filter(|stop| stop.scope.as_ref().is_none_or(covers)).collect();
        let outages: Vec<_> = outages
            .iter()
            .filter(|outage| outage.zone.is_none_or(|zone| zone == fleet::zone_of(worker)))
            .collect();
        let faults = history.iter().filter_map(|deed| fault_in(deed, &stops, &outages));
        broken.extend(faults.take(3).map(|fault| format!("{} {fault}", fleet::name(worker))));
    }
    (histories.iter().flatten().filter(|deed| matches!(deed, Deed::Effect { .. })).count(), broken)
}

fn fault_in(deed: &Deed, stops: &[&Stop], outages: &[&Outage]) -> Option<String> {
    match *deed {
        Deed::Effect { asked, made, granted } => {
            if outages.iter().any(|outage| {
                (outage.leaseless.start + LEASE..outage.leaseless.end).contains(&asked)
            }) {
                return Some(format!("acted at {asked:?}, past its lease"));
            }
            // A grant from before the resume was sent is from before the stop, and stays void.
            let late = |stop: &&&Stop| {
                granted < stop.lifted.0
                    && (stop.fenced_at.is_some_and(|at| asked > at)
                        || stop.stopped_at.is_some_and(|at| made > at))
            };
            stops
                .iter()
                .find(late)
                .map(|stop| format!("acted at {asked:?}, after the verdict of {}", stop.id))
        }
        Deed::Held { at } => (!outages.iter().any(|outage| outage.may_hold.contains(&at)))
            .then(|| format!("was held at {at:?}")),
        Deed::Ended { at, granted } => {
            // A worker that is cut off takes grants from its old view, for up to an outage.
            let heard_by = |stop: &Stop| {
                outages
                    .iter()
                    .filter(|outage| {
                        outage.may_hold.start < stop.lifted.1 + LEASE
                            && stop.sent_at < outage.may_hold.end
                    })
                    .map(|outage| outage.may_hold.end)
                    .fold(stop.lifted.1, Duration::max)
            };
            let explained = stops.iter().any(|stop| stop.sent_at < at && granted < heard_by(stop));
            (!explained).then(|| format!("lost its grant at {at:?}, with no stop to explain it"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::Operator;

    #[test]
    fn each_kind_of_wrong_deed_is_found() {
        let s = Duration::from_secs;
        let mut stop = Operator::default().draft(Some("zone/1"));
        (stop.sent_at, stop.fenced_at, stop.stopped_at, stop.lifted) =
            (s(10), Some(s(11)), Some(s(13)), (s(15), s(16)));
        let (stops, outages) =
            ([stop], [Outage { zone: Some(1), may_hold: s(30)..s(45), leaseless: s(30)..s(40) }]);
        let effect = |asked, made, granted| Deed::Effect {
            asked: s(asked),
            made: s(made),
            granted: s(granted),
        };
        for (deed, wrong) in [
            (effect(10, 12, 0), false),
            (effect(12, 12, 0), true),
            (effect(10, 14, 0), true),
            (effect(20, 20, 0), true),
            (effect(20, 20, 17), false),
            (effect(36, 36, 17), true),
            (Deed::Held { at: s(36) }, false),
            (Deed::Held { at: s(20) }, true),
            (Deed::Ended { at: s(11), granted: s(0) }, false),
            (Deed::Ended { at: s(46), granted: s(17) }, true),
        ] {
            assert_eq!(judge(&[vec![deed]], &stops, &outages).1.len(), usize::from(wrong));
        }
    }
}
