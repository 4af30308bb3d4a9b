//! The tags of templates. Each names one build, which keeps its snapshot for as long as it has a tag.

use rusqlite::{Connection, params};
use serde_json::json;
use shutfast_api::{Code, Error, Time};

use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;

/// Of all of a tenant's templates together.
const MAX_TAGS: u32 = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct TemplateTag {
    pub tag: String,
    pub build: String,
    pub created: Time,
}

impl Store {
    /// Gives the tags to a ready build, taking them from any other.
    pub fn assign_tags(
        &self,
        template: &str,
        build: &str,
        tags: &[String],
        actor: Actor,
    ) -> Result<(), Error> {
        self.write(Flush::Now, |transaction| {
            set_tags(transaction, template, build, tags, actor)?;
            remove_untagged_snapshots(transaction, actor)
        })
    }

    pub fn remove_tags(&self, template: &str, tags: &[String], actor: Actor) -> Result<(), Error> {
        let delete = "DELETE FROM template_tags WHERE tenant = ? AND template = ? AND tag = ?";
        let details = json!({ "template": template, "tags": tags });
        self.write(Flush::Now, |transaction| {
            for tag in tags {
                transaction.execute(delete, params![actor.tenant, template, tag])?;
            }
            append(transaction, "template_untagged", actor, &details)?;
            remove_untagged_snapshots(transaction, actor)
        })
    }

    /// The template's tags, by name.
    pub fn template_tags(&self, tenant: &str, template: &str) -> Result<Vec<TemplateTag>, Error> {
        let sql = "SELECT tag, build, created FROM template_tags \
                   WHERE tenant = ? AND template = ? ORDER BY tag";
        self.read(|reader| {
            let mut query = reader.prepare_cached(sql)?;
            let tags = query.query_map([tenant, template], |row| {
                Ok(TemplateTag {
                    tag: row.get("tag")?,
                    build: row.get("build")?,
                    created: Time(row.get("created")?),
                })
            })?;
            Ok(tags.collect::<Result<_, _>>()?)
        })
    }
}

pub(crate) fn set_tags(
    transaction: &Connection,
    template: &str,
    build: &str,
    tags: &[String],
    actor: Actor,
) -> QueryResult<()> {
    let insert = "INSERT OR REPLACE INTO template_tags SELECT tenant, template, ?, id, ? FROM template_builds \
                  WHERE id = ? AND tenant = ? AND status = 'ready' AND snapshot IS NOT NULL";
    for tag in tags {
        if transaction.execute(insert, params![tag, Time::now().0, build, actor.tenant])? == 0 {
            let message = "the build has just lost its last tag, and so its files";
            return Err(Error::new(Code::NotFound, message, "build it again").into());
        }
    }
    let count = "SELECT count(*) FROM template_tags WHERE tenant = ?";
    if transaction.query_row(count, [actor.tenant], |row| row.get::<_, u32>(0))? > MAX_TAGS {
        let message = format!("the tenant's templates would have over {MAX_TAGS} tags");
        return Err(Error::new(Code::QuotaExceeded, message, "remove some").into());
    }
    let details = json!({ "template": template, "build": build, "tags": tags });
    append(transaction, "template_tagged", actor, &details)
}

/// Takes the snapshots from those of the tenant's builds that have ended and have no tag.
pub(crate) fn remove_untagged_snapshots(transaction: &Connection, actor: Actor) -> QueryResult<()> {
    let untagged = "tenant = ?1 AND status != 'building' AND snapshot IS NOT NULL \
                    AND id NOT IN (SELECT build FROM template_tags WHERE tenant = ?1)";
    let delete = format!(
        "DELETE FROM snapshots WHERE id IN (SELECT snapshot FROM template_builds WHERE {untagged}) RETURNING id"
    );
    let mut delete = transaction.prepare(&delete)?;
    let removed = delete.query_map([actor.tenant], |row| row.get::<_, String>(0))?;
    for id in removed.collect::<Result<Vec<_>, _>>()? {
        append(
            transaction,
            "snapshot_removed",
            actor,
            &json!({ "snapshot": id }),
        )?;
    }
    let update = format!("UPDATE template_builds SET snapshot = NULL WHERE {untagged}");
    transaction.execute(&update, [actor.tenant])?;
    Ok(())
}
