//! Keeps `docs/wire-vectors.json` the same as the stories that it is made from.

use killcord_sim::fleet::vectors::record;

use crate::{pauses, rule_1_grants, rule_2_leases, rule_4_duplicates, rule_5_proof};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/wire-vectors.json");

macro_rules! stories {
    ($($file:ident::$name:ident,)*) => { [$((stringify!($name), $file::$name as fn())),*] };
}

#[test]
fn the_published_vectors_are_those_of_the_stories() {
    let stories = stories![
        rule_1_grants::a_stop_refuses_its_scope_and_all_beneath_it_and_nothing_beside_it,
        rule_1_grants::a_resume_allows_new_grants_and_revives_no_old_one,
        rule_1_grants::stops_stack_and_each_is_lifted_on_its_own,
        rule_1_grants::a_stop_on_a_tool_refuses_only_the_grants_that_added_it,
        rule_1_grants::a_scope_that_the_worker_would_not_hear_of_is_an_error_and_never_a_pass,
        rule_1_grants::deriving_never_launders_a_grant,
        rule_1_grants::a_ticket_that_was_queued_before_a_stop_is_void_for_a_worker_that_joins_after_the_resume,
        rule_1_grants::a_ticket_ahead_of_the_view_is_refused_until_a_renewal_has_caught_up,
        rule_1_grants::a_grant_that_passed_a_moment_ago_is_checked_again_after_a_stop,
        rule_1_grants::a_grant_taken_in_a_lapse_is_void_if_a_stop_came_meanwhile,
        rule_1_grants::a_push_that_leaves_a_gap_is_not_applied_and_a_renewal_fills_it,
        rule_2_leases::a_worker_that_hears_nothing_starts_nothing_after_its_lease,
        rule_2_leases::a_lapse_is_not_a_stop,
        rule_2_leases::a_slow_reply_can_only_shorten_the_lease,
        rule_2_leases::a_late_lease_cannot_undo_a_stop,
        rule_2_leases::a_push_never_extends_a_lease,
        rule_2_leases::no_lease_is_taken_on_a_view_that_is_short_of_the_head,
        rule_4_duplicates::a_push_that_is_repeated_after_the_resume_restricts_nothing,
        rule_5_proof::a_stop_waits_for_the_last_covered_action_and_for_no_other,
        rule_5_proof::a_stop_goes_on_waiting_after_its_resume_but_not_for_work_begun_since,
        pauses::a_pause_holds_work_and_its_resume_lets_the_same_grants_pass,
        pauses::a_stop_outranks_a_pause_and_outlasts_its_resume,
        pauses::pauses_stack_too,
        pauses::lifting_one_pause_leaves_an_action_draining_for_another,
    ];
    let vectors = stories.into_iter().flat_map(|(name, story)| {
        record(story).into_iter().map(move |steps| {
            let steps = Vec::from_iter(steps.iter().map(ToString::to_string));
            format!("{{\"story\":\"{name}\",\"steps\":[\n{}\n]}}", steps.join(",\n"))
        })
    });
    let made = format!("[\n{}\n]\n", Vec::from_iter(vectors).join(",\n"));
    if std::env::var_os("WRITE_VECTORS").is_some() {
        std::fs::write(FILE, &made).unwrap();
    }
    let is_same = std::fs::read_to_string(FILE).unwrap() == made;
    assert!(is_same, "if the change is meant, run this test with WRITE_VECTORS=1");
}
