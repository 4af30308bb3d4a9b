use shutfast_api::Code;
use shutfast_store::{ApprovalFilter, RunFilter};

use crate::samples::{
    ACME, OTHER, Open, add_approval, code_of, finished_run, snapshot, stored_result,
};

pub fn a_run_is_hidden_from_other_tenants(open: Open) {
    let store = open();
    for stdout in ["small".to_owned(), "x".repeat(100_000)] {
        let id = finished_run(&store, ACME, &stdout).id;
        assert!(stored_result(&store, &id, "other").is_none());
        assert!(store.run(&id, Some("other")).unwrap().is_none());
    }
    for (tenant, count) in [("other", 0), ("acme", 2)] {
        let filter = RunFilter {
            tenant: Some(tenant.into()),
            ..RunFilter::default()
        };
        assert_eq!(store.runs(&filter, 10).unwrap().runs.len(), count);
    }
}

pub fn an_approval_is_hidden_from_other_tenants(open: Open) {
    let store = open();
    let added = add_approval(&store, ACME);
    assert_eq!(
        code_of(store.approval(&added.id, Some("other"))),
        Code::NotFound
    );
    assert_eq!(
        code_of(store.approval(&added.run, Some("other"))),
        Code::NotFound
    );
    assert!(
        store
            .unsettled_approval(&added.run, "other")
            .unwrap()
            .is_none()
    );
    assert!(
        store
            .unsettled_approval(&added.run, "acme")
            .unwrap()
            .is_some()
    );
    let filter = ApprovalFilter {
        tenant: Some("other"),
        ..ApprovalFilter::default()
    };
    assert!(store.approvals(filter).unwrap().is_empty());
}

pub fn a_snapshot_is_hidden_from_other_tenants(open: Open) {
    let store = open();
    let added = snapshot("sbx_1");
    store.add_snapshot(&added, 1, ACME).unwrap();
    assert!(store.snapshot(&added.id, "other").unwrap().is_none());
    assert!(store.snapshots("other").unwrap().is_empty());
    assert!(!store.remove_snapshot(&added.id, OTHER).unwrap());
    assert!(store.snapshot(&added.id, "acme").unwrap().is_some());
}
