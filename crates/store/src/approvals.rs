//! Runs that wait for a person. Each step is one conditional update, so none can happen twice.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_api::{Code, Enforcement, Error, Time};
use shutfast_policy::{ApprovalStatus, Limits};
use utoipa::ToSchema;

use crate::answers::save_error;
use crate::audit::{Actor, append};
use crate::rows::{Table, lossy_text};
use crate::{Flush, Store, damaged, runs};

/// A larger request is left out of lists, and dropped once it is settled.
const MAX_LISTED_BYTES: i64 = 64 << 10;
/// Settled approvals that are kept for each tenant. The audit log has them all.
const MAX_KEPT: i64 = 1000;
const MAX_LISTED: u32 = 1000;
const MAX_NOTE_BYTES: usize = 1000;
/// How long an approved run may wait for a server, or for room in its tenant's quota.
const START_WITHIN_MS: i64 = 300_000;
const UNREADABLE: &str = "its record cannot be read";

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Approval {
    pub id: String,
    pub run: String,
    pub status: ApprovalStatus,
    pub tenant: String,
    /// The id of the token that asked, which cannot approve.
    pub asked_by: String,
    pub created_at: Time,
    pub expires_at: Time,
    pub decided_at: Option<Time>,
    /// A token's id. Absent if it was the operator's command, or no one.
    pub decided_by: Option<String>,
    /// Why it was decided so.
    pub note: Option<String>,
    #[serde(flatten)]
    pub question: Question,
    /// The body of the run's request. Null in a list, and once settled, if it is over 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub request: Option<Value>,
    /// Not shown, because it depends on the values of the profile's variables.
    #[serde(skip)]
    pub binding: String,
    /// Its run has started, or never will.
    #[serde(skip)]
    pub settled: bool,
}

/// What a person is shown beside the request.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Question {
    pub source: Option<String>,
    pub reason: String,
    /// The commands that rules matched: each has `command`, `verdict` and `reason`.
    #[schema(value_type = Vec<Object>)]
    pub findings: Value,
    /// For a message: what becomes of each block.
    pub outline: Vec<String>,
    pub sandbox: Option<String>,
    pub profile: String,
    pub limits: Limits,
    /// What held the last trial of the profile.
    pub enforcement: Enforcement,
    pub policy_digest: String,
    pub request_digest: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ApprovalFilter<'a> {
    /// Every tenant's, if absent.
    pub tenant: Option<&'a str>,
    pub status: Option<ApprovalStatus>,
    pub with_requests: bool,
}

const SELECT: &str = "SELECT id, run, status, tenant, token, created, expires, decided, decided_by, note, question, \
                      CASE WHEN octet_length(request) <= ?1 THEN request END, binding, settled, rowid AS row \
                      FROM approvals";

impl Approval {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let (status, expires_at) = (
            row.get::<_, String>(2)?.parse().map_err(damaged)?,
            Time(row.get(6)?),
        );
        let overdue = status == ApprovalStatus::Pending && expires_at <= Time::now();
        let request = row.get::<_, Option<String>>(11)?;
        Ok(Self {
            id: row.get(0)?,
            run: row.get(1)?,
            status: if overdue {
                ApprovalStatus::Expired
            } else {
                status
            },
            tenant: row.get(3)?,
            asked_by: row.get(4)?,
            created_at: Time(row.get(5)?),
            expires_at,
            decided_at: row.get::<_, Option<i64>>(7)?.map(Time),
            decided_by: row.get(8)?,
            note: row.get(9)?,
            question: serde_json::from_str(&row.get::<_, String>(10)?).map_err(damaged)?,
            request: request
                .as_deref()
                .map(serde_json::from_str)
                .transpose()
                .map_err(damaged)?,
            binding: row.get(12)?,
            settled: row.get(13)?,
        })
    }

    /// Approved so long ago that it is no longer to start.
    pub fn is_stale(&self) -> bool {
        self.decided_at
            .is_some_and(|decided| decided.0.saturating_add(START_WITHIN_MS) < Time::now().0)
    }

    fn details(&self) -> Value {
        let Question {
            source,
            reason,
            sandbox,
            profile,
            policy_digest,
            request_digest,
            ..
        } = &self.question;
        json!({
            "approval": self.id, "run": self.run, "source": source, "reason": reason, "sandbox": sandbox,
            "profile": profile, "policy_digest": policy_digest, "request_digest": request_digest,
            "expires_at": self.expires_at,
        })
    }
}

