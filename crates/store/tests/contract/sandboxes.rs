use serde_json::{Value, json};
use shutfast_api::{Code, Time};
use shutfast_store::SandboxState::{Paused, Removed, Running, Starting, Stopped};
use shutfast_store::{AuditEvent, SandboxExpiry, StopReason};

use crate::samples::{ACME, Open, add_sandbox, code_of, events, lifetime, server, stored_sandbox};

fn event(name: &'static str) -> Option<AuditEvent<'static>> {
    Some(AuditEvent {
        name,
        actor: ACME,
        details: Value::Null,
    })
}

pub fn a_new_sandbox_is_running_and_has_its_owner(open: Open) {
    let store = open();
    let owner = server();
    let added = add_sandbox(&store, ACME, &owner);
    let stored = stored_sandbox(&store, &added.id);
    assert_eq!(stored.state, Running);
    assert_eq!(stored.owner, Some(owner));
    assert_eq!(stored.lifetime, lifetime());
    assert_eq!(stored.record.tenant, added.tenant);
    assert_eq!(stored.record.profile, added.profile);
    assert_eq!(stored.record.limits, added.limits);
    assert_eq!(stored.record.created, added.created);
    assert_eq!(json!(stored.record.label), json!(added.label));
    assert_eq!(events(&store), ["sandbox_created"]);
}

pub fn every_state_and_stop_reason_is_kept(open: Open) {
    let store = open();
    let owner = server();
    let id = add_sandbox(&store, ACME, &owner).id;
    let bystander = add_sandbox(&store, ACME, &owner).id;
    let stops = StopReason::ALL.iter().map(|reason| Stopped(*reason));
    for state in stops.chain([Starting, Running, Paused]) {
        store.set_sandbox_state(&id, &owner, state, None).unwrap();
        assert_eq!(stored_sandbox(&store, &id).state, state);
    }
    assert_eq!(stored_sandbox(&store, &bystander).state, Running);
    assert_eq!(events(&store), ["sandbox_created"; 2]);
}

pub fn a_removed_sandbox_cannot_come_back(open: Open) {
    let store = open();
    let owner = server();
    let id = add_sandbox(&store, ACME, &owner).id;
    store
        .set_sandbox_state(&id, &owner, Removed, event("sandbox_removed"))
        .unwrap();
    let revived = store.set_sandbox_state(&id, &owner, Running, event("sandbox_rebuilt"));
    assert_eq!(code_of(revived), Code::Conflict);
    store.set_sandbox_state(&id, &owner, Removed, None).unwrap();
    assert!(store.sandboxes().unwrap().is_empty());
    assert_eq!(events(&store), ["sandbox_created", "sandbox_removed"]);
}

fn extension() -> shutfast_store::AuditEvent<'static> {
    shutfast_store::AuditEvent {
        name: "sandbox_extended",
        actor: ACME,
        details: serde_json::json!({}),
    }
}

pub fn a_lifetime_is_changed_and_audited(open: Open) {
    let store = open();
    let owner = server();
    let id = add_sandbox(&store, ACME, &owner).id;
    let longer = SandboxExpiry {
        expires: Time(9_000),
        paused_with: Some(lifetime().idle),
        ..lifetime()
    };
    store
        .set_lifetime(&id, &owner, longer, extension())
        .unwrap();
    assert_eq!(stored_sandbox(&store, &id).lifetime, longer);
    assert_eq!(events(&store), ["sandbox_created", "sandbox_extended"]);
}

pub fn a_takeover_stops_what_other_servers_left(open: Open) {
    let store = open();
    let earlier = server();
    let later = server();
    let left = [Starting, Running, Paused, Stopped(StopReason::Idle)].map(|state| {
        let id = add_sandbox(&store, ACME, &earlier).id;
        store.set_sandbox_state(&id, &earlier, state, None).unwrap();
        id
    });
    let own = add_sandbox(&store, ACME, &later).id;
    store.take_over_sandboxes(&later).unwrap();
    for id in &left {
        let stored = stored_sandbox(&store, id);
        assert_eq!(stored.state, Stopped(StopReason::ServerRestarted));
        assert_eq!(stored.owner.as_ref(), Some(&later));
    }
    assert_eq!(stored_sandbox(&store, &own).state, Running);
}

pub fn only_its_owner_changes_a_sandbox(open: Open) {
    let store = open();
    let earlier = server();
    let id = add_sandbox(&store, ACME, &earlier).id;
    store.take_over_sandboxes(&server()).unwrap();
    for state in [Running, Removed] {
        let changed = store.set_sandbox_state(&id, &earlier, state, event("refused"));
        assert_eq!(code_of(changed), Code::Conflict);
    }
    assert_eq!(
        code_of(store.set_lifetime(&id, &earlier, lifetime(), extension())),
        Code::Conflict
    );
    assert_eq!(
        stored_sandbox(&store, &id).state,
        Stopped(StopReason::ServerRestarted)
    );
    assert_eq!(events(&store), ["sandbox_created"]);
}
