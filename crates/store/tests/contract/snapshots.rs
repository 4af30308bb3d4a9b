use std::collections::HashSet;

use serde_json::json;
use shutfast_store::SandboxState;

use crate::samples::{ACME, OTHER, Open, add_sandbox, events, server, snapshot};

pub fn snapshots_are_listed_oldest_first_and_removed_once(open: Open) {
    let store = open();
    let added = [(); 3].map(|()| snapshot("sbx_1"));
    for each in &added {
        assert!(store.add_snapshot(each, 3, ACME).unwrap());
    }
    assert_eq!(json!(store.snapshots("acme").unwrap()), json!(added));
    assert!(store.remove_snapshot(&added[0].id, ACME).unwrap());
    assert!(!store.remove_snapshot(&added[0].id, ACME).unwrap());
    assert!(store.snapshot(&added[0].id, "acme").unwrap().is_none());
    assert_eq!(
        events(&store)[2..],
        ["snapshot_created", "snapshot_removed"]
    );
}

pub fn the_quota_counts_a_tenants_own_snapshots(open: Open) {
    let store = open();
    let added =
        [ACME, ACME, OTHER].map(|actor| store.add_snapshot(&snapshot("sbx_1"), 1, actor).unwrap());
    assert_eq!(added, [true, false, true]);
    assert_eq!(events(&store).len(), 2);
}

pub fn a_snapshot_outlives_its_sandbox(open: Open) {
    let store = open();
    let owner = server();
    let kept = add_sandbox(&store, OTHER, &owner).id;
    let removed = add_sandbox(&store, ACME, &owner).id;
    let taken = snapshot(&removed);
    store.add_snapshot(&taken, 1, ACME).unwrap();
    store
        .set_sandbox_state(&removed, &owner, SandboxState::Removed, None)
        .unwrap();
    assert_eq!(
        store.snapshot(&taken.id, "acme").unwrap().unwrap().sandbox,
        removed
    );
    assert_eq!(store.ids_with_files().unwrap(), Some(HashSet::from([kept])));
    let parts = taken.files.parts().cloned().collect();
    assert_eq!(store.parts_in_use().unwrap(), Some(parts));
}
