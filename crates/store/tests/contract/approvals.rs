use std::time::Duration;

use serde_json::json;
use shutfast_api::{Code, HumanDuration, Time};
use shutfast_policy::ApprovalStatus::{Approved, Denied, Expired, Pending, Voided, Withdrawn};
use shutfast_store::{Approval, ApprovalFilter};

use crate::samples::{ACME, OTHER, Open, add_approval, approval, code_of, events};

pub fn an_approval_is_found_by_its_id_or_its_runs(open: Open) {
    let store = open();
    let added = add_approval(&store, ACME);
    for id in [&added.id, &added.run] {
        let found = store.approval(id, None).unwrap();
        assert_eq!(json!(found), json!(added));
        assert_eq!(found.binding, added.binding);
    }
    assert_eq!(code_of(store.approval("apr_absent", None)), Code::NotFound);
}

pub fn an_approval_starts_its_run_once_and_only_when_approved(open: Open) {
    let store = open();
    let added = add_approval(&store, ACME);
    let start = || {
        store
            .start_approved_run(&added.id, ACME, &json!({}))
            .unwrap()
    };
    assert!(!start());
    let decided = store
        .decide(&added.id, Approved, Some("tok_boss"), Some(" fine "))
        .unwrap();
    assert_eq!(decided.decided_by.as_deref(), Some("tok_boss"));
    assert_eq!(decided.note.as_deref(), Some("fine"));
    assert_eq!(
        code_of(store.decide(&added.id, Denied, None, None)),
        Code::Conflict
    );
    assert_eq!(store.unsettled_approvals().unwrap().len(), 1);
    assert!(start());
    assert!(!start());
    assert!(store.unsettled_approvals().unwrap().is_empty());
    assert_eq!(
        events(&store),
        ["approval_requested", "approval_approved", "run_started"]
    );
}

pub fn the_token_that_asked_cannot_approve(open: Open) {
    let store = open();
    let added = add_approval(&store, ACME);
    assert_eq!(
        code_of(store.decide(&added.id, Approved, ACME.token, None)),
        Code::Denied
    );
    assert_eq!(store.approval(&added.id, None).unwrap().status, Pending);
}

pub fn any_other_decision_ends_the_run_for_good(open: Open) {
    let store = open();
    for status in [Denied, Expired, Voided, Withdrawn] {
        let added = add_approval(&store, ACME);
        store
            .decide(&added.id, status, None, Some("not today"))
            .unwrap();
        let error = store.run_answer(&added.run, "acme").err().unwrap();
        assert_eq!(error.code, Code::Denied);
        assert!(error.message.contains("not today"));
        assert_eq!(
            code_of(store.decide(&added.id, Approved, None, None)),
            Code::Conflict
        );
    }
}

pub fn an_approved_run_can_be_voided_until_it_starts(open: Open) {
    let store = open();
    let added = add_approval(&store, ACME);
    store.decide(&added.id, Approved, None, None).unwrap();
    store.decide(&added.id, Voided, None, None).unwrap();
    assert!(
        !store
            .start_approved_run(&added.id, ACME, &json!({}))
            .unwrap()
    );
}

pub fn an_overdue_approval_is_expired_before_anyone_marks_it(open: Open) {
    let store = open();
    let overdue = Approval {
        expires_at: Time(1),
        ..approval(ACME)
    };
    store.add_approval(&overdue, 1).unwrap();
    let count = |status| {
        let filter = ApprovalFilter {
            status: Some(status),
            ..ApprovalFilter::default()
        };
        store.approvals(filter).unwrap().len()
    };
    assert_eq!(count(Pending), 0);
    assert_eq!(count(Expired), 1);
    assert_eq!(
        code_of(store.decide(&overdue.id, Approved, None, None)),
        Code::Conflict
    );
}

pub fn the_quota_counts_a_tenants_unsettled_approvals(open: Open) {
    let store = open();
    let first = add_approval(&store, ACME);
    assert!(!store.add_approval(&approval(ACME), 1).unwrap());
    assert!(store.add_approval(&approval(OTHER), 1).unwrap());
    store.decide(&first.id, Denied, None, None).unwrap();
    assert!(store.add_approval(&approval(ACME), 1).unwrap());
}

pub fn a_large_request_is_not_listed_and_goes_once_settled(open: Open) {
    let store = open();
    let small = add_approval(&store, ACME);
    let large = Approval {
        request: Some(json!({ "code": "x".repeat(100_000) })),
        ..approval(ACME)
    };
    store.add_approval(&large, 2).unwrap();
    let requests = |with_requests| -> Vec<_> {
        let listed = store.approvals(ApprovalFilter {
            with_requests,
            ..ApprovalFilter::default()
        });
        listed
            .unwrap()
            .into_iter()
            .map(|each| each.request)
            .collect()
    };
    assert_eq!(requests(true), [small.request, None]);
    assert_eq!(requests(false), [None, None]);
    assert_eq!(
        store.approval(&large.id, None).unwrap().request,
        large.request
    );
    store.decide(&large.id, Denied, None, None).unwrap();
    assert_eq!(store.approval(&large.id, None).unwrap().request, None);
}

pub fn only_settled_approvals_expire(open: Open) {
    let store = open();
    let [settled, waiting] = [(); 2].map(|()| Approval {
        created_at: Time(1),
        ..approval(ACME)
    });
    store.add_approval(&settled, 2).unwrap();
    store.add_approval(&waiting, 2).unwrap();
    store.decide(&settled.id, Denied, None, None).unwrap();
    store
        .expire_runs(HumanDuration(Duration::ZERO), 1 << 30)
        .unwrap();
    assert_eq!(code_of(store.approval(&settled.id, None)), Code::NotFound);
    assert_eq!(store.approval(&waiting.id, None).unwrap().status, Pending);
}
