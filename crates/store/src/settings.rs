//! Records what each new config changes.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::Connection;
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_policy::Setting;

use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::ids::{digest, random_hex};
use crate::rows::lossy_text;

/// A stored secret starts with this, which no JSON value does. A salt and a digest follow.
const SECRET_PREFIX: &str = "secret ";

impl Store {
    /// Makes `settings` the ones in force, and audits each difference with its old and new value.
    pub fn record_config(
        &self,
        settings: &BTreeMap<String, Setting>,
        check_reason: &str,
        actor: Actor,
    ) -> Result<(), Error> {
        let fresh_salt = random_hex::<16>()?;
        self.write(Flush::Now, |transaction| {
            let before = stored_settings(transaction)?;
            let keys: BTreeSet<_> = before.keys().chain(settings.keys()).collect();
            let mut changes = Vec::new();
            for key in keys {
                let old = before.get(key).map(String::as_str);
                // A secret keeps its salt, so that the same value gives the same digest.
                let salt = old.and_then(salt_of).unwrap_or(&fresh_salt);
                let new = settings.get(key).map(|setting| encode(setting, salt));
                let new = new.as_deref();
                if old != new {
                    save(transaction, key, new)?;
                    changes
                        .push(json!({ "key": key, "old": old.map(shown), "new": new.map(shown) }));
                }
            }
            let event = if changes.is_empty() {
                "config_unchanged"
            } else {
                "config_changed"
            };
            let details = json!({ "on": check_reason, "changes": changes });
            append(transaction, event, actor, &details)
        })
    }
}

/// A damaged value is read as well as it can be. It then counts as changed, and is replaced.
fn stored_settings(connection: &Connection) -> rusqlite::Result<BTreeMap<String, String>> {
    let mut query = connection.prepare("SELECT key, value FROM settings")?;
    let settings = query.query_map([], |row| {
        let key = lossy_text(row, 0)?.unwrap_or_default();
        let value = lossy_text(row, 1)?.unwrap_or_default();
        Ok((key, value))
    })?;
    settings.collect()
}

fn save(connection: &Connection, key: &str, value: Option<&str>) -> rusqlite::Result<()> {
    match value {
        Some(value) => connection.execute("REPLACE INTO settings VALUES (?, ?)", [key, value])?,
        None => connection.execute("DELETE FROM settings WHERE key = ?", [key])?,
    };
    Ok(())
}

fn encode(setting: &Setting, salt: &str) -> String {
    match setting {
        Setting::Plain(value) => value.to_string(),
        Setting::Secret(value) => {
            let salted_digest = digest(format!("{salt}{value}"));
            format!("{SECRET_PREFIX}{salt} {salted_digest}")
        }
    }
}

fn salt_of(stored: &str) -> Option<&str> {
    stored.strip_prefix(SECRET_PREFIX)?.split(' ').next()
}

/// A stored value as the audit log shows it. Whatever is not JSON may be a secret.
fn shown(stored: &str) -> Value {
    serde_json::from_str(stored).unwrap_or_else(|_| "(secret)".into())
}
