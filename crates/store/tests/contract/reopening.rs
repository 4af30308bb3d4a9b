use serde_json::json;
use shutfast_policy::Role;
use shutfast_store::SandboxState;

use crate::samples::{
    ACME, Open, add_approval, add_sandbox, finished_run, is_intact, server, snapshot,
    stored_result, stored_sandbox,
};

pub fn one_of_everything_is_there_after_reopening(open: Open) {
    let store = open();
    let owner = server();
    let secret = store.create_token("acme", Role::Run, None, None).unwrap();
    let small = finished_run(&store, ACME, "small");
    let large = finished_run(&store, ACME, &"x".repeat(100_000));
    let approval = add_approval(&store, ACME);
    let sandbox = add_sandbox(&store, ACME, &owner).id;
    store
        .set_sandbox_state(&sandbox, &owner, SandboxState::Paused, None)
        .unwrap();
    store
        .add_to_history(&sandbox, "shell", &small.id, &json!({}))
        .unwrap();
    store.add_snapshot(&snapshot(&sandbox), 1, ACME).unwrap();
    let head = store.audit_head().unwrap();
    store.checkpoint().unwrap();
    drop(store);

    let store = open();
    store.check_integrity().unwrap();
    assert!(store.find_token(&secret).unwrap().unwrap().is_valid());
    assert_eq!(stored_result(&store, &small.id, "acme"), Some(small));
    assert_eq!(stored_result(&store, &large.id, "acme"), Some(large));
    assert_eq!(
        json!(store.approval(&approval.id, None).unwrap()),
        json!(approval)
    );
    assert_eq!(stored_sandbox(&store, &sandbox).state, SandboxState::Paused);
    assert_eq!(stored_sandbox(&store, &sandbox).owner, Some(owner));
    assert_eq!(store.history(&sandbox).unwrap().len(), 1);
    assert_eq!(store.snapshots("acme").unwrap().len(), 1);
    assert_eq!(store.audit_head().unwrap(), head);
    store.record("later", ACME, &json!({})).unwrap();
    assert!(is_intact(&store));
    assert!(store.unreadable_rows().is_empty());
}
