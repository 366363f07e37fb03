//! People who sign in, lock stops and resume them, at random.

use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::controller::Command;
use killcord_proto::store::record::Event as Recorded;
use killcord_sim::fleet::people::{self, ON_CALL};
use killcord_sim::oracle::{Judged, is_locked};
use killcord_sim::store::ADMIN;
use killcord_sim::{require, scope};

use super::{Storm, WIDE};

impl Storm<'_> {
    pub(super) fn act_as_people(&mut self, in_force: Option<Epoch>) {
        let mut signed_in = self.world.store.valid_tokens().filter(|it| it.sign_in.is_some());
        let secrets = Vec::from_iter(signed_in.by_ref().map(|it| it.secret_hash));
        drop(signed_in);
        let Some(on_call) = self.secret_of(ON_CALL) else {
            return people::set_up().into_iter().for_each(|it| self.send_command(*ADMIN, it));
        };
        // The third is the first again, who must still count as one.
        if let Some(name) = ["ana", "ben", "ana"].get(secrets.len()) {
            let secret_hash = Digest::of(self.random.u64(..).to_le_bytes());
            return self.send_command(on_call, people::sign_in(name, &[ON_CALL], secret_hash));
        }
        let scope = scope(self.pick(&WIDE));
        match (self.random.usize(..10), in_force) {
            (0..2, _) => self.repeatable(Command::SetRule { scope }),
            (2..4, _) => self.repeatable(Command::RemoveRule { scope }),
            (4, Some(epoch)) => self.repeatable(Command::Override { epochs: vec![epoch] }),
            (_, Some(epoch)) => {
                for _ in 0..2 {
                    let secret = self.pick(&secrets);
                    self.send_command(secret, Command::Resume { epochs: vec![epoch] });
                }
            }
            _ => {}
        }
    }

    pub(super) fn require_deadlines_met(&self) -> Judged {
        let (store, in_force) = (&self.world.store, self.in_force());
        for record in store.records().filter(|record| in_force.contains(&record.epoch)) {
            let is_timed = matches!(record.event, Recorded::Pause { for_ms: Some(_), .. });
            let epoch = record.epoch;
            require!(!is_timed || is_locked(epoch, store), "pause {epoch} never lifted itself");
        }
        let overdue = store.valid_tokens().find(|it| it.expiry.is_some() && it.sign_in.is_none());
        require!(overdue.is_none(), "a token never expired");
        Ok(())
    }
}
