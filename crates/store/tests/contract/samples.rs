//! Records to put in a store, and short ways to read them back.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use shutfast_api::{Code, Error, HumanDuration, RunResult, Time};
use shutfast_policy::{ApprovalStatus, Limits};
use shutfast_store::{
    Actor, Approval, AuditEntry, AuditFilter, AuditVerdict, Label, SandboxExpiry, SandboxRecord,
    ServerId, Snapshot, Store, StoredSandbox, new_id,
};

/// Opens one database, which is empty at first. Each call connects to it anew, as another process would.
pub type Open<'a> = &'a (dyn Fn() -> Store + Sync);

pub const HOUR: HumanDuration = HumanDuration(Duration::from_secs(3600));
pub const ACME: Actor = Actor {
    tenant: Some("acme"),
    token: Some("tok_acme"),
};
pub const OTHER: Actor = Actor {
    tenant: Some("other"),
    token: Some("tok_other"),
};

fn tenant_of(actor: Actor) -> String {
    actor.tenant.unwrap().into()
}

fn enforcement() -> Value {
    json!({
        "backend": "native", "isolation": "full", "waived": [], "caveats": [], "policy_digest": "d",
        "guarantees": {}, "features": [], "grants": { "read": [], "write": [] },
    })
}

pub fn start_run(store: &Store, actor: Actor) -> String {
    let id = new_id("run").unwrap();
    let details = json!({ "run": id, "source": "coder" });
    store
        .start_run(&id, Some("sbx_1"), actor, &details, None, false)
        .unwrap();
    id
}

pub fn result(id: &str, stdout: &str) -> RunResult {
    let fields = json!({
        "id": id, "outcome": "exited", "exit_code": 3, "stdout": stdout, "stderr": "", "truncated": false,
        "duration_ms": 1, "usage": { "cpu_ms": 1, "peak_memory_bytes": 1 }, "results": [],
        "state_lost": false, "notes": [], "enforcement": enforcement(),
    });
    serde_json::from_value(fields).unwrap()
}

pub fn finished_run(store: &Store, actor: Actor, stdout: &str) -> RunResult {
    let result = result(&start_run(store, actor), stdout);
    store.finish_run(&result, actor).unwrap();
    result
}

pub fn stored_result(store: &Store, id: &str, tenant: &str) -> Option<RunResult> {
    let answer = store.run_answer(id, tenant).unwrap()?;
    Some(answer.into_result().unwrap())
}

pub fn approval(actor: Actor) -> Approval {
    let question = json!({
        "reason": "a rule asks", "findings": [], "outline": [], "profile": "default",
        "limits": Limits::default(), "enforcement": enforcement(), "policy_digest": "p", "request_digest": "r",
    });
    Approval {
        id: new_id("apr").unwrap(),
        run: new_id("run").unwrap(),
        status: ApprovalStatus::Pending,
        tenant: tenant_of(actor),
        asked_by: actor.token.unwrap().into(),
        created_at: Time::now(),
        expires_at: Time::now().plus(HOUR),
        decided_at: None,
        decided_by: None,
        note: None,
        question: serde_json::from_value(question).unwrap(),
        request: Some(json!({ "command": ["true"] })),
        binding: "binding".into(),
        settled: false,
    }
}

pub fn add_approval(store: &Store, actor: Actor) -> Approval {
    let approval = approval(actor);
    assert!(store.add_approval(&approval, 100).unwrap());
    approval
}

pub fn lifetime() -> SandboxExpiry {
    SandboxExpiry {
        expires: Time(2_000),
        idle: HOUR,
        on_expiry: shutfast_store::ExpiryAction::Pause,
        resume_on_use: true,
        paused_with: None,
    }
}

pub fn server() -> ServerId {
    ServerId::random().unwrap()
}

pub fn add_sandbox(store: &Store, actor: Actor, owner: &ServerId) -> SandboxRecord {
    let record = SandboxRecord {
        id: new_id("sbx").unwrap(),
        tenant: tenant_of(actor),
        profile: "default".into(),
        limits: serde_json::from_value(json!({ "pids": 50 })).unwrap(),
        created: Time(1_000),
        label: Some(Label {
            protocol: "mcp".into(),
            name: "é".into(),
            details: json!({ "a": 1 }),
        }),
        image: Some(shutfast_store::PinnedImage {
            name: "docker.io/library/python:3".into(),
            backend: shutfast_api::BackendName::Native,
        }),
    };
    let details = json!({ "sandbox": record.id });
    let stored = StoredSandbox {
        record: record.clone(),
        lifetime: lifetime(),
        state: shutfast_store::SandboxState::Running,
        files: Default::default(),
        network: Default::default(),
        owner: Some(owner.clone()),
    };
    store.add_sandboxes(&[(stored, details)], actor).unwrap();
    record
}

pub fn stored_sandbox(store: &Store, id: &str) -> StoredSandbox {
    let all = store.sandboxes().unwrap();
    all.into_iter()
        .find(|stored| stored.record.id == id)
        .unwrap()
}

pub fn snapshot(sandbox: &str) -> Snapshot {
    Snapshot {
        id: new_id("snap").unwrap(),
        sandbox: sandbox.into(),
        size: 5 << 30,
        format: shutfast_store::SnapshotFormat::Archive,
        files: shutfast_store::SnapshotFiles {
            archive: Some("snap_archive".into()),
            ..Default::default()
        },
        created_at: Time(1_000),
        label: None,
    }
}

pub fn everything() -> AuditFilter {
    AuditFilter {
        limit: 1000,
        ..AuditFilter::default()
    }
}

pub fn entries(store: &Store) -> Vec<AuditEntry> {
    store.audit(&everything()).unwrap()
}

pub fn events(store: &Store) -> Vec<String> {
    entries(store)
        .into_iter()
        .map(|entry| entry.event)
        .collect()
}

pub fn is_intact(store: &Store) -> bool {
    matches!(store.verify_audit(None).unwrap(), AuditVerdict::Intact(_))
}

#[track_caller]
pub fn code_of<T>(result: Result<T, Error>) -> Code {
    result.err().expect("the call should have failed").code
}

pub const RACERS: usize = 4;

/// Runs `attempt` on several threads at once, each with its own connection, and counts the successes.
pub fn race(open: Open, attempt: impl Fn(&Store) -> bool + Sync) -> usize {
    let all_ready = Barrier::new(RACERS);
    let stores: Vec<_> = (0..RACERS).map(|_| open()).collect();
    thread::scope(|scope| {
        let racers: Vec<_> = stores
            .iter()
            .map(|store| {
                scope.spawn(|| {
                    all_ready.wait();
                    attempt(store)
                })
            })
            .collect();
        racers
            .into_iter()
            .map(|racer| usize::from(racer.join().unwrap()))
            .sum()
    })
}
