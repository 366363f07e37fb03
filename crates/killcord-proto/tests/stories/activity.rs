//! Counts of actions, from a worker's tally to what `top` shows.

use killcord_proto::api::{Top, TopQuery};
use killcord_proto::base::role;
use killcord_proto::base::tally::Effect;
use killcord_proto::controller::activity::{Board, Summary};
use killcord_proto::wire::EncodedReport;

use crate::prelude::*;

/// Plays the parts of the guard's driver and the server, which carry reports beside the machines.
struct Watched {
    fleet: Fleet,
    board: Board,
}

type Sent = (ToController, EncodedReport);

impl Watched {
    fn new(names: &[&str]) -> Self {
        let mut fleet = Fleet::running(&[]);
        let watch = ["runs", "tenants", "tools"].map(scope).to_vec();
        names
            .iter()
            .for_each(|name| fleet.join(Spec { watch: watch.clone(), ..Fleet::spec(name) }));
        Self { fleet, board: Board::default() }
    }

    /// Each action has a grant of its own, with the scopes that `added` gives for its number.
    fn work(&mut self, name: &str, count: usize, added: impl Fn(usize) -> String) {
        let now = self.fleet.clock(name);
        self.fleet.act(name, |worker| {
            for number in 0..count {
                let derive = |grant, it| worker.derive(&grant, scope(it)).unwrap();
                let grant = added(number).split(' ').fold(worker.grant().unwrap(), derive);
                let action = worker.begin(&grant, 0, "".into(), now).unwrap();
                worker.end(action);
            }
        });
    }

    fn next_report(&mut self, name: &str) -> Option<Sent> {
        self.fleet.renew(name);
        let (entry, now) = (self.fleet.worker(name).entry(), self.fleet.clock(name));
        let renewal = self.fleet.delivered.iter().rev().find_map(|event| match event {
            Event::ToController(_, it @ ToController::Renew(_)) if it.entry() == entry => Some(it),
            _ => None,
        });
        let renewal = renewal.unwrap().clone();
        let frame = renewal.encode_with(self.fleet.act(name, |it| it.report_for(&renewal, now)));
        let (message, report) = ToController::parse_with_report(&frame).unwrap();
        assert_eq!(message, renewal);
        Some((message, report?))
    }

    fn post(&mut self, (message, report): Sent) {
        let entry = self.fleet.controller(0).reporter(Digest::of("admin"), &message).unwrap();
        self.board.post(entry, &message, report, self.fleet.world.time_at(0).boot);
    }

    fn report(&mut self, name: &str) {
        let sent = self.next_report(name).unwrap();
        self.post(sent);
    }

    fn summary(&mut self) -> Arc<Summary> {
        let moment = self.fleet.controller(0).moment(self.fleet.world.time_at(0));
        self.board.review(&self.board.unconnected(&moment), &moment);
        self.board.summary(&moment).into()
    }

    fn top_as(&mut self, secret: &str, within: Option<&str>) -> Result<Top, Code> {
        let (query, all) =
            (TopQuery { scope: within.map(Into::into), ..Default::default() }, [self.summary()]);
        self.fleet.read(secret, |reader| reader.top(&query, &all)).map_err(|problem| problem.code)
    }

    fn top(&mut self) -> Top {
        self.top_as("admin", None).unwrap()
    }

    fn effect_of(&mut self, stop: Epoch) -> Option<Effect> {
        let all = [self.summary()];
        self.fleet.read("admin", |reader| reader.effect_of(stop, &all))
    }
}

fn lines(top: &Top) -> Vec<(&str, u64)> {
    top.scopes.iter().map(|it| (it.scope.as_str(), it.busy.actions)).collect()
}

fn two_tenants() -> Watched {
    let mut watched = Watched::new(&["a", "b"]);
    watched.work("a", 100, |_| "tenants/x tools/email".into());
    watched.work("b", 20, |_| "tenants/x tools/search".into());
    watched.work("b", 3, |_| "tenants/y tools/search".into());
    ["a", "b"].into_iter().for_each(|name| watched.report(name));
    watched
}

