//! Persistent sandboxes: what is needed to start one again, its state, and the server that owns it.

use std::collections::HashSet;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_api::{BackendName, Code, Error, HumanDuration, Time};
use shutfast_policy::{LimitChanges, NetworkNarrowing};

use crate::audit::{Actor, AuditEvent, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::ids::new_id;
use crate::rows::{Table, bad_value, json_column, optional_json_column, unsigned_column};
use crate::sandbox_state::{ExpiryAction, SandboxState, StopReason};
use crate::saved_files::SandboxOrigin;

const SELECT: &str = "SELECT id, tenant, profile, limits, created, expires, idle_ms, label, \
                      image, backend, state, stop_reason, files, owner, on_expiry, resume_on_use, \
                      paused_with_ms, network, rowid AS row FROM sandboxes";

/// What never changes about a sandbox.
#[derive(Clone, Debug)]
pub struct SandboxRecord {
    pub id: String,
    pub tenant: String,
    pub profile: String,
    /// The limits that its creator lowered.
    pub limits: LimitChanges,
    pub created: Time,
    pub label: Option<Label>,
    /// Absent if it has whatever root its profile has.
    pub image: Option<PinnedImage>,
}

/// The image that a sandbox keeps for life, and the back end that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct PinnedImage {
    pub name: String,
    pub backend: BackendName,
}

impl PinnedImage {
    fn read(row: &Row) -> rusqlite::Result<Option<Self>> {
        let Some(name) = row.get("image")? else {
            return Ok(None);
        };
        let backend: String = row.get("backend")?;
        let backend = backend.parse().map_err(bad_value)?;
        Ok(Some(Self { name, backend }))
    }
}

/// What a compatibility protocol knows a sandbox by.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    pub protocol: String,
    /// Unique within its tenant and protocol.
    pub name: String,
    /// Whatever else the protocol must remember.
    pub details: Value,
}

impl Label {
    /// The name that the protocol's clients expect the sandbox's user to have, if its details give one.
    pub fn account(&self) -> Option<&str> {
        self.details["account"].as_str()
    }
}

/// When a sandbox is removed, paused or stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SandboxExpiry {
    pub expires: Time,
    /// How long its processes run on while it is unused.
    pub idle: HumanDuration,
    /// A sandbox that is paused is removed at `expires`, whatever this says.
    pub on_expiry: ExpiryAction,
    pub resume_on_use: bool,
    /// Present while it is paused: the life that a resume gives back.
    pub paused_with: Option<HumanDuration>,
}

impl SandboxExpiry {
    /// The same, with a life of at least `ttl` from now or, if it is paused, from its resume.
    pub fn lasting_at_least(self, ttl: HumanDuration) -> Self {
        Self {
            expires: self.expires.max(Time::now().plus(ttl)),
            paused_with: self.paused_with.map(|left| left.max(ttl)),
            ..self
        }
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        let duration = |column| {
            unsigned_column(row, column).map(|ms| HumanDuration(Duration::from_millis(ms)))
        };
        let on_expiry: String = row.get("on_expiry")?;
        let paused_with: Option<i64> = row.get("paused_with_ms")?;
        Ok(Self {
            expires: Time(row.get("expires")?),
            idle: duration("idle_ms")?,
            on_expiry: on_expiry.parse().map_err(bad_value)?,
            resume_on_use: row.get("resume_on_use")?,
            paused_with: paused_with
                .map(|_| duration("paused_with_ms"))
                .transpose()?,
        })
    }

    fn paused_with_ms(self) -> Option<i64> {
        self.paused_with.map(|left| left.0.as_millis() as i64)
    }

    fn idle_ms(self) -> i64 {
        self.idle.0.as_millis() as i64
    }
}

/// Names one server process, from its start to its exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ServerId(String);

impl ServerId {
    pub fn random() -> Result<Self, Error> {
        new_id("srv").map(Self)
    }
}

/// All that the store holds of a sandbox.
#[derive(Clone, Debug)]
pub struct StoredSandbox {
    pub record: SandboxRecord,
    pub lifetime: SandboxExpiry,
    pub state: SandboxState,
    pub files: SandboxOrigin,
    pub network: NetworkNarrowing,
    /// The only server that may change it. A sandbox from schema 1 has none until it is taken over.
    pub owner: Option<ServerId>,
}

