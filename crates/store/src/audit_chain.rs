//! The audit log's hash chain. Each entry's hash covers the one before it, so no entry can be changed or
//! removed without changing every later hash.

use std::fmt;
use std::str::FromStr;

use rusqlite::Row;
use shutfast_api::{Code, Error};

use crate::ids::digest;
use crate::rows::lossy_text;

pub(crate) const SELECT: &str =
    "SELECT seq, time, event, tenant, token, details, hash, seq AS row FROM audit";

/// The last entry at some moment. Kept elsewhere, it shows whether the log was later cut or rewritten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditHead {
    pub(crate) seq: i64,
    pub(crate) hash: String,
}

/// Consecutive entries of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditSpan {
    /// The entry before the first. Its number is 0 if the span starts where the log did.
    pub after: AuditHead,
    pub head: AuditHead,
}

/// What a check of the hash chain found.
#[derive(Debug, PartialEq, Eq)]
pub enum AuditVerdict {
    Intact(AuditSpan),
    /// A description of the first fault.
    Broken(String),
}

/// An entry as it is stored.
pub(crate) struct AuditRow {
    pub seq: i64,
    pub time: i64,
    pub event: String,
    pub tenant: Option<String>,
    pub token: Option<String>,
    pub details: String,
    pub hash: String,
}

/// Checks entries one after another, and remembers the first fault.
pub(crate) struct ChainCheck<'a> {
    span: AuditSpan,
    saved: Option<&'a AuditHead>,
    fault: Option<String>,
}

impl AuditRow {
    /// Damaged text is read as well as it can be. It then no longer matches its hash.
    pub fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            seq: row.get(0)?,
            time: row.get(1)?,
            event: lossy_text(row, 2)?.unwrap_or_default(),
            tenant: lossy_text(row, 3)?,
            token: lossy_text(row, 4)?,
            details: lossy_text(row, 5)?.unwrap_or_default(),
            hash: lossy_text(row, 6)?.unwrap_or_default(),
        })
    }

    /// The hash that this entry must have if it follows one with the hash `previous`.
    pub fn hash_after(&self, previous: &str) -> String {
        let covered = (
            previous,
            self.seq,
            self.time,
            &self.event,
            &self.tenant,
            &self.token,
            &self.details,
        );
        digest(serde_json::to_string(&covered).expect("an entry is plain data"))
    }
}

impl<'a> ChainCheck<'a> {
    /// The first entry must follow `after`, and the chain must pass through `saved`.
    pub fn new(after: AuditHead, saved: Option<&'a AuditHead>) -> Self {
        let mut check = Self {
            span: AuditSpan {
                head: after.clone(),
                after,
            },
            saved,
            fault: None,
        };
        check.fault = check.contradiction_of_saved_head();
        check
    }

    /// The last entry that was added, whether or not it was sound.
    pub fn head(&self) -> &AuditHead {
        &self.span.head
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    pub fn add(&mut self, row: &AuditRow) {
        let fault = self.fault_of(row);
        self.span.head = AuditHead {
            seq: row.seq,
            hash: row.hash.clone(),
        };
        if self.fault.is_none() {
            self.fault = fault.or_else(|| self.contradiction_of_saved_head());
        }
    }

    fn fault_of(&self, row: &AuditRow) -> Option<String> {
        let last = self.head();
        let seq = last.seq.saturating_add(1);
        if row.seq > seq {
            Some(format!("entry {seq} was removed"))
        } else if row.seq < seq {
            Some(format!(
                "entry {} is repeated or out of order: it comes after entry {}",
                row.seq, last.seq
            ))
        } else if row.hash_after(&last.hash) != row.hash {
            Some(format!("entry {seq} was changed"))
        } else {
            None
        }
    }

    fn contradiction_of_saved_head(&self) -> Option<String> {
        let saved = self.saved?;
        let seq = saved.seq;
        (seq == self.head().seq && saved != self.head())
            .then(|| format!("entry {seq} is not the saved head: the log was rewritten"))
    }

    /// It is an error if the saved head is older than every entry, since a rewritten log could claim that too.
    pub fn finish(self) -> Result<AuditVerdict, Error> {
        if let Some(fault) = self.fault {
            return Ok(AuditVerdict::Broken(fault));
        }
        let AuditSpan { after, head } = &self.span;
        match self.saved {
            Some(saved) if saved.seq > head.seq => Ok(AuditVerdict::Broken(format!(
                "the log was cut: it ends at entry {}, and the saved head is {}",
                head.seq, saved.seq
            ))),
            Some(saved) if saved.seq < after.seq => Err(Error::new(
                Code::NotFound,
                format!(
                    "the saved head {} cannot be checked: the entries up to {} were trimmed, or are in an earlier export",
                    saved.seq, after.seq
                ),
                "give a newer head, or check this one with --file against the export that holds it",
            )),
            _ => Ok(AuditVerdict::Intact(self.span)),
        }
    }
}

impl AuditSpan {
    pub fn entries(&self) -> i64 {
        self.head.seq - self.after.seq
    }
}

impl AuditHead {
    pub(crate) fn of_empty_log() -> Self {
        Self {
            seq: 0,
            hash: "0".repeat(64),
        }
    }

    pub fn entries(&self) -> i64 {
        self.seq
    }
}

impl fmt::Display for AuditHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.seq, self.hash)
    }
}

impl FromStr for AuditHead {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give NUMBER:HASH, as `shutfast audit head` prints it";
        let (seq, hash) = text.trim().split_once(':').ok_or(EXPECTED)?;
        let seq: i64 = seq.parse().map_err(|_| EXPECTED)?;
        let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        if seq < 0 || !is_hash {
            return Err(EXPECTED);
        }
        Ok(Self {
            seq,
            hash: hash.to_ascii_lowercase(),
        })
    }
}