#[test]
fn the_busiest_come_first_and_one_tenant_can_be_seen_alone() {
    let mut watched = two_tenants();
    let top = watched.top();
    assert_eq!(lines(&top)[..3], [("tenants/x", 120), ("prod/a", 100), ("tools/email", 100)]);
    assert_eq!((top.total.actions, top.total.estimate, top.partial), (123, false, false));
    let workers: Vec<_> = top.workers.iter().map(|it| (&*it.name, it.busy.actions)).collect();
    assert_eq!(workers, [("a", 100), ("b", 23)]);
    let narrowed = watched.top_as("admin", Some(" Tenants/Y")).unwrap();
    assert_eq!(lines(&narrowed), [("prod/b", 3), ("tenants/y", 3), ("tools/search", 3)]);
}

#[test]
fn a_token_sees_only_its_own_scopes() {
    let mut watched = two_tenants();
    watched.fleet.create_token("y", role::Role::Viewer, &["tenants/y"]);
    let top = watched.top_as("y", None).unwrap();
    assert_eq!((lines(&top), top.total.actions), (vec![("tenants/y", 3)], 3));
    assert_eq!(top.workers.iter().map(|it| it.busy.actions).collect::<Vec<_>>(), [3]);
    assert_eq!(watched.top_as("y", Some("tenants/x")).err(), Some(Code::Forbidden));
}

#[test]
fn reports_that_are_lost_repeated_or_late_change_nothing() {
    let mut watched = Watched::new(&["a"]);
    let [first, _lost, last] = [(); 3].map(|()| {
        watched.work("a", 10, |_| "tenants/x".into());
        watched.next_report("a").unwrap()
    });
    [first.clone(), last.clone(), last, first].into_iter().for_each(|sent| watched.post(sent));
    assert_eq!(watched.top().total.actions, 30);
    assert!(watched.next_report("a").is_none(), "an idle worker has nothing to add");
}

#[test]
fn counts_pass_along_the_trend_and_are_gone_after_a_minute() {
    let mut watched = two_tenants();
    watched.fleet.pass(Duration::from_secs(30));
    watched.work("a", 50, |_| "tenants/x".into());
    watched.report("a");
    let total = watched.top().total;
    assert_eq!((total.trend, total.rate), (vec![0, 0, 0, 0, 0, 123, 0, 0, 0, 0, 0, 50], 10.0));
    watched.fleet.pass(Duration::from_secs(30));
    assert_eq!(watched.top().total.actions, 50);
}

#[test]
fn a_controller_that_has_just_started_is_told_the_whole_minute() {
    let mut watched = two_tenants();
    watched.fleet.pass(LEASE);
    watched.fleet.crash_controller(0);
    watched.fleet.start_controller(0);
    watched.board = Board::default();
    assert!(watched.top().partial);
    watched.fleet.pass(LEASE);
    ["a", "b"].into_iter().for_each(|name| watched.report(name));
    assert_eq!((watched.top().total.actions, watched.top().partial), (123, false));
}

#[test]
fn a_dead_workers_last_minute_is_an_estimate_and_it_may_be_running_until_it_is_forgotten() {
    let mut watched = Watched::new(&["a"]);
    watched.fleet.begin("a").unwrap();
    watched.report("a");
    assert_eq!(watched.top().total.running, 1);
    watched.fleet.crash("a");
    watched.fleet.pass(3 * LEASE);
    let total = watched.top().total;
    assert_eq!((total.actions, total.running, total.estimate), (1, 1, true));
    watched.fleet.forget("a").unwrap();
    assert_eq!(watched.top().total.running, 0);
}

#[test]
fn a_stop_counts_what_it_cut_and_refused_and_a_pause_counts_nothing() {
    let mut watched = Watched::new(&["a"]);
    (0..2).for_each(|_| watched.fleet.begin("a").unwrap());
    watched.fleet.pause("prod");
    watched.fleet.begin("a").unwrap_err();
    let [stop, again] = ["prod/a", "prod"].map(|it| watched.fleet.stop(it));
    (0..3).for_each(|_| _ = watched.fleet.begin("a").unwrap_err());
    watched.report("a");
    let total = watched.top().total;
    assert_eq!((total.actions, total.cut, total.refused), (2, 2, 3));
    let [first, second] = [stop, again].map(|it| watched.effect_of(it).unwrap());
    assert_eq!((first.cut, second.cut, first.refused + second.refused), (2, 0, 3));

    watched.fleet.crash("a");
    watched.fleet.pass(Duration::from_secs(90));
    _ = watched.fleet.forget("a");
    assert_eq!(watched.effect_of(stop), Some(first), "it outlasts the worker");
}

