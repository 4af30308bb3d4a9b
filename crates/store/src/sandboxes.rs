//! Lasting sandboxes and snapshots: enough to find their files and rebuild them after a restart.

use std::collections::HashSet;
use std::time::Duration;

use rusqlite::{OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_api::{Error, HumanDuration, Time};
use shutfast_policy::LimitChanges;
use utoipa::ToSchema;

use crate::audit::{Actor, append};
use crate::rows::Table;
use crate::{Flush, Store, damaged};

const SELECT_SANDBOXES: &str = "SELECT id, tenant, profile, limits, created, expires, idle_ms, label, rowid AS row FROM sandboxes";
const SELECT_SNAPSHOTS: &str = "SELECT id, sandbox, bytes, created, rowid AS row FROM snapshots";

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lifetime {
    pub expires: Time,
    /// How long its processes run on while it is unused.
    pub idle: HumanDuration,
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

fn read_sandbox(row: &Row) -> rusqlite::Result<(SandboxRecord, Lifetime)> {
    let record = SandboxRecord {
        id: row.get("id")?,
        tenant: row.get("tenant")?,
        profile: row.get("profile")?,
        limits: serde_json::from_str(&row.get::<_, String>("limits")?).map_err(damaged)?,
        created: Time(row.get("created")?),
        label: serde_json::from_str(&row.get::<_, String>("label")?).map_err(damaged)?,
    };
    let idle_ms = row.get::<_, i64>("idle_ms")?.try_into().map_err(damaged)?;
    let lifetime = Lifetime {
        expires: Time(row.get("expires")?),
        idle: HumanDuration(Duration::from_millis(idle_ms)),
    };
    Ok((record, lifetime))
}

fn read_snapshot(row: &Row) -> rusqlite::Result<Snapshot> {
    Ok(Snapshot {
        id: row.get("id")?,
        sandbox: row.get("sandbox")?,
        size: row.get::<_, i64>("bytes")?.try_into().map_err(damaged)?,
        created_at: Time(row.get("created")?),
    })
}

impl Store {
    pub fn add_sandbox(
        &self,
        record: &SandboxRecord,
        lifetime: Lifetime,
        actor: Actor,
        details: &Value,
    ) -> Result<(), Error> {
        let SandboxRecord {
            id,
            tenant,
            profile,
            limits,
            created,
            label,
        } = record;
        let (limits, label) = (json!(limits).to_string(), json!(label).to_string());
        let (expires, idle) = lifetime.columns();
        self.write(Flush::AtCheckpoint, |transaction| {
            let mut insert = transaction
                .prepare_cached("INSERT INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
            insert.execute(params![
                id, tenant, profile, limits, created.0, expires, idle, label
            ])?;
            append(transaction, "sandbox_created", actor, details)
        })
    }

    pub fn set_lifetime(&self, id: &str, lifetime: Lifetime, actor: Actor) -> Result<(), Error> {
        let (expires, idle) = lifetime.columns();
        let details =
            json!({ "sandbox": id, "expires_at": lifetime.expires, "idle": lifetime.idle });
        // If a power cut lost this, the workspace would be removed before the time that was promised.
        self.write(Flush::Now, |transaction| {
            let update = "UPDATE sandboxes SET expires = ?, idle_ms = ? WHERE id = ?";
            transaction.execute(update, params![expires, idle, id])?;
            append(transaction, "sandbox_extended", actor, &details)
        })
    }

    pub fn remove_sandbox(&self, id: &str, actor: Actor, reason: &str) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
            transaction.execute("DELETE FROM history WHERE sandbox = ?", [id])?;
            append(
                transaction,
                "sandbox_removed",
                actor,
                &json!({ "sandbox": id, "reason": reason }),
            )
        })
    }

    /// Those whose rows can be read.
    pub fn sandboxes(&self) -> Result<Vec<(SandboxRecord, Lifetime)>, Error> {
        self.read(|reader| {
            self.decode_all(
                Table::Sandboxes,
                reader.prepare(SELECT_SANDBOXES)?.query([])?,
                read_sandbox,
            )
        })
    }

    /// Fails if the tenant has this sandbox, and [`Self::sandboxes`] had to leave it out.
    pub fn check_sandbox_readable(&self, id: &str, tenant: &str) -> Result<(), Error> {
        if self.unreadable.rowids(Table::Sandboxes).is_empty() {
            return Ok(());
        }
        let query = format!("{SELECT_SANDBOXES} WHERE id = ? AND tenant = ?");
        let read = |row: &Row| self.decode(Table::Sandboxes, row, read_sandbox);
        self.read(|reader| reader.query_row(&query, [id, tenant], read).optional())?;
        Ok(())
    }

    /// The id of every sandbox and snapshot, whether or not the rest of its row can be read.
    /// `None` if an id is itself unreadable, since any file could then be that row's.
    pub fn ids_with_files(&self) -> Result<Option<HashSet<String>>, Error> {
        let query = "SELECT id FROM sandboxes UNION ALL SELECT id FROM snapshots";
        self.read(|reader| {
            reader
                .prepare(query)?
                .query_map([], |row| Ok(row.get(0).ok()))?
                .collect()
        })
    }

    /// False if the actor's tenant already has `most`.
    pub fn add_snapshot(
        &self,
        snapshot: &Snapshot,
        most: u32,
        actor: Actor,
    ) -> Result<bool, Error> {
        let Snapshot {
            id,
            sandbox,
            size,
            created_at,
        } = snapshot;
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
    pub fn remove_snapshot(&self, id: &str, actor: Actor) -> Result<bool, Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            let found = transaction.execute(
                "DELETE FROM snapshots WHERE id = ? AND tenant = ?",
                params![id, actor.tenant],
            )? > 0;
            if found {
                append(
                    transaction,
                    "snapshot_removed",
                    actor,
                    &json!({ "snapshot": id }),
                )?;
            }
            Ok(found)
        })
    }

    /// Those whose rows can be read.
    pub fn snapshots(&self, tenant: &str) -> Result<Vec<Snapshot>, Error> {
        let query = format!("{SELECT_SNAPSHOTS} WHERE tenant = ? ORDER BY rowid");
        self.read(|reader| {
            self.decode_all(
                Table::Snapshots,
                reader.prepare_cached(&query)?.query([tenant])?,
                read_snapshot,
            )
        })
    }

    pub fn snapshot(&self, id: &str, tenant: &str) -> Result<Option<Snapshot>, Error> {
        let query = format!("{SELECT_SNAPSHOTS} WHERE id = ? AND tenant = ?");
        let read = |row: &Row| self.decode(Table::Snapshots, row, read_snapshot);
        self.read(|reader| {
            reader
                .prepare_cached(&query)?
                .query_row([id, tenant], read)
                .optional()
        })
    }
}
