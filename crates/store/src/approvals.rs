//! Runs that wait for a person. Each step checks and changes in one transaction, so none can happen twice.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shutfast_api::{Code, Enforcement, Error, Time};
use shutfast_policy::{ApprovalStatus, Limits};
use utoipa::ToSchema;

use crate::answers::{save_error, set_unread};
use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::{
    Table, bad_value, json_column, lossy_text, optional_json_column, optional_time_column,
};
use crate::run_code::KeptCode;
use crate::runs::{self, NewRun};

/// A larger request is left out of lists, and dropped once it is settled.
const MAX_LISTED_BYTES: i64 = 64 << 10;
/// How many settled approvals are kept for each tenant. The audit log has them all.
const MAX_KEPT: i64 = 1000;
const MAX_LISTED: u32 = 1000;
const MAX_NOTE_BYTES: usize = 1000;
/// How long an approved run may wait for a server, or for room in its tenant's quota.
const START_TIMEOUT_MS: i64 = 300_000;
const UNREADABLE_NOTE: &str = "its record cannot be read";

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
    /// A digest of the profile that it was asked under. It is not shown, because it depends on the
    /// values of the profile's variables.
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
    /// The image that it would run in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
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

/// The first parameter is the size above which a request is left out.
const SELECT: &str = "SELECT id, run, status, tenant, token, created, expires, decided, decided_by, \
                      note, question, binding, settled, rowid AS row, \
                      CASE WHEN octet_length(request) <= ?1 THEN request END AS request FROM approvals";
const NO_REQUEST: i64 = 0;
const WHOLE_REQUEST: i64 = i64::MAX;

impl Approval {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let expires_at = Time(row.get("expires")?);
        let stored_status: String = row.get("status")?;
        let status = match stored_status.parse().map_err(bad_value)? {
            ApprovalStatus::Pending if expires_at <= Time::now() => ApprovalStatus::Expired,
            status => status,
        };
        Ok(Self {
            id: row.get("id")?,
            run: row.get("run")?,
            status,
            tenant: row.get("tenant")?,
            asked_by: row.get("token")?,
            created_at: Time(row.get("created")?),
            expires_at,
            decided_at: optional_time_column(row, "decided")?,
            decided_by: row.get("decided_by")?,
            note: row.get("note")?,
            question: json_column(row, "question")?,
            request: optional_json_column(row, "request")?,
            binding: row.get("binding")?,
            settled: row.get("settled")?,
        })
    }

    /// Whether it was decided so long ago that its run is no longer to start.
    pub fn is_stale(&self) -> bool {
        self.decided_at
            .is_some_and(|decided| decided.0.saturating_add(START_TIMEOUT_MS) < Time::now().0)
    }

    fn asker(&self) -> Actor<'_> {
        Actor {
            tenant: Some(&self.tenant),
            token: Some(&self.asked_by),
        }
    }

    fn audit_details(&self) -> Value {
        json!({
            "approval": self.id,
            "run": self.run,
            "source": self.question.source,
            "reason": self.question.reason,
            "sandbox": self.question.sandbox,
            "profile": self.question.profile,
            "image": self.question.image,
            "policy_digest": self.question.policy_digest,
            "request_digest": self.question.request_digest,
            "expires_at": self.expires_at,
        })
    }

    /// Fails unless the holder of `token` may give it the status `next`.
    fn check_decision(&self, next: ApprovalStatus, token: Option<&str>) -> Result<(), Error> {
        let is_by_a_person = matches!(next, ApprovalStatus::Approved | ApprovalStatus::Denied);
        if self.settled || (is_by_a_person && self.status != ApprovalStatus::Pending) {
            return Err(Error::new(
                Code::Conflict,
                format!("this approval is already {}", self.status),
                "nothing was changed; look at the list again",
            ));
        }
        if next == ApprovalStatus::Approved && token == Some(&self.asked_by) {
            return Err(Error::new(
                Code::Denied,
                "the token that asked cannot approve",
                "use another, made with --role approve",
            ));
        }
        Ok(())
    }
}