fn void_unreadable(connection: &Connection, rowid: i64) -> rusqlite::Result<()> {
    let update = "UPDATE approvals SET status = 'voided', settled = 1, decided = ?, note = ? \
                  WHERE rowid = ? AND settled = 0 RETURNING id, run, tenant";
    let names = |row: &Row| {
        Ok([
            lossy_text(row, 0)?,
            lossy_text(row, 1)?,
            lossy_text(row, 2)?,
        ])
    };
    let voided = connection
        .query_row(update, params![Time::now().0, UNREADABLE, rowid], names)
        .optional()?;
    let Some([Some(id), Some(run), Some(tenant)]) = voided else {
        return Ok(());
    };
    // A damaged row can look unsettled although its run has been recorded.
    if !connection
        .prepare("SELECT 1 FROM runs WHERE id = ?")?
        .exists([&run])?
    {
        runs::insert(connection, &run, Some(&tenant), None, None)?;
        save_error(
            connection,
            &run,
            &denial(ApprovalStatus::Voided, Some(UNREADABLE)),
        )?;
    }
    let details = json!({ "approval": id, "run": run, "note": UNREADABLE });
    append(
        connection,
        "approval_voided",
        Actor {
            tenant: Some(&tenant),
            token: None,
        },
        &details,
    )
}

fn settle(connection: &Connection, approval: &Approval) -> rusqlite::Result<()> {
    let update = "UPDATE approvals SET settled = 1, \
                  request = CASE WHEN octet_length(request) <= ? THEN request END WHERE id = ?";
    connection.execute(update, params![MAX_LISTED_BYTES, approval.id])?;
    let Question {
        sandbox, source, ..
    } = &approval.question;
    runs::insert(
        connection,
        &approval.run,
        Some(&approval.tenant),
        sandbox.as_deref(),
        source.as_deref(),
    )
}

/// What the caller is told.
fn denial(status: ApprovalStatus, note: Option<&str>) -> Error {
    let (what, remedy) = match status {
        ApprovalStatus::Denied => ("a person denied it", "do not send it again unchanged"),
        ApprovalStatus::Expired => (
            "no one approved it in time",
            "send it again when someone can decide",
        ),
        ApprovalStatus::Withdrawn => (
            "it was cancelled while it waited for approval",
            "send it again",
        ),
        _ => ("its approval is void", "send it again, for a new approval"),
    };
    let why = note
        .map(|note| format!(": {}", shutfast_api::text::visible(note)))
        .unwrap_or_default();
    Error::new(Code::Denied, format!("nothing ran: {what}{why}"), remedy)
}

fn no_such_approval() -> Error {
    Error::new(
        Code::NotFound,
        "there is no such approval",
        "check the id against the list of approvals",
    )
}

impl Store {
    /// By its id or its run's. A request over `most_bytes` is left out.
    fn find_approval(
        &self,
        connection: &Connection,
        id: &str,
        tenant: Option<&str>,
        most_bytes: i64,
    ) -> rusqlite::Result<Option<Approval>> {
        let query = format!("{SELECT} WHERE (id = ?2 OR run = ?2) AND (?3 IS NULL OR tenant = ?3)");
        let read = |row: &Row| self.decode(Table::Approvals, row, Approval::read);
        connection
            .prepare_cached(&query)?
            .query_row(params![most_bytes, id, tenant], read)
            .optional()
    }

    /// False if its tenant already has `most` waiting.
    pub fn add_approval(&self, approval: &Approval, most: u32) -> Result<bool, Error> {
        let Approval {
            id,
            run,
            tenant,
            asked_by,
            created_at,
            expires_at,
            binding,
            ..
        } = approval;
        let (question, request) = (
            json!(approval.question).to_string(),
            json!(approval.request).to_string(),
        );
        self.write(Flush::Now, |transaction| {
            let insert = "INSERT INTO approvals (id, run, tenant, token, status, settled, created, expires, \
                          binding, question, request) SELECT ?1, ?2, ?3, ?4, 'pending', 0, ?5, ?6, ?7, ?8, ?9 \
                          WHERE (SELECT count(*) FROM approvals WHERE settled = 0 AND tenant = ?3) < ?10";
            let values =
                params![id, run, tenant, asked_by, created_at.0, expires_at.0, binding, question, request, most];
            let added = transaction.execute(insert, values)? > 0;
            if added {
                let actor = Actor { tenant: Some(tenant), token: Some(asked_by) };
                append(transaction, "approval_requested", actor, &approval.details())?;
            }
            Ok(added)
        })
    }

    /// By its id or its run's, with the whole request. With `tenant`, another's is not found.
    pub fn approval(&self, id: &str, tenant: Option<&str>) -> Result<Approval, Error> {
        self.read(|reader| self.find_approval(reader, id, tenant, i64::MAX))?
            .ok_or_else(no_such_approval)
    }

    /// Without its request.
    pub fn unsettled_approval(&self, run: &str, tenant: &str) -> Result<Option<Approval>, Error> {
        let query = format!("{SELECT} WHERE run = ?2 AND tenant = ?3 AND settled = 0");
        let read = |row: &Row| self.decode(Table::Approvals, row, Approval::read);
        self.read(|reader| {
            reader
                .prepare_cached(&query)?
                .query_row(params![0, run, tenant], read)
                .optional()
        })
    }

    /// Without their requests.
    pub fn unsettled_approvals(&self) -> Result<Vec<Approval>, Error> {
        let query = format!("{SELECT} WHERE settled = 0");
        self.read(|reader| {
            self.decode_all(
                Table::Approvals,
                reader.prepare_cached(&query)?.query([0])?,
                Approval::read,
            )
        })
    }

