use std::collections::BTreeMap;

use serde_json::{Value, json};
use shutfast_policy::Setting;
use shutfast_store::{Actor, AuditEntry, AuditFilter, AuditHead, AuditVerdict, digest};

use crate::samples::{ACME, OTHER, Open, entries, events, everything};

fn numbers(entries: Vec<AuditEntry>) -> Vec<i64> {
    entries.iter().map(|entry| entry.seq).collect()
}

/// A head that an operator saved must mean the same in every store, so the formula is part of the contract.
pub fn each_hash_covers_its_entry_and_the_hash_before(open: Open) {
    let store = open();
    store
        .record("first", ACME, &json!({ "z": "é\u{0}", "a": 1.5 }))
        .unwrap();
    store
        .record("second", Actor::default(), &Value::Null)
        .unwrap();
    let mut previous = "0".repeat(64);
    for entry in entries(&store) {
        let details = entry.details.to_string();
        let covered = json!([
            previous,
            entry.seq,
            entry.time.0,
            entry.event,
            entry.tenant,
            entry.token,
            details
        ]);
        assert_eq!(entry.hash, digest(covered.to_string()));
        previous = entry.hash;
    }
    assert_eq!(
        store.audit_head().unwrap().to_string(),
        format!("2:{previous}")
    );
}

pub fn a_saved_head_must_still_be_in_the_log(open: Open) {
    let store = open();
    store.record("first", ACME, &Value::Null).unwrap();
    let saved = store.audit_head().unwrap();
    store.record("second", ACME, &Value::Null).unwrap();
    let verdict = store.verify_audit(Some(&saved)).unwrap();
    assert!(matches!(verdict, AuditVerdict::Intact(head) if head.entries() == 2));
    for seq in [1, 3] {
        let foreign: AuditHead = format!("{seq}:{}", "a".repeat(64)).parse().unwrap();
        assert!(matches!(
            store.verify_audit(Some(&foreign)).unwrap(),
            AuditVerdict::Broken(_)
        ));
    }
}

pub fn the_log_is_paged_and_filtered(open: Open) {
    let store = open();
    for (event, actor) in [("a", ACME), ("b", OTHER), ("a", OTHER), ("b", ACME)] {
        store.record(event, actor, &Value::Null).unwrap();
    }
    let page = AuditFilter {
        after: 1,
        limit: 2,
        ..everything()
    };
    assert_eq!(numbers(store.audit(&page).unwrap()), [2, 3]);
    let older = AuditFilter {
        after: 4,
        limit: 2,
        ..everything()
    };
    assert_eq!(numbers(store.audit_backwards(&older).unwrap()), [3, 2]);
    let by_tenant = AuditFilter {
        tenant: Some("acme".into()),
        ..everything()
    };
    assert_eq!(numbers(store.audit(&by_tenant).unwrap()), [1, 4]);
    let by_both = AuditFilter {
        event: Some("b".into()),
        ..by_tenant
    };
    assert_eq!(numbers(store.audit(&by_both).unwrap()), [4]);
}

pub fn a_trial_write_leaves_no_entry(open: Open) {
    let store = open();
    store.check_writable().unwrap();
    assert!(!store.has_served().unwrap());
    store
        .record("server_started", Actor::default(), &Value::Null)
        .unwrap();
    assert!(store.has_served().unwrap());
    assert_eq!(numbers(entries(&store)), [1]);
}

pub fn config_changes_are_audited_without_their_secrets(open: Open) {
    let store = open();
    let record = |secret: &str, memory: Option<i64>| {
        let mut settings = BTreeMap::from([("key".to_owned(), Setting::Secret(secret.into()))]);
        if let Some(memory) = memory {
            settings.insert("memory".into(), Setting::Plain(json!(memory)));
        }
        store
            .record_config(&settings, "reload", Actor::default())
            .unwrap();
    };
    record("hunter2", Some(1));
    record("hunter2", Some(1));
    record("hunter3", None);
    assert_eq!(
        events(&store),
        ["config_changed", "config_unchanged", "config_changed"]
    );
    let changes = json!([
        { "key": "key", "old": "(secret)", "new": "(secret)" },
        { "key": "memory", "old": 1, "new": null },
    ]);
    assert_eq!(entries(&store)[2].details["changes"], changes);
    assert!(!json!(entries(&store)).to_string().contains("hunter"));
}