fn void_unreadable(connection: &Connection, rowid: i64) -> QueryResult<()> {
    let update = "UPDATE approvals SET status = 'voided', settled = 1, decided = ?, note = ? \
                  WHERE rowid = ? AND settled = 0 RETURNING id, run, tenant";
    let read_names = |row: &Row| {
        Ok([
            lossy_text(row, 0)?,
            lossy_text(row, 1)?,
            lossy_text(row, 2)?,
        ])
    };
    let voided = connection
        .query_row(
            update,
            params![Time::now().0, UNREADABLE_NOTE, rowid],
            read_names,
        )
        .optional()?;
    let Some([Some(id), Some(run), Some(tenant)]) = voided else {
        return Ok(());
    };
    // A damaged row can look unsettled although its run has been recorded.
    let has_run = connection
        .prepare("SELECT 1 FROM runs WHERE id = ?")?
        .exists([&run])?;
    if !has_run {
        let new_run = NewRun {
            id: &run,
            asked_by: Actor::server_for(&tenant),
            ..NewRun::default()
        };
        runs::insert(connection, &new_run)?;
        let error = denial(ApprovalStatus::Voided, Some(UNREADABLE_NOTE));
        save_error(connection, &run, &error)?;
    }
    let details = json!({ "approval": id, "run": run, "note": UNREADABLE_NOTE });
    append(
        connection,
        "approval_voided",
        Actor::server_for(&tenant),
        &details,
    )
}

/// Marks the approval as used up, and gives its run a record.
fn settle(connection: &Connection, approval: &Approval) -> QueryResult<()> {
    let code = KeptCode::of_approval(connection, &approval.id)?;
    let update = "UPDATE approvals SET settled = 1, \
                  request = CASE WHEN octet_length(request) <= ? THEN request END WHERE id = ?";
    connection.execute(update, params![MAX_LISTED_BYTES, approval.id])?;
    let run = NewRun {
        id: &approval.run,
        asked_by: approval.asker(),
        sandbox: approval.question.sandbox.as_deref(),
        source: approval.question.source.as_deref(),
        profile: Some(&approval.question.profile),
        code: code.as_ref(),
    };
    runs::insert(connection, &run)?;
    set_unread(connection, &approval.run, true)
}