impl StoredSandbox {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let state: String = row.get("state")?;
        let stop_reason: Option<String> = row.get("stop_reason")?;
        let owner: Option<String> = row.get("owner")?;
        Ok(Self {
            record: SandboxRecord {
                id: row.get("id")?,
                tenant: row.get("tenant")?,
                profile: row.get("profile")?,
                limits: json_column(row, "limits")?,
                created: Time(row.get("created")?),
                label: json_column(row, "label")?,
                image: PinnedImage::read(row)?,
            },
            lifetime: SandboxExpiry::read(row)?,
            state: SandboxState::from_names(&state, stop_reason.as_deref()).map_err(bad_value)?,
            files: optional_json_column(row, "files")?.unwrap_or_default(),
            network: optional_json_column(row, "network")?.unwrap_or_default(),
            owner: owner.map(ServerId),
        })
    }
}

impl Store {
    /// Adds all of these sandboxes or none, each with the details of its audit entry.
    pub fn add_sandboxes(
        &self,
        sandboxes: &[(StoredSandbox, Value)],
        actor: Actor,
    ) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            for (sandbox, details) in sandboxes {
                insert(transaction, sandbox)?;
                append(transaction, "sandbox_created", actor, details)?;
            }
            Ok(())
        })
    }

    /// Records a transition of one of `owner`'s sandboxes, with its audit entry if it has one.
    /// [`SandboxState::Removed`] deletes the sandbox and its history, and keeps its snapshots.
    pub fn set_sandbox_state(
        &self,
        id: &str,
        owner: &ServerId,
        state: SandboxState,
        event: Option<AuditEvent>,
    ) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            match state {
                SandboxState::Removed => delete(transaction, id, owner)?,
                _ => update_state(transaction, id, owner, state)?,
            }
            if let Some(event) = event {
                append(transaction, event.name, event.actor, &event.details)?;
            }
            Ok(())
        })
    }

    /// Changes the lifetime of one of `owner`'s sandboxes, and adds the new one to the event's details.
    pub fn set_lifetime(
        &self,
        id: &str,
        owner: &ServerId,
        lifetime: SandboxExpiry,
        mut event: AuditEvent,
    ) -> Result<(), Error> {
        let update = "UPDATE sandboxes SET expires = ?, idle_ms = ?, paused_with_ms = ? \
                      WHERE id = ? AND owner = ?";
        let values = params![
            lifetime.expires.0,
            lifetime.idle_ms(),
            lifetime.paused_with_ms(),
            id,
            owner.0
        ];
        event.details["sandbox"] = id.into();
        event.details["expires_at"] = json!(lifetime.expires);
        event.details["idle"] = json!(lifetime.idle);
        // If a power cut lost this, the workspace would be removed before the time that was promised.
        self.write(Flush::Now, |transaction| {
            if transaction.execute(update, values)? == 0 {
                return Err(not_owned().into());
            }
            append(transaction, event.name, event.actor, &event.details)
        })
    }

    /// Replaces what one of `owner`'s sandboxes has given up of its profile's allow-list.
    pub fn set_sandbox_network(
        &self,
        id: &str,
        owner: &ServerId,
        network: &NetworkNarrowing,
        actor: Actor,
    ) -> Result<(), Error> {
        let update = "UPDATE sandboxes SET network = ? WHERE id = ? AND owner = ?";
        let values = params![json!(network).to_string(), id, owner.0];
        let details = json!({ "sandbox": id, "network": network });
        // If a power cut lost this, the sandbox would have its wider network back.
        self.write(Flush::Now, |transaction| {
            if transaction.execute(update, values)? == 0 {
                return Err(not_owned().into());
            }
            append(transaction, "sandbox_network_changed", actor, &details)
        })
    }

    /// Records that one of `owner`'s sandboxes has the files of a snapshot again.
    pub fn roll_back_sandbox(
        &self,
        id: &str,
        owner: &ServerId,
        files: &SandboxOrigin,
        snapshot: &str,
        actor: Actor,
    ) -> Result<(), Error> {
        let update = "UPDATE sandboxes SET files = ? WHERE id = ? AND owner = ?";
        let values = params![json!(files).to_string(), id, owner.0];
        let details = json!({ "sandbox": id, "snapshot": snapshot });
        // The earlier files are removed next, so a power cut must not bring the earlier row back.
        self.write(Flush::Now, |transaction| {
            if transaction.execute(update, values)? == 0 {
                return Err(not_owned().into());
            }
            append(transaction, "sandbox_rolled_back", actor, &details)
        })
    }

    /// Gives `owner` every other server's sandboxes, and marks them stopped.
    /// The caller must know that those servers have ended, and their instances with them.
    pub fn take_over_sandboxes(&self, owner: &ServerId) -> Result<(), Error> {
        let update = "UPDATE sandboxes SET owner = ?1, state = ?2, stop_reason = ?3 \
                      WHERE owner IS NOT ?1";
        let reason = StopReason::ServerRestarted;
        let values = params![owner.0, SandboxState::Stopped(reason).name(), reason.name()];
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute(update, values)?;
            Ok(())
        })
    }

    /// Every tenant's sandboxes, apart from those whose rows cannot be read.
    pub fn sandboxes(&self) -> Result<Vec<StoredSandbox>, Error> {
        self.read(|reader| {
            let mut query = reader.prepare(SELECT)?;
            self.decoder
                .all(Table::Sandboxes, query.query([])?, StoredSandbox::read)
        })
    }

    /// Fails if the tenant has this sandbox, and [`Self::sandboxes`] had to leave it out.
    pub fn check_sandbox_readable(&self, id: &str, tenant: &str) -> Result<(), Error> {
        if self.decoder.unreadable_rowids(Table::Sandboxes).is_empty() {
            return Ok(());
        }
        self.read(|reader| {
            let mut query = reader.prepare(&format!("{SELECT} WHERE id = ? AND tenant = ?"))?;
            let rows = query.query([id, tenant])?;
            self.decoder
                .first(Table::Sandboxes, rows, StoredSandbox::read)?;
            Ok(())
        })
    }

    /// The id of every sandbox, whether or not the rest of its row can be read.
    /// `None` if an id is itself unreadable, since any file could then be that row's.
    pub fn ids_with_files(&self) -> Result<Option<HashSet<String>>, Error> {
        self.read(|reader| {
            let mut query = reader.prepare("SELECT id FROM sandboxes")?;
            let mut rows = query.query([])?;
            let mut ids = HashSet::new();
            while let Some(row) = rows.next()? {
                let Ok(id) = row.get(0) else {
                    return Ok(None);
                };
                ids.insert(id);
            }
            Ok(Some(ids))
        })
    }
}

