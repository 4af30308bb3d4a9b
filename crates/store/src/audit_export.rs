//! Exports the audit log as JSON lines, and verifies such files.
//!
//! Each line has all that its hash covers, and a file has no header. So consecutive exports can be concatenated.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};

use crate::audit_chain::{AuditHead, AuditRow, AuditVerdict, ChainCheck, SELECT};
use crate::audit_retention::start_of_log;
use crate::database::Store;

/// Each page is a read of its own, so that a slow consumer does not hold back the server's checkpoints.
const PAGE_SIZE: u32 = 1000;
/// The longest entry is that of a change to a whole config file.
const MAX_LINE_BYTES: u64 = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExportedEntry {
    previous: String,
    seq: i64,
    time: i64,
    event: String,
    tenant: Option<String>,
    token: Option<String>,
    /// JSON, kept as text because the hash covers its exact bytes.
    details: String,
    hash: String,
}

impl ExportedEntry {
    fn new(previous: String, row: AuditRow) -> Self {
        Self {
            previous,
            seq: row.seq,
            time: row.time,
            event: row.event,
            tenant: row.tenant,
            token: row.token,
            details: row.details,
            hash: row.hash,
        }
    }

    /// The entry that this one claims to follow, and its own row.
    fn split(self) -> (AuditHead, AuditRow) {
        let previous = AuditHead {
            seq: self.seq.saturating_sub(1),
            hash: self.previous,
        };
        let row = AuditRow {
            seq: self.seq,
            time: self.time,
            event: self.event,
            tenant: self.tenant,
            token: self.token,
            details: self.details,
            hash: self.hash,
        };
        (previous, row)
    }
}

impl Store {
    /// Gives `write_line` each entry that follows `after`, or else every entry, and checks them on the way.
    /// A broken log is exported as it is, so that the file shows the same fault.
    pub fn export_audit(
        &self,
        after: Option<&AuditHead>,
        mut write_line: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<AuditVerdict, Error> {
        let end = self.audit_head()?;
        let start = match after {
            Some(after) => after.clone(),
            None => self.read(start_of_log)?,
        };
        if start.seq >= end.seq {
            // There is nothing to export, but the log may have been cut or rewritten.
            let checked = ChainCheck::new(end, Some(&start));
            return checked.finish();
        }
        let mut check = ChainCheck::new(start, None);
        loop {
            let page = self.page_to_export(check.head().seq, end.seq)?;
            if page.is_empty() {
                return check.finish();
            }
            for row in page {
                let previous = check.head().hash.clone();
                check.add(&row);
                let entry = ExportedEntry::new(previous, row);
                write_line(&serde_json::to_string(&entry).expect("an entry is plain data"))?;
            }
        }
    }

    fn page_to_export(&self, after: i64, end: i64) -> Result<Vec<AuditRow>, Error> {
        let sql = format!("{SELECT} WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT {PAGE_SIZE}");
        self.read(|reader| {
            let snapshot = reader.unchecked_transaction()?;
            let start = start_of_log(&snapshot)?;
            if start.seq > after && after < end {
                return Err(trimmed_before_export(after + 1, start.seq).into());
            }
            let mut query = snapshot.prepare_cached(&sql)?;
            let rows = query.query_map([after, end], AuditRow::read)?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
    }
}

fn trimmed_before_export(first: i64, last: i64) -> Error {
    Error::new(
        Code::NotFound,
        format!("entries {first} to {last} were trimmed before they were exported"),
        "export what is left without --after, and export more often than server.audit_retention",
    )
}

/// Checks that `files` hold one unbroken chain, which passes through the `saved` head.
pub fn verify_audit_exports(
    files: &[PathBuf],
    saved: Option<&AuditHead>,
) -> Result<AuditVerdict, Error> {
    let mut check = None;
    for path in files {
        let fault = check_file(path, saved, &mut check).map_err(|error| {
            Error::invalid(
                format!(
                    "{} cannot be read: {error}",
                    quoted(&path.to_string_lossy())
                ),
                "give a file that `shutfast audit export` wrote",
            )
        })?;
        if let Some((line, fault)) = fault {
            let name = quoted(&path.to_string_lossy());
            return Ok(AuditVerdict::Broken(format!(
                "{name}, line {line}: {fault}"
            )));
        }
    }
    match check {
        Some(check) => check.finish(),
        None => Err(Error::invalid(
            "the export has no entries",
            "give the earlier exports with it",
        )),
    }
}

/// Adds a file's entries to `check`, which the very first entry creates. Returns the first fault, with its line.
fn check_file<'a>(
    path: &Path,
    saved: Option<&'a AuditHead>,
    check: &mut Option<ChainCheck<'a>>,
) -> io::Result<Option<(u64, String)>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut line = Vec::new();
    let mut number = 0;
    loop {
        number += 1;
        line.clear();
        if (&mut file)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)?
            == 0
        {
            return Ok(None);
        }
        let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        if text.trim_ascii().is_empty() {
            continue;
        }
        let Ok(entry) = serde_json::from_slice::<ExportedEntry>(text) else {
            let fault = "it is not a whole entry in UTF-8, as `shutfast audit export` writes one";
            return Ok(Some((number, fault.into())));
        };
        let (previous, row) = entry.split();
        let check = check.get_or_insert_with(|| match previous.seq {
            ..=0 => ChainCheck::new(AuditHead::of_empty_log(), saved),
            _ => ChainCheck::new(previous.clone(), saved),
        });
        let is_linked = previous == *check.head();
        check.add(&row);
        if let Some(fault) = check.fault() {
            return Ok(Some((number, fault.into())));
        }
        if !is_linked {
            return Ok(Some((number, format!("entry {} was changed", row.seq))));
        }
    }
}
