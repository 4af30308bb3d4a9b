//! A config as a flat list of keys and values, for the audit log to compare.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::Config;

#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    Plain(Value),
    /// A value that may be compared, but never shown.
    Secret(String),
}

impl Config {
    /// Every value in force, defaults included, by a key such as `profiles.default.limits.memory`.
    pub fn settings(&self) -> BTreeMap<String, Setting> {
        let mut settings = BTreeMap::new();
        // A path that is not UTF-8 has no JSON form.
        flatten(
            "server".into(),
            serde_json::to_value(&self.server).unwrap_or_default(),
            &mut settings,
        );
        if let Some(url) = &self.server.webhook_url {
            settings.insert("server.webhook_url".into(), Setting::Secret(url.clone()));
        }
        flatten(
            "tenants".into(),
            serde_json::json!(self.tenants),
            &mut settings,
        );
        for (name, policy) in self.profiles() {
            flatten(
                format!("profiles.{name}"),
                serde_json::json!(policy),
                &mut settings,
            );
            settings.remove(&format!("profiles.{name}.env"));
            for (variable, value) in &policy.env {
                settings.insert(
                    format!("profiles.{name}.env.{variable}"),
                    Setting::Secret(value.clone()),
                );
            }
        }
        settings
    }
}

fn flatten(key: String, value: Value, settings: &mut BTreeMap<String, Setting>) {
    match value {
        Value::Object(table) => {
            for (name, value) in table {
                flatten(format!("{key}.{name}"), value, settings);
            }
        }
        Value::Null => {}
        value => {
            settings.insert(key, Setting::Plain(value));
        }
    }
}