fn insert(connection: &Connection, sandbox: &StoredSandbox) -> QueryResult<()> {
    let insert = "INSERT INTO sandboxes (id, tenant, profile, limits, created, expires, idle_ms, label, \
                  image, backend, state, stop_reason, files, owner, on_expiry, resume_on_use, \
                  paused_with_ms, network) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let StoredSandbox {
        record,
        lifetime,
        state,
        files,
        network,
        owner,
    } = sandbox;
    let values = params![
        record.id,
        record.tenant,
        record.profile,
        json!(record.limits).to_string(),
        record.created.0,
        lifetime.expires.0,
        lifetime.idle_ms(),
        json!(record.label).to_string(),
        record.image.as_ref().map(|image| &image.name),
        record.image.as_ref().map(|image| image.backend.name()),
        state.name(),
        state.stop_reason().map(StopReason::name),
        (*files != SandboxOrigin::default()).then(|| json!(files).to_string()),
        owner.as_ref().map(|owner| &owner.0),
        lifetime.on_expiry.name(),
        lifetime.resume_on_use,
        lifetime.paused_with_ms(),
        (!network.is_empty()).then(|| json!(network).to_string()),
    ];
    connection.prepare_cached(insert)?.execute(values)?;
    Ok(())
}

fn update_state(
    connection: &Connection,
    id: &str,
    owner: &ServerId,
    state: SandboxState,
) -> QueryResult<()> {
    let update = "UPDATE sandboxes SET state = ?, stop_reason = ? WHERE id = ? AND owner = ?";
    let reason = state.stop_reason().map(StopReason::name);
    let values = params![state.name(), reason, id, owner.0];
    if connection.prepare_cached(update)?.execute(values)? == 0 {
        return Err(not_owned().into());
    }
    Ok(())
}

/// A row that is already missing is no error, so that the sandbox's files can still be removed.
fn delete(connection: &Connection, id: &str, owner: &ServerId) -> QueryResult<()> {
    let is_owner: Option<bool> = connection
        .prepare_cached("SELECT owner IS ? FROM sandboxes WHERE id = ?")?
        .query_row([&owner.0, id], |row| row.get(0))
        .optional()?;
    if is_owner == Some(false) {
        return Err(not_owned().into());
    }
    connection.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
    connection.execute("DELETE FROM history WHERE sandbox = ?", [id])?;
    Ok(())
}

fn not_owned() -> Error {
    Error::new(
        Code::Conflict,
        "the records do not show this server as the sandbox's owner",
        "create another sandbox, or ask the operator to restart the server",
    )
}