/// The error that ends a run which was not approved.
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
    /// Finds an approval by its id or its run's. A request over `max_request_bytes` is left out.
    fn find_approval(
        &self,
        connection: &Connection,
        id: &str,
        tenant: Option<&str>,
        max_request_bytes: i64,
    ) -> QueryResult<Option<Approval>> {
        let sql = format!("{SELECT} WHERE (id = ?2 OR run = ?2) AND (?3 IS NULL OR tenant = ?3)");
        let mut query = connection.prepare_cached(&sql)?;
        let rows = query.query(params![max_request_bytes, id, tenant])?;
        self.decoder.first(Table::Approvals, rows, Approval::read)
    }

    /// Returns false, and adds nothing, if its tenant already has `quota` unsettled approvals.
    pub fn add_approval(&self, approval: &Approval, quota: u32) -> Result<bool, Error> {
        let insert = "INSERT INTO approvals (id, run, tenant, token, status, settled, created, expires, \
                      binding, question, request) SELECT ?1, ?2, ?3, ?4, 'pending', 0, ?5, ?6, ?7, ?8, ?9 \
                      WHERE (SELECT count(*) FROM approvals WHERE settled = 0 AND tenant = ?3) < ?10";
        let values = params![
            approval.id,
            approval.run,
            approval.tenant,
            approval.asked_by,
            approval.created_at.0,
            approval.expires_at.0,
            approval.binding,
            json!(approval.question).to_string(),
            json!(approval.request).to_string(),
            quota,
        ];
        let actor = approval.asker();
        self.write(Flush::Now, |transaction| {
            let was_added = transaction.execute(insert, values)? > 0;
            if was_added {
                append(
                    transaction,
                    "approval_requested",
                    actor,
                    &approval.audit_details(),
                )?;
            }
            Ok(was_added)
        })
    }

    /// Finds an approval by its id or its run's, with the whole request.
    /// With `tenant`, another tenant's is not found.
    pub fn approval(&self, id: &str, tenant: Option<&str>) -> Result<Approval, Error> {
        self.read(|reader| self.find_approval(reader, id, tenant, WHOLE_REQUEST))?
            .ok_or_else(no_such_approval)
    }

    /// The approval that this run is waiting for, without its request.
    pub fn unsettled_approval(&self, run: &str, tenant: &str) -> Result<Option<Approval>, Error> {
        let sql = format!("{SELECT} WHERE run = ?2 AND tenant = ?3 AND settled = 0");
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            let rows = query.query(params![NO_REQUEST, run, tenant])?;
            self.decoder.first(Table::Approvals, rows, Approval::read)
        })
    }

    /// Every approval that a run is waiting for, without its request.
    pub fn unsettled_approvals(&self) -> Result<Vec<Approval>, Error> {
        let sql = format!("{SELECT} WHERE settled = 0");
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            self.decoder
                .all(Table::Approvals, query.query([NO_REQUEST])?, Approval::read)
        })
    }

    /// Voids the approvals that were found unreadable. No one could decide them, so their callers
    /// would wait for ever.
    pub fn void_unreadable_approvals(&self) -> Result<(), Error> {
        let sql = format!("{SELECT} WHERE rowid = ?2 AND settled = 0");
        for rowid in self.decoder.unreadable_rowids(Table::Approvals) {
            // It is read again, since it may have been repaired, or its rowid given to a new row.
            let is_unreadable = self.read(|reader| {
                let mut query = reader.prepare_cached(&sql)?;
                let mut rows = query.query([WHOLE_REQUEST, rowid])?;
                Ok(rows.next()?.is_some_and(|row| Approval::read(row).is_err()))
            })?;
            if is_unreadable {
                self.write(Flush::Now, |transaction| {
                    void_unreadable(transaction, rowid)
                })?;
            }
        }
        Ok(())
    }

    /// The latest thousand approvals, oldest first.
    pub fn approvals(&self, filter: ApprovalFilter) -> Result<Vec<Approval>, Error> {
        let sql = format!(
            "{SELECT} WHERE (?2 IS NULL OR tenant = ?2) AND (?3 IS NULL OR \
             ?3 = CASE WHEN status = 'pending' AND expires <= ?4 THEN 'expired' ELSE status END) \
             ORDER BY rowid DESC LIMIT ?5"
        );
        let max_request_bytes = if filter.with_requests {
            MAX_LISTED_BYTES
        } else {
            NO_REQUEST
        };
        let values = params![
            max_request_bytes,
            filter.tenant,
            filter.status.map(ApprovalStatus::name),
            Time::now().0,
            MAX_LISTED
        ];
        let mut approvals = self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            self.decoder
                .all(Table::Approvals, query.query(values)?, Approval::read)
        })?;
        approvals.reverse();
        Ok(approvals)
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
        let update =
            "UPDATE approvals SET status = ?, decided = ?, decided_by = ?, note = ? WHERE id = ?";
        self.write(Flush::Now, |transaction| {
            let found = self
                .find_approval(transaction, id, None, NO_REQUEST)?
                .ok_or_else(no_such_approval)?;
            found.check_decision(status, token)?;
            let values = params![status.name(), Time::now().0, token, note, found.id];
            transaction.execute(update, values)?;
            if status != ApprovalStatus::Approved {
                settle(transaction, &found)?;
                save_error(transaction, &found.run, &denial(status, note))?;
            }
            let details = json!({ "approval": found.id, "run": found.run, "note": note });
            let actor = Actor {
                tenant: Some(&found.tenant),
                token,
            };
            append(transaction, &format!("approval_{status}"), actor, &details)?;
            let decided = self.find_approval(transaction, id, None, MAX_LISTED_BYTES)?;
            Ok(decided.ok_or_else(no_such_approval)?)
        })
    }

    /// Uses the approval up, and records its run's start.
    /// Returns false if it is not approved, or has been used.
    pub fn start_approved_run(
        &self,
        id: &str,
        actor: Actor,
        details: &Value,
    ) -> Result<bool, Error> {
        self.write(Flush::Now, |transaction| {
            let Some(found) = self.find_approval(transaction, id, None, NO_REQUEST)? else {
                return Ok(false);
            };
            if found.status != ApprovalStatus::Approved || found.settled {
                return Ok(false);
            }
            settle(transaction, &found)?;
            append(transaction, "run_started", actor, details)?;
            Ok(true)
        })
    }

    /// Deletes the settled approvals from before `oldest`, and each tenant's beyond [`MAX_KEPT`].
    pub(crate) fn expire_approvals(&self, oldest: Time) -> Result<(), Error> {
        let expired = "SELECT id FROM (SELECT id, created, row_number() OVER \
                       (PARTITION BY tenant ORDER BY created DESC) AS place \
                       FROM approvals WHERE settled = 1) WHERE created < ? OR place > ?";
        let values = [oldest.0, MAX_KEPT];
        let has_expired =
            self.read(|reader| Ok(reader.prepare_cached(expired)?.exists(values)?))?;
        if !has_expired {
            return Ok(());
        }
        let delete = format!("DELETE FROM approvals WHERE id IN ({expired})");
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute(&delete, values)?;
            Ok(())
        })
    }
}