#[test]
fn among_ever_new_scopes_a_late_runaway_is_found_and_the_rest_is_summed() {
    let mut watched = Watched::new(&["a"]);
    watched.work("a", 30_000, |n| format!("tenants/steady-{} runs/{n}", n % 300));
    watched.work("a", 20_000, |n| match n % 20 {
        0 => format!("tenants/runaway tools/email runs/late-{n}"),
        _ => format!("tenants/quiet-{n} runs/late-{n}"),
    });
    watched.report("a");
    let top = watched.top_as("admin", Some("tenants")).unwrap();
    let runaway = top.scopes.iter().find(|it| it.scope.as_str().starts_with("tenants")).unwrap();
    assert_eq!((runaway.scope.as_str(), runaway.busy.estimate), ("tenants/runaway", true));
    assert!((900..=1000).contains(&runaway.busy.actions), "{runaway:?}");
    assert_eq!(top.total.actions, 50_000);
    assert!(top.rest.iter().any(|it| it.scope == scope("tenants") && it.busy.actions > 18_000));
}

#[test]
fn a_summary_is_folded_to_fit_and_keeps_its_total_and_its_busiest() {
    let mut watched = two_tenants();
    watched.work("a", 400, |n| format!("tenants/{}", Digest::of(n.to_string())));
    watched.report("a");
    let encoded = watched.summary().encode_within(1000).unwrap();
    assert!(encoded.len() <= 1000 && watched.summary().encode_within(10).is_none());
    let all = [Summary::decode(&encoded).unwrap().into()];
    let top = watched.fleet.read("admin", |it| it.top(&TopQuery::default(), &all)).unwrap();
    assert!(top.total.actions == 523 && lines(&top).contains(&("tenants/x", 120)), "{top:?}");
}

#[test]
fn a_report_says_nothing_of_scopes_beyond_its_worker_and_a_bad_one_is_passed_over() {
    let mut watched = Watched::new(&["a", "b"]);
    let beyond =
        r#"{"rows":[[{"scopes":["other/x","@worker/2"]},{"actions":[18446744073709551615,7]}]]}"#;
    for (name, json) in [("a", beyond), ("b", "[1]")] {
        watched.work(name, 1, |_| "tools/x".into());
        let frame = watched.next_report(name).unwrap().0.encode();
        let frame = format!(r#"{{"activity":{json},{}"#, &frame[1..]);
        let (message, report) = ToController::parse_with_report(&frame).unwrap();
        watched.post((message, report.unwrap()));
    }
    let top = watched.top();
    assert_eq!((lines(&top), top.workers.len()), (vec![("prod/a", u64::MAX)], 1));
}

#[test]
fn actions_that_began_long_ago_and_still_run_count_toward_the_busiest() {
    let mut watched = Watched::new(&["a", "b"]);
    (0..5).for_each(|_| watched.fleet.begin("b").unwrap());
    watched.fleet.pass(Duration::from_secs(70));
    watched.work("a", 3, |_| "tenants/x".into());
    ["a", "b"].into_iter().for_each(|name| watched.report(name));
    assert_eq!(lines(&watched.top())[0], ("prod/b", 0));
}

#[test]
fn a_worker_that_joined_after_a_summary_is_not_missed_and_one_in_two_summaries_is_noticed() {
    let mut watched = two_tenants();
    watched.fleet.pass(LEASE);
    let earlier = watched.summary();
    watched.fleet.join(Fleet::spec("new"));
    let top =
        |all: &[_]| watched.fleet.read("admin", |it| it.top(&TopQuery::default(), all)).unwrap();
    let twice = [earlier.clone(), earlier];
    assert_eq!([top(&twice[..1]), top(&twice)].map(|it| it.total.estimate), [false, true]);
}
