//! What every store must do, whichever database is behind it.
//!
//! Each case uses only the crate's public API, and is given a function that opens a store. To test another
//! database, write a function like [`with_sqlite`] and add a `contract!` line for it.

mod approvals;
mod audit;
mod concurrency;
mod reopening;
mod runs;
mod samples;
mod sandboxes;
mod sessions;
mod snapshots;
mod templates;
mod tenants;
mod tokens;

use shutfast_store::Store;

use crate::samples::Open;

/// Makes a module with a test for each case. A case that is not listed here is reported as dead code.
macro_rules! contract {
    ($database:ident, $with_store:ident) => {
        contract! {
            $database, $with_store:
            approvals::an_approval_is_found_by_its_id_or_its_runs,
            approvals::an_approval_starts_its_run_once_and_only_when_approved,
            approvals::the_token_that_asked_cannot_approve,
            approvals::any_other_decision_ends_the_run_for_good,
            approvals::an_approved_run_can_be_voided_until_it_starts,
            approvals::an_overdue_approval_is_expired_before_anyone_marks_it,
            approvals::the_quota_counts_a_tenants_unsettled_approvals,
            approvals::a_large_request_is_not_listed_and_goes_once_settled,
            approvals::only_settled_approvals_expire,
            audit::each_hash_covers_its_entry_and_the_hash_before,
            audit::a_saved_head_must_still_be_in_the_log,
            audit::the_log_is_paged_and_filtered,
            audit::a_trial_write_leaves_no_entry,
            audit::config_changes_are_audited_without_their_secrets,
            concurrency::several_may_be_the_first_to_open_a_store,
            concurrency::threads_and_connections_make_one_unbroken_chain,
            concurrency::an_approval_is_decided_once_and_used_once,
            concurrency::a_race_cannot_pass_a_quota,
            reopening::one_of_everything_is_there_after_reopening,
            runs::a_run_has_an_answer_only_once_it_has_ended,
            runs::a_result_comes_back_whatever_it_holds,
            runs::an_error_comes_back_and_its_message_is_not_audited,
            runs::a_run_that_cannot_be_added_leaves_no_audit_entry,
            runs::recent_runs_are_newest_first,
            runs::only_unfinished_runs_are_ended_after_a_crash,
            runs::old_answers_expire_and_runs_in_progress_do_not,
            runs::a_tenant_over_its_storage_loses_only_its_own_oldest_answers,
            sandboxes::a_new_sandbox_is_running_and_has_its_owner,
            sandboxes::every_state_and_stop_reason_is_kept,
            sandboxes::a_removed_sandbox_cannot_come_back,
            sandboxes::a_lifetime_is_changed_and_audited,
            sandboxes::a_takeover_stops_what_other_servers_left,
            sandboxes::only_its_owner_changes_a_sandbox,
            sessions::two_tenants_may_use_one_label,
            sessions::history_is_numbered_by_kind_and_read_newest_first,
            sessions::history_keeps_the_latest_hundred_of_a_kind,
            sessions::an_entry_is_amended_only_through_its_own_sandbox,
            sessions::history_goes_with_its_sandbox,
            snapshots::snapshots_are_listed_oldest_first_and_removed_once,
            snapshots::the_quota_counts_a_tenants_own_snapshots,
            snapshots::a_snapshot_outlives_its_sandbox,
            templates::a_build_starts_once_and_gets_its_tags_when_it_succeeds,
            templates::a_snapshot_goes_with_its_builds_last_tag,
            templates::a_template_is_hidden_from_other_tenants,
            templates::a_build_whose_template_was_removed_cannot_come_back,
            templates::a_tenant_has_eight_builds_in_progress_until_a_restart,
            templates::only_the_oldest_untagged_builds_are_forgotten,
            tenants::a_run_is_hidden_from_other_tenants,
            tenants::an_approval_is_hidden_from_other_tenants,
            tenants::a_snapshot_is_hidden_from_other_tenants,
            tokens::a_token_is_found_by_its_secret_alone,
            tokens::a_secret_is_never_given_back,
            tokens::a_revocation_holds_at_once_and_is_audited_once,
            tokens::an_expired_token_is_not_valid,
            tokens::a_tenant_needs_a_name,
        }
    };
    ($database:ident, $with_store:ident: $($file:ident::$case:ident,)+) => {
        mod $database {
            $(
                #[test]
                fn $case() {
                    crate::$with_store(crate::$file::$case);
                }
            )+
        }
    };
}

/// Runs a case on a database of its own.
fn with_sqlite(case: fn(Open)) {
    let folder = tempfile::tempdir().unwrap();
    case(&|| Store::create(folder.path()).unwrap());
}

contract!(sqlite, with_sqlite);
