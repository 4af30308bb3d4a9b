//! The builds of templates, and their logs.

use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_api::{Code, Error, Time};

use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::{Table, bad_value, json_column, optional_json_column};
use crate::template_tags::{remove_untagged_snapshots, set_tags};

/// How many of a tenant's builds may be in progress.
const MAX_BUILDING: u32 = 8;
/// How many of a tenant's other builds are kept, with their logs, although they have no tag.
const MAX_UNTAGGED_BUILDS: u32 = 100;
const SELECT: &str = "SELECT id, template, status, snapshot, settings, failure, rowid AS row \
                      FROM template_builds WHERE tenant = ?1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildStatus {
    /// It has not been given its steps yet.
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BuildFailure {
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TemplateBuild {
    pub id: String,
    /// The template's name.
    pub template: String,
    pub status: BuildStatus,
    /// A build loses its snapshot with its last tag.
    pub snapshot: Option<String>,
    /// What its sandboxes are made with, apart from the snapshot.
    pub settings: Value,
    pub failure: Option<BuildFailure>,
}

impl TemplateBuild {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let status = Value::String(row.get("status")?);
        Ok(Self {
            id: row.get("id")?,
            template: row.get("template")?,
            status: serde_json::from_value(status).map_err(bad_value)?,
            snapshot: row.get("snapshot")?,
            settings: json_column(row, "settings")?,
            failure: optional_json_column(row, "failure")?,
        })
    }

    fn audit_details(&self) -> Value {
        json!({ "template": self.template, "build": self.id })
    }
}

