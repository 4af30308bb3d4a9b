//! The list of snapshots. The service keeps their files.

use rusqlite::{Row, params};
use serde::Serialize;
use serde_json::json;
use shutfast_api::{Error, Time};
use utoipa::ToSchema;

use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::rows::{Table, optional_json_column, unsigned_column};
use crate::sandboxes::Label;
use crate::saved_files::SnapshotFiles;

const SELECT: &str =
    "SELECT id, sandbox, bytes, created, files, label, rowid AS row FROM snapshots";

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    /// The sandbox that it was taken from, which may be gone.
    pub sandbox: String,
    /// What its files count for toward a disk limit.
    pub size: u64,
    pub format: SnapshotFormat,
    pub created_at: Time,
    #[serde(skip)]
    pub files: SnapshotFiles,
    /// Its name need not be unique, and may be empty.
    #[serde(skip)]
    pub label: Option<Label>,
}

/// How a snapshot keeps its workspace.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotFormat {
    /// It shares what has not changed with earlier snapshots.
    Layers,
    /// It is a whole copy, which the sandbox packed.
    Archive,
}

impl SnapshotFormat {
    pub fn of(files: &SnapshotFiles) -> Self {
        match files.archive {
            Some(_) => Self::Archive,
            None => Self::Layers,
        }
    }
}

impl Snapshot {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let id: String = row.get("id")?;
        let files = optional_json_column(row, "files")?.unwrap_or_else(|| SnapshotFiles {
            archive: Some(id.clone()),
            ..SnapshotFiles::default()
        });
        Ok(Self {
            id,
            sandbox: row.get("sandbox")?,
            size: unsigned_column(row, "bytes")?,
            format: SnapshotFormat::of(&files),
            files,
            created_at: Time(row.get("created")?),
            label: optional_json_column(row, "label")?,
        })
    }
}

impl Store {
    /// Returns false, and adds nothing, if the actor's tenant already has `quota` snapshots.
    pub fn add_snapshot(
        &self,
        snapshot: &Snapshot,
        quota: u32,
        actor: Actor,
    ) -> Result<bool, Error> {
        let Snapshot {
            id,
            sandbox,
            size,
            created_at,
            files,
            label,
            ..
        } = snapshot;
        let files = json!(files).to_string();
        let insert = "INSERT INTO snapshots SELECT ?1, ?2, ?3, ?4, ?5, ?7, ?8 \
                      WHERE (SELECT count(*) FROM snapshots WHERE tenant = ?2) < ?6";
        let values = params![
            id,
            actor.tenant,
            sandbox,
            *size as i64,
            created_at.0,
            quota,
            files,
            label.as_ref().map(|label| json!(label).to_string())
        ];
        let details = json!({ "snapshot": id, "sandbox": sandbox, "size": size });
        self.write(Flush::Now, |transaction| {
            let was_added = transaction.execute(insert, values)? > 0;
            if was_added {
                append(transaction, "snapshot_created", actor, &details)?;
            }
            Ok(was_added)
        })
    }

    /// Returns false if the actor's tenant has no such snapshot.
    pub fn remove_snapshot(&self, id: &str, actor: Actor) -> Result<bool, Error> {
        let delete = "DELETE FROM snapshots WHERE id = ? AND tenant = ?";
        let details = json!({ "snapshot": id });
        self.write(Flush::AtCheckpoint, |transaction| {
            let was_found = transaction.execute(delete, params![id, actor.tenant])? > 0;
            if was_found {
                append(transaction, "snapshot_removed", actor, &details)?;
            }
            Ok(was_found)
        })
    }

    /// The tenant's snapshots, oldest first, apart from those whose rows cannot be read.
    pub fn snapshots(&self, tenant: &str) -> Result<Vec<Snapshot>, Error> {
        let sql = format!("{SELECT} WHERE tenant = ? ORDER BY rowid");
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            self.decoder
                .all(Table::Snapshots, query.query([tenant])?, Snapshot::read)
        })
    }

    pub fn snapshot(&self, id: &str, tenant: &str) -> Result<Option<Snapshot>, Error> {
        let sql = format!("{SELECT} WHERE id = ? AND tenant = ?");
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            self.decoder
                .first(Table::Snapshots, query.query([id, tenant])?, Snapshot::read)
        })
    }
}
