use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration};
use shutfast_store::RunFilter;

use crate::samples::{
    ACME, HOUR, OTHER, Open, entries, events, finished_run, result, start_run, stored_result,
};

/// Times are kept to the millisecond, so this puts two events in a known order.
const TICK: Duration = Duration::from_millis(3);

pub fn a_run_has_an_answer_only_once_it_has_ended(open: Open) {
    let store = open();
    let id = start_run(&store, ACME);
    assert!(stored_result(&store, &id, "acme").is_none());
    let record = store.run(&id, None).unwrap().unwrap();
    assert_eq!(record.sandbox.as_deref(), Some("sbx_1"));
    assert_eq!(record.source.as_deref(), Some("coder"));
    assert_eq!(record.ended, None);

    store.finish_run(&result(&id, "out"), ACME).unwrap();
    let record = store.run(&id, None).unwrap().unwrap();
    assert_eq!(record.outcome.as_deref(), Some("exited"));
    assert_eq!(record.exit_code, Some(3));
    assert_eq!(events(&store), ["run_started", "run_finished"]);
}

pub fn a_result_comes_back_whatever_it_holds(open: Open) {
    let store = open();
    let large = "é\n".repeat(100_000);
    for stdout in ["", "\0", r#"{"error": {"code": "denied"}}"#, &large] {
        let result = finished_run(&store, ACME, stdout);
        assert_eq!(stored_result(&store, &result.id, "acme"), Some(result));
    }
}

pub fn an_error_comes_back_and_its_message_is_not_audited(open: Open) {
    let store = open();
    let id = start_run(&store, ACME);
    let error = Error::new(
        Code::Denied,
        "cannot write private-name",
        "use another path",
    );
    store.fail_run(&id, &error, ACME).unwrap();
    assert_eq!(store.run_answer(&id, "acme").err(), Some(error));
    assert_eq!(events(&store), ["run_started", "run_failed"]);
    assert!(!json!(entries(&store)).to_string().contains("private-name"));
}

pub fn a_run_that_cannot_be_added_leaves_no_audit_entry(open: Open) {
    let store = open();
    let id = start_run(&store, ACME);
    assert!(
        store
            .start_run(&id, None, ACME, &json!({}), None, true)
            .is_err()
    );
    assert_eq!(events(&store), ["run_started"]);
}

pub fn recent_runs_are_newest_first(open: Open) {
    let store = open();
    let ids = [(); 3].map(|()| start_run(&store, ACME));
    let recent = store.runs(&RunFilter::default(), 2).unwrap().runs;
    let listed: Vec<_> = recent.iter().map(|run| &run.id).collect();
    assert_eq!(listed, [&ids[2], &ids[1]]);
}

pub fn only_unfinished_runs_are_ended_after_a_crash(open: Open) {
    let crashed = open();
    let finished = finished_run(&crashed, ACME, &"x".repeat(100_000));
    let unfinished = start_run(&crashed, OTHER);
    drop(crashed);
    let store = open();
    let lost = Error::new(Code::SandboxLost, "the server stopped", "try again");
    store.end_unfinished_runs(&lost).unwrap();
    assert_eq!(store.run_answer(&unfinished, "other").err(), Some(lost));
    assert_eq!(stored_result(&store, &finished.id, "acme"), Some(finished));
}

pub fn old_answers_expire_and_runs_in_progress_do_not(open: Open) {
    let store = open();
    let in_progress = start_run(&store, ACME);
    let finished = finished_run(&store, ACME, &"x".repeat(100_000));
    store.expire_runs(HOUR, 1 << 30).unwrap();
    assert!(stored_result(&store, &finished.id, "acme").is_some());
    sleep(TICK);
    store
        .expire_runs(HumanDuration(Duration::ZERO), 1 << 30)
        .unwrap();
    assert!(stored_result(&store, &finished.id, "acme").is_none());
    let left = store.runs(&RunFilter::default(), 10).unwrap().runs;
    assert_eq!(left.len(), 1);
    assert_eq!(left[0].id, in_progress);
    assert_eq!(events(&store).len(), 3);
}

pub fn a_tenant_over_its_storage_loses_only_its_own_oldest_answers(open: Open) {
    let store = open();
    let output = "x".repeat(10_000);
    let runs = [OTHER, ACME, ACME, ACME].map(|actor| {
        sleep(TICK);
        (
            finished_run(&store, actor, &output).id,
            actor.tenant.unwrap(),
        )
    });
    store.expire_runs(HOUR, 25_000).unwrap();
    let kept = runs.map(|(id, tenant)| stored_result(&store, &id, tenant).is_some());
    assert_eq!(kept, [true, false, true, true]);
}
