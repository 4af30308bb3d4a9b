//! What compatibility protocols keep: a labelled sandbox, and the history of its runs.

use serde_json::json;
use shutfast_store::SandboxState;

use crate::samples::{ACME, OTHER, Open, add_sandbox, server, stored_sandbox};

pub fn two_tenants_may_use_one_label(open: Open) {
    let store = open();
    for actor in [ACME, OTHER] {
        let id = add_sandbox(&store, actor, &server()).id;
        let label = stored_sandbox(&store, &id).record.label.unwrap();
        assert_eq!(label.name, "é");
    }
}

pub fn history_is_numbered_by_kind_and_read_newest_first(open: Open) {
    let store = open();
    let id = add_sandbox(&store, ACME, &server()).id;
    let add = |kind, run| {
        store
            .add_to_history(&id, kind, run, &json!({ "run": run }))
            .unwrap()
    };
    assert_eq!(add("shell", "a"), Some(1));
    assert_eq!(add("python", "b"), Some(1));
    assert_eq!(add("shell", "c"), Some(2));
    let expected = ["c", "b", "a"].map(|run| json!({ "run": run }));
    assert_eq!(store.history(&id).unwrap(), expected);
}

pub fn history_keeps_the_latest_hundred_of_a_kind(open: Open) {
    let store = open();
    let id = add_sandbox(&store, ACME, &server()).id;
    store
        .add_to_history(&id, "python", "rare", &json!({}))
        .unwrap();
    for number in 1..=102 {
        let added = store.add_to_history(
            &id,
            "shell",
            &format!("run_{number}"),
            &json!({ "n": number }),
        );
        assert_eq!(added.unwrap(), Some(number));
    }
    let history = store.history(&id).unwrap();
    assert_eq!(history.len(), 101);
    assert_eq!(history[99..], [json!({ "n": 3 }), json!({})]);
}

pub fn an_entry_is_amended_only_through_its_own_sandbox(open: Open) {
    let store = open();
    let own = add_sandbox(&store, ACME, &server()).id;
    let foreign = add_sandbox(&store, OTHER, &server()).id;
    store
        .add_to_history(
            &own,
            "shell",
            "run_1",
            &json!({ "code": "ls", "tag": "old" }),
        )
        .unwrap();
    store
        .amend_history(&own, "run_1", &json!({ "tag": null, "note": "new" }))
        .unwrap();
    store
        .amend_history(&foreign, "run_1", &json!({ "code": "changed" }))
        .unwrap();
    assert_eq!(
        store.history(&own).unwrap(),
        [json!({ "code": "ls", "note": "new" })]
    );
    assert!(store.history(&foreign).unwrap().is_empty());
}

pub fn history_goes_with_its_sandbox(open: Open) {
    let store = open();
    let owner = server();
    let id = add_sandbox(&store, ACME, &owner).id;
    store
        .add_to_history(&id, "shell", "run_1", &json!({}))
        .unwrap();
    store
        .set_sandbox_state(&id, &owner, SandboxState::Removed, None)
        .unwrap();
    assert_eq!(
        store
            .add_to_history(&id, "shell", "run_2", &json!({}))
            .unwrap(),
        None
    );
    assert!(store.history(&id).unwrap().is_empty());
}