impl Store {
    /// Adds a build that is waiting, and forgets the oldest of those that nothing needs.
    pub fn add_build(&self, build: &TemplateBuild, actor: Actor) -> Result<(), Error> {
        let insert = "INSERT INTO template_builds VALUES (?, ?, ?, 'waiting', ?, NULL, ?, NULL)";
        let settings = build.settings.to_string();
        let values = params![
            build.id,
            actor.tenant,
            build.template,
            Time::now().0,
            settings
        ];
        let oldest = "SELECT id FROM template_builds \
                      WHERE tenant = ? AND status != 'building' AND snapshot IS NULL \
                      ORDER BY rowid DESC LIMIT -1 OFFSET ?";
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute(insert, values)?;
            remove_builds(
                transaction,
                oldest,
                params![actor.tenant, MAX_UNTAGGED_BUILDS],
            )?;
            append(
                transaction,
                "template_build_requested",
                actor,
                &build.audit_details(),
            )
        })
    }

    /// Fails unless the build is waiting, and its tenant has room for one more in progress.
    pub fn start_build(&self, build: &TemplateBuild, actor: Actor) -> Result<(), Error> {
        let update = "UPDATE template_builds SET status = 'building' \
                      WHERE id = ? AND tenant = ? AND status = 'waiting'";
        let count = "SELECT count(*) FROM template_builds WHERE tenant = ? AND status = 'building'";
        self.write(Flush::Now, |transaction| {
            if transaction.execute(update, params![build.id, actor.tenant])? == 0 {
                let message = "the build has been started already";
                return Err(Error::new(Code::Conflict, message, "request a new one").into());
            }
            if transaction.query_row(count, [actor.tenant], |row| row.get::<_, u32>(0))?
                > MAX_BUILDING
            {
                let message = format!("the tenant has {MAX_BUILDING} builds in progress");
                let remedy = "wait for one to end";
                return Err(Error::new(Code::QuotaExceeded, message, remedy).into());
            }
            append(
                transaction,
                "template_build_started",
                actor,
                &build.audit_details(),
            )
        })
    }

    /// Stores the snapshot and settings of a build in progress. Returns false if its template has been removed.
    pub fn save_build(&self, build: &TemplateBuild) -> Result<bool, Error> {
        let update = "UPDATE template_builds SET snapshot = ?, settings = ? WHERE id = ?";
        let values = params![build.snapshot, build.settings.to_string(), build.id];
        self.write(Flush::AtCheckpoint, |transaction| {
            Ok(transaction.execute(update, values)? > 0)
        })
    }

    /// Ends a build. One that succeeded gets its tags, and one that failed loses its snapshot.
    pub fn finish_build(
        &self,
        build: &TemplateBuild,
        outcome: Result<&[String], &BuildFailure>,
        actor: Actor,
    ) -> Result<(), Error> {
        let update = "UPDATE template_builds SET status = ?, failure = ? WHERE id = ?";
        let (status, failure) = match outcome {
            Ok(_) => ("ready", None),
            Err(failure) => ("error", Some(json!(failure).to_string())),
        };
        let mut details = build.audit_details();
        details["status"] = status.into();
        self.write(Flush::Now, |transaction| {
            if transaction.execute(update, params![status, failure, build.id])? == 0 {
                return Ok(());
            }
            if let Ok(tags) = outcome {
                set_tags(transaction, &build.template, &build.id, tags, actor)?;
            }
            append(transaction, "template_build_finished", actor, &details)?;
            remove_untagged_snapshots(transaction, actor)
        })
    }

    /// Ends every build that is in progress, of all tenants.
    pub fn fail_unfinished_builds(&self, failure: &BuildFailure) -> Result<(), Error> {
        let sql = "SELECT DISTINCT tenant FROM template_builds WHERE status = 'building'";
        let tenants: Vec<String> = self.read(|reader| {
            let mut query = reader.prepare(sql)?;
            let tenants = query.query_map([], |row| row.get(0))?;
            Ok(tenants.collect::<Result<_, _>>()?)
        })?;
        for tenant in &tenants {
            for build in self.builds("status = 'building'", &[tenant])? {
                self.finish_build(&build, Err(failure), Actor::server_for(tenant))?;
            }
        }
        Ok(())
    }

    /// Removes a template's builds, tags and snapshots. Returns false if the actor's tenant has no such template.
    pub fn remove_template(&self, template: &str, actor: Actor) -> Result<bool, Error> {
        let values = params![actor.tenant, template];
        let untag = "DELETE FROM template_tags WHERE tenant = ? AND template = ?";
        let end = "UPDATE template_builds SET status = 'error' WHERE tenant = ? AND template = ?";
        let all = "SELECT id FROM template_builds WHERE tenant = ? AND template = ?";
        self.write(Flush::Now, |transaction| {
            if transaction.execute(end, values)? == 0 {
                return Ok(false);
            }
            transaction.execute(untag, values)?;
            remove_untagged_snapshots(transaction, actor)?;
            remove_builds(transaction, all, values)?;
            append(
                transaction,
                "template_removed",
                actor,
                &json!({ "template": template }),
            )?;
            Ok(true)
        })
    }

    pub fn build(
        &self,
        tenant: &str,
        template: &str,
        id: &str,
    ) -> Result<Option<TemplateBuild>, Error> {
        Ok(self
            .builds("template = ?2 AND id = ?3", &[tenant, template, id])?
            .pop())
    }

    /// The ready build that has this tag, or else this id.
    pub fn tagged_build(
        &self,
        tenant: &str,
        template: &str,
        tag: &str,
    ) -> Result<Option<TemplateBuild>, Error> {
        let condition = "template = ?2 AND status = 'ready' AND snapshot IS NOT NULL AND id = coalesce(\
                         (SELECT build FROM template_tags WHERE tenant = ?1 AND template = ?2 AND tag = ?3), ?3)";
        Ok(self.builds(condition, &[tenant, template, tag])?.pop())
    }

    /// The first value is the tenant.
    fn builds(&self, condition: &str, values: &[&str]) -> Result<Vec<TemplateBuild>, Error> {
        self.read(|reader| {
            let mut query = reader.prepare_cached(&format!("{SELECT} AND {condition}"))?;
            let rows = query.query(rusqlite::params_from_iter(values))?;
            self.decoder
                .all(Table::TemplateBuilds, rows, TemplateBuild::read)
        })
    }

    /// Adds nothing if the build has been removed.
    pub fn add_build_log(&self, build: &str, entries: &[Value]) -> Result<(), Error> {
        let insert = "INSERT INTO template_logs SELECT id, ? FROM template_builds WHERE id = ?";
        self.write(Flush::AtCheckpoint, |transaction| {
            let mut insert = transaction.prepare_cached(insert)?;
            for entry in entries {
                insert.execute(params![entry.to_string(), build])?;
            }
            Ok(())
        })
    }

    /// Up to `limit` entries, oldest first, after the first `offset`.
    pub fn build_log(
        &self,
        build: &TemplateBuild,
        offset: u32,
        limit: u32,
    ) -> Result<Vec<Value>, Error> {
        let sql = "SELECT build, entry, rowid AS row FROM template_logs WHERE build = ? \
                   ORDER BY rowid LIMIT ? OFFSET ?";
        self.read(|reader| {
            let mut query = reader.prepare_cached(sql)?;
            let rows = query.query(params![build.id, limit, offset])?;
            self.decoder
                .all(Table::TemplateLogs, rows, |row| json_column(row, "entry"))
        })
    }
}

/// Removes the builds whose ids `selection` gives, with their logs.
fn remove_builds(
    transaction: &Connection,
    selection: &str,
    values: &[&dyn rusqlite::ToSql],
) -> QueryResult<()> {
    transaction.execute(
        &format!("DELETE FROM template_logs WHERE build IN ({selection})"),
        values,
    )?;
    transaction.execute(
        &format!("DELETE FROM template_builds WHERE id IN ({selection})"),
        values,
    )?;
    Ok(())
}
