//! Lasting sandboxes and snapshots: enough to find their files and rebuild them after a restart.

use std::time::Duration;

use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_policy::{LimitChanges, Refusal, Span, Time};
use utoipa::ToSchema;

use crate::audit::{Actor, append};
use crate::{Flush, Store, damaged};

#[derive(Clone, Debug)]
pub struct SandboxRecord {
    pub id: String,
    pub tenant: String,
    pub profile: String,
    pub limits: LimitChanges,
    pub created: Time,
    pub label: Option<Label>,
}

/// What a borrowed protocol knows a sandbox by.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    pub protocol: String,
    /// Unique within its tenant and protocol.
    pub name: String,
    /// Whatever else the protocol must remember.
    pub details: Value,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub expires: Time,
    /// How long it lives unused.
    pub idle: Span,
}

impl Lifetime {
    fn columns(self) -> (i64, i64) {
        (self.expires.0, self.idle.0.as_millis() as i64)
    }
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    /// The sandbox that it was taken from, which may be gone.
    pub sandbox: String,
    pub size: u64,
    pub created_at: Time,
}

impl Store {
    pub fn add_sandbox(
        &self,
        record: &SandboxRecord,
        lifetime: Lifetime,
        actor: Actor,
        details: &Value,
    ) -> Result<(), Refusal> {
        let SandboxRecord { id, tenant, profile, limits, created, label } = record;
        let (limits, label) = (json!(limits).to_string(), json!(label).to_string());
        let (expires, idle) = lifetime.columns();
        self.write(Flush::AtCheckpoint, |transaction| {
            let mut insert =
                transaction.prepare_cached("INSERT INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
            insert.execute(params![id, tenant, profile, limits, created.0, expires, idle, label])?;
            append(transaction, "sandbox_created", actor, details)
        })
    }

    pub fn set_lifetime(&self, id: &str, lifetime: Lifetime, actor: Actor) -> Result<(), Refusal> {
        let (expires, idle) = lifetime.columns();
        let details = json!({ "sandbox": id, "expires_at": lifetime.expires, "idle": lifetime.idle });
        self.write(Flush::AtCheckpoint, |transaction| {
            let update = "UPDATE sandboxes SET expires = ?, idle_ms = ? WHERE id = ?";
            transaction.execute(update, params![expires, idle, id])?;
            append(transaction, "sandbox_extended", actor, &details)
        })
    }

    pub fn remove_sandbox(&self, id: &str, actor: Actor, reason: &str) -> Result<(), Refusal> {
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
            transaction.execute("DELETE FROM history WHERE sandbox = ?", [id])?;
            append(transaction, "sandbox_removed", actor, &json!({ "sandbox": id, "reason": reason }))
        })
    }

    pub fn sandboxes(&self) -> Result<Vec<(SandboxRecord, Lifetime)>, Refusal> {
        let record = |row: &Row| {
            let (id, tenant, profile, limits, created, expires, idle, label): (
                _,
                _,
                _,
                String,
                _,
                _,
                i64,
                String,
            ) = row.try_into()?;
            let limits = serde_json::from_str(&limits).map_err(damaged)?;
            let label = serde_json::from_str(&label).map_err(damaged)?;
            Ok((
                SandboxRecord { id, tenant, profile, limits, created: Time(created), label },
                Lifetime { expires: Time(expires), idle: Span(Duration::from_millis(idle as u64)) },
            ))
        };
        let query = "SELECT id, tenant, profile, limits, created, expires, idle_ms, label FROM sandboxes";
        self.read(|reader| reader.prepare(query)?.query_map([], record)?.collect())
    }

    /// False if the actor's tenant already has `most`.
    pub fn add_snapshot(&self, snapshot: &Snapshot, most: u32, actor: Actor) -> Result<bool, Refusal> {
        let Snapshot { id, sandbox, size, created_at } = snapshot;
        self.write(Flush::Now, |transaction| {
            let insert = "INSERT INTO snapshots SELECT ?1, ?2, ?3, ?4, ?5 WHERE (SELECT count(*) FROM snapshots WHERE tenant = ?2) < ?6";
            let added = transaction.execute(insert, params![id, actor.tenant, sandbox, *size as i64, created_at.0, most])? > 0;
            if added {
                append(transaction, "snapshot_created", actor, &json!({ "snapshot": id, "sandbox": sandbox, "size": size }))?;
            }
            Ok(added)
        })
    }

    /// False if the actor's tenant has no such snapshot.
    pub fn remove_snapshot(&self, id: &str, actor: Actor) -> Result<bool, Refusal> {
        self.write(Flush::AtCheckpoint, |transaction| {
            let found = transaction
                .execute("DELETE FROM snapshots WHERE id = ? AND tenant = ?", params![id, actor.tenant])?
                > 0;
            if found {
                append(transaction, "snapshot_removed", actor, &json!({ "snapshot": id }))?;
            }
            Ok(found)
        })
    }

    /// One tenant's, or everyone's.
    pub fn snapshots(&self, tenant: Option<&str>) -> Result<Vec<Snapshot>, Refusal> {
        let snapshot = |row: &Row| {
            let (id, sandbox, bytes, created): (_, _, i64, _) = row.try_into()?;
            Ok(Snapshot { id, sandbox, size: bytes as u64, created_at: Time(created) })
        };
        let query = "SELECT id, sandbox, bytes, created FROM snapshots WHERE ?1 IS NULL OR tenant = ?1 ORDER BY rowid";
        self.read(|reader| reader.prepare_cached(query)?.query_map([tenant], snapshot)?.collect())
    }
}