    /// Voids those that were found unreadable. No one could decide them, so their callers would wait for ever.
    pub fn void_unreadable_approvals(&self) -> Result<(), Error> {
        let query = format!("{SELECT} WHERE rowid = ?2 AND settled = 0");
        for rowid in self.unreadable.rowids(Table::Approvals) {
            // It is read again, since it may have been repaired, or its rowid given to a new row.
            let check = |row: &Row| Ok(Approval::read(row).is_err());
            let is_unreadable = self.read(|reader| {
                reader
                    .prepare_cached(&query)?
                    .query_row([i64::MAX, rowid], check)
                    .optional()
            })?;
            if is_unreadable == Some(true) {
                self.write(Flush::Now, |transaction| {
                    void_unreadable(transaction, rowid)
                })?;
            }
        }
        Ok(())
    }

    /// The latest thousand, oldest first.
    pub fn approvals(&self, filter: ApprovalFilter) -> Result<Vec<Approval>, Error> {
        let query = format!(
            "{SELECT} WHERE (?2 IS NULL OR tenant = ?2) AND (?3 IS NULL OR \
             ?3 = CASE WHEN status = 'pending' AND expires <= ?4 THEN 'expired' ELSE status END) \
             ORDER BY rowid DESC LIMIT ?5"
        );
        let status = filter.status.map(ApprovalStatus::name);
        let values = params![
            MAX_LISTED_BYTES * i64::from(filter.with_requests),
            filter.tenant,
            status,
            Time::now().0,
            MAX_LISTED
        ];
        let newest_first: Vec<_> = self.read(|reader| {
            self.decode_all(
                Table::Approvals,
                reader.prepare_cached(&query)?.query(values)?,
                Approval::read,
            )
        })?;
        Ok(newest_first.into_iter().rev().collect())
    }

    /// Gives an approval its next status. `token` is whoever decided, if anyone with a token did.
    pub fn decide(
        &self,
        id: &str,
        status: ApprovalStatus,
        token: Option<&str>,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        let note = note.map(str::trim).filter(|note| !note.is_empty());
        if note.is_some_and(|note| note.len() > MAX_NOTE_BYTES) {
            return Err(Error::invalid(
                format!("the note is over {MAX_NOTE_BYTES} bytes"),
                "shorten it",
            ));
        }
        self.write(Flush::Now, |transaction| {
            let Some(found) = self.find_approval(transaction, id, None, 0)? else {
                return Ok(Err(no_such_approval()));
            };
            let by_a_person = matches!(status, ApprovalStatus::Approved | ApprovalStatus::Denied);
            if found.settled || (by_a_person && found.status != ApprovalStatus::Pending) {
                let message = format!("this approval is already {}", found.status);
                return Ok(Err(Error::new(
                    Code::Conflict,
                    message,
                    "nothing was changed; look at the list again",
                )));
            }
            if status == ApprovalStatus::Approved && token == Some(&found.asked_by) {
                let message = "the token that asked cannot approve";
                return Ok(Err(Error::new(Code::Denied, message, "use another, made with --role approve")));
            }
            let update =
                "UPDATE approvals SET status = ?, decided = ?, decided_by = ?, note = ? WHERE id = ?";
            transaction.execute(update, params![status.name(), Time::now().0, token, note, found.id])?;
            if status != ApprovalStatus::Approved {
                settle(transaction, &found)?;
                save_error(transaction, &found.run, &denial(status, note))?;
            }
            let details = json!({ "approval": found.id, "run": found.run, "note": note });
            let actor = Actor { tenant: Some(&found.tenant), token };
            append(transaction, &format!("approval_{status}"), actor, &details)?;
            Ok(self.find_approval(transaction, id, None, MAX_LISTED_BYTES)?.ok_or_else(no_such_approval))
        })?
    }

    /// Uses the approval up, and records its run's start. False if it is not there to be used.
    pub fn start_approved_run(
        &self,
        id: &str,
        actor: Actor,
        details: &Value,
    ) -> Result<bool, Error> {
        self.write(Flush::Now, |transaction| {
            let usable =
                |found: &Approval| found.status == ApprovalStatus::Approved && !found.settled;
            let Some(found) = self.find_approval(transaction, id, None, 0)?.filter(usable) else {
                return Ok(false);
            };
            settle(transaction, &found)?;
            append(transaction, "run_started", actor, details).map(|()| true)
        })
    }

    pub(crate) fn forget_approvals(&self, oldest: i64) -> Result<(), Error> {
        let old = "SELECT id FROM (SELECT id, created, row_number() OVER (PARTITION BY tenant ORDER BY created DESC) \
                   AS place FROM approvals WHERE settled = 1) WHERE created < ? OR place > ?";
        if !self.read(|reader| reader.prepare_cached(old)?.exists([oldest, MAX_KEPT]))? {
            return Ok(());
        }
        let delete = format!("DELETE FROM approvals WHERE id IN ({old})");
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute(&delete, [oldest, MAX_KEPT]).map(drop)
        })
    }
}
