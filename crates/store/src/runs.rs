//! Runs: recorded before they start, and their answers kept for a while after.

use rusqlite::{Connection, OptionalExtension, params};
use serde_json::{Value, json};
use shutfast_policy::{Refusal, Span, Time};

use crate::audit::{Actor, append};
use crate::{Flush, Store};

impl Store {
    /// With `flush`, the entry is on the disk when this returns.
    pub fn start_run(
        &self,
        id: &str,
        sandbox: Option<&str>,
        actor: Actor,
        details: &Value,
        flush: bool,
    ) -> Result<(), Refusal> {
        self.write(if flush { Flush::Now } else { Flush::AtCheckpoint }, |transaction| {
            let mut insert = transaction
                .prepare_cached("INSERT INTO runs (id, tenant, sandbox, started) VALUES (?, ?, ?, ?)")?;
            insert.execute(params![id, actor.tenant, sandbox, Time::now().0])?;
            append(transaction, "run_started", actor, details)
        })
    }

    /// `answer` is the JSON that later requests for this run get.
    pub fn end_run(
        &self,
        id: &str,
        answer: &str,
        event: &str,
        actor: Actor,
        details: &Value,
    ) -> Result<(), Refusal> {
        self.write(Flush::AtCheckpoint, |transaction| {
            set_answer(transaction, id, answer)?;
            append(transaction, event, actor, details)
        })
    }

    /// Closes the record of runs that a crash cut short.
    pub fn end_unfinished_runs(&self, error: &Refusal) -> Result<(), Refusal> {
        self.write(Flush::Now, |transaction| {
            let mut query = transaction.prepare("SELECT id, tenant FROM runs WHERE ended IS NULL")?;
            let unfinished: Vec<(String, String)> =
                query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
            for (id, tenant) in unfinished {
                set_answer(transaction, &id, &json!({ "error": error }).to_string())?;
                let actor = Actor { tenant: Some(&tenant), token: None };
                append(
                    transaction,
                    "run_failed",
                    actor,
                    &json!({ "run": id, "code": error.code, "message": error.message }),
                )?;
            }
            Ok(())
        })
    }

    pub fn run_answer(&self, id: &str, tenant: &str) -> Result<Option<String>, Refusal> {
        let query = "SELECT answer FROM runs WHERE id = ? AND tenant = ? AND ended IS NOT NULL";
        self.read(|reader| reader.prepare_cached(query)?.query_row([id, tenant], |row| row.get(0)).optional())
    }

    /// Drops answers that are older than `retention`, and each tenant's oldest beyond `most_bytes`.
    pub fn expire_runs(&self, retention: Span, most_bytes: u64) -> Result<(), Refusal> {
        let oldest = Time::now().0 - retention.0.as_millis() as i64;
        // Found by reading, so that runs are not held up while the index is walked.
        let query = "SELECT row FROM (SELECT rowid AS row, ended, sum(bytes) OVER \
                     (PARTITION BY tenant ORDER BY ended DESC ROWS UNBOUNDED PRECEDING) AS newer \
                     FROM runs WHERE ended IS NOT NULL) WHERE ended < ? OR newer > ?";
        let expired: Vec<i64> = self.read(|reader| {
            reader.prepare_cached(query)?.query_map([oldest, most_bytes as i64], |row| row.get(0))?.collect()
        })?;
        expired.chunks(256).try_for_each(|rows| {
            self.write(Flush::AtCheckpoint, |transaction| {
                let mut delete = transaction.prepare_cached("DELETE FROM runs WHERE rowid = ?")?;
                rows.iter().try_for_each(|row| delete.execute([row]).map(drop))?;
                transaction.pragma_query(None, "incremental_vacuum", |_| Ok(()))
            })
        })
    }
}

fn set_answer(connection: &Connection, id: &str, answer: &str) -> rusqlite::Result<()> {
    let mut update =
        connection.prepare_cached("UPDATE runs SET ended = ?, bytes = ?, answer = ? WHERE id = ?")?;
    update.execute(params![Time::now().0, answer.len() as i64, answer, id]).map(drop)
}
