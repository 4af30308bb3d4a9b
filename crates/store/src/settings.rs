//! Records what each new config changes.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::{Row, params};
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_policy::Setting;

use crate::audit::{Actor, append};
use crate::rows::lossy_text;
use crate::{Flush, Store, digest, random_hex};

/// Starts a stored secret, which no JSON value does. A salt and a digest follow.
const SECRET: &str = "secret ";

impl Store {
    /// Makes `settings` the ones in force, and audits each difference with its old and new value.
    pub fn record_config(
        &self,
        settings: &BTreeMap<String, Setting>,
        occasion: &str,
        actor: Actor,
    ) -> Result<(), Error> {
        let fresh_salt = random_hex::<16>()?;
        self.write(Flush::Now, |transaction| {
            let mut query = transaction.prepare("SELECT key, value FROM settings")?;
            // A damaged value counts as one that has changed, and is replaced.
            let setting = |row: &Row| Ok((lossy_text(row, 0)?.unwrap_or_default(), lossy_text(row, 1)?.unwrap_or_default()));
            let before: BTreeMap<String, String> =
                query.query_map([], setting)?.collect::<Result<_, _>>()?;
            let mut changes = Vec::new();
            for key in before.keys().chain(settings.keys()).collect::<BTreeSet<_>>() {
                let old = before.get(key);
                let salt =
                    old.and_then(|old| old.strip_prefix(SECRET)?.split(' ').next()).unwrap_or(&fresh_salt);
                let new = settings.get(key).map(|setting| match setting {
                    Setting::Plain(value) => value.to_string(),
                    Setting::Secret(value) => format!("{SECRET}{salt} {}", digest(format!("{salt}{value}"))),
                });
                if old != new.as_ref() {
                    match &new {
                        Some(new) => {
                            transaction.execute("REPLACE INTO settings VALUES (?, ?)", params![key, new])
                        }
                        None => transaction.execute("DELETE FROM settings WHERE key = ?", [key]),
                    }?;
                    changes
                        .push(json!({ "key": key, "old": old.map(|old| shown(old)), "new": new.as_deref().map(shown) }));
                }
            }
            let event = if changes.is_empty() { "config_unchanged" } else { "config_changed" };
            append(transaction, event, actor, &json!({ "on": occasion, "changes": changes }))
        })
    }
}

fn shown(stored: &str) -> Value {
    serde_json::from_str(stored).unwrap_or_else(|_| "(secret)".into())
}
