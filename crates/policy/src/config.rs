//! The TOML file: top-level keys are the default profile, and `[profiles.NAME]` starts from it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration};
use toml::{Table, Value};

use crate::profile::{PathBase, Profile};
use crate::{Policy, ServerSettings, Tenant, check_tenant};

pub const MAX_CONFIG_BYTES: usize = 1 << 20;
pub(crate) const DEFAULT_PROFILE: &str = "default";
/// Tables whose keys are the user's own names, and so keep their letter case.
const NAME_TABLES: [&str; 4] = ["env", "profiles", "secrets", "tenants"];

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    profiles: BTreeMap<String, Policy>,
    pub(crate) tenants: BTreeMap<String, Tenant>,
    unnamed_tenant: Tenant,
    pub server: ServerSettings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            profiles: [(DEFAULT_PROFILE.into(), Policy::default())].into(),
            tenants: BTreeMap::new(),
            unnamed_tenant: Tenant::default(),
            server: ServerSettings::default(),
        }
    }
}

impl Config {
    /// Relative paths start from the folder of `file`, and `~` is `home`.
    pub fn parse(text: &str, file: &Path, home: Option<&Path>) -> Result<Self, Error> {
        let paths = PathBase {
            folder: file.parent().unwrap_or(file),
            home,
        };
        Self::from_text(text, &paths).map_err(|refusal| Error {
            message: format!("{}: {}", file.display(), refusal.message),
            ..refusal
        })
    }

    fn from_text(text: &str, paths: &PathBase) -> Result<Self, Error> {
        let mut top = fold_keys(parse_toml(text)?, false)?;
        let named: BTreeMap<String, Profile> = take_section(&mut top, "profiles")?;
        let tenants: BTreeMap<String, Tenant> = take_section(&mut top, "tenants")?;
        let mut server: ServerSettings = take_section(&mut top, "server")?;
        let files = [
            &mut server.tls_certificate,
            &mut server.tls_key,
            &mut server.webhook_secret_file,
        ];
        for path in files.into_iter().flatten() {
            *path = paths.absolute(path.clone())?;
        }
        if named.contains_key(DEFAULT_PROFILE) {
            let remedy = "the top-level keys are the default profile: move its keys there";
            return Err(Error::invalid(
                "`profiles.default` cannot be defined",
                remedy,
            ));
        }
        let default =
            read_keys::<Profile>(Value::Table(top), "")?.over(Policy::default(), paths)?;
        let mut profiles = BTreeMap::new();
        for (name, profile) in named {
            let policy = profile
                .over(default.clone(), paths)
                .map_err(|refusal| Error {
                    message: format!("profile {}: {}", quoted(&name), refusal.message),
                    ..refusal
                })?;
            profiles.insert(name, policy);
        }
        profiles.insert(DEFAULT_PROFILE.into(), default);
        let config = Self {
            profiles,
            tenants,
            unnamed_tenant: Tenant::default(),
            server,
        };
        for (name, tenant) in &config.tenants {
            check_tenant(name)?;
            let whose = |refusal: Error| Error {
                message: format!("tenant {}: {}", quoted(name), refusal.message),
                ..refusal
            };
            tenant
                .profiles
                .iter()
                .try_for_each(|profile| config.profile(Some(profile)).map(drop).map_err(whose))?;
        }
        Ok(config)
    }

    pub fn profiles(&self) -> impl Iterator<Item = (&str, &Policy)> {
        self.profiles
            .iter()
            .map(|(name, policy)| (name.as_str(), policy))
    }

    pub fn tenant(&self, name: &str) -> &Tenant {
        self.tenants.get(name).unwrap_or(&self.unnamed_tenant)
    }

    /// Whether the file names some tenants, but not this one.
    pub fn overlooks(&self, tenant: &str) -> bool {
        !self.tenants.is_empty() && !self.tenants.contains_key(tenant)
    }

    /// For a private server, whose only tenant is its operator.
    pub fn give_every_profile(&mut self) {
        let named = self.profiles.keys().filter(|name| *name != DEFAULT_PROFILE);
        self.unnamed_tenant.profiles.extend(named.cloned());
    }

    /// For a server that has one client, for whose whole session the operator chose the policy.
    pub fn keep_only(&mut self, policy: Policy) {
        let (lasting, server) = (
            HumanDuration(Duration::from_secs(3650 * 86_400)),
            self.server.clone(),
        );
        *self = Self {
            profiles: [(DEFAULT_PROFILE.into(), policy)].into(),
            server: ServerSettings {
                sandbox_ttl: lasting,
                sandbox_idle: lasting,
                ..server
            },
            ..Self::default()
        };
    }

    /// A profile that the operator gave this tenant. Others are denied alike, whether they exist or not.
    pub fn profile_for(&self, tenant: &str, name: Option<&str>) -> Result<(&str, &Policy), Error> {
        let given = &self.tenant(tenant).profiles;
        let chosen = given
            .iter()
            .find(|profile| name.is_none_or(|name| name == *profile))
            .ok_or_else(|| {
                let message = format!(
                    "this tenant has no profile {}",
                    name.map_or("at all".into(), quoted)
                );
                Error::new(
                    Code::Denied,
                    message,
                    "GET /v1/runtime lists the profiles that the operator has given it",
                )
            })?;
        Ok((chosen, self.profile(Some(chosen))?))
    }

    pub fn profile(&self, name: Option<&str>) -> Result<&Policy, Error> {
        let name = name.unwrap_or(DEFAULT_PROFILE);
        self.profiles.get(name).ok_or_else(|| {
            let known: Vec<&str> = self.profiles.keys().map(String::as_str).collect();
            Error::invalid(
                format!("there is no profile named {}", quoted(name)),
                format!(
                    "choose one of {}, or define it in the file given to --config",
                    known.join(", ")
                ),
            )
        })
    }
}

fn parse_toml(text: &str) -> Result<Table, Error> {
    text.parse().map_err(|error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        // Only the key is shown: a value may be a secret.
        let key = text.lines().nth(line - 1).and_then(|line| line.split('=').next()).unwrap_or_default();
        Error::invalid(
            format!("line {line}, at {}: {}", quoted(key.trim()), error.message()),
            "write TOML: one `key = value` a line, with text in straight quotes, as in memory = \"512M\"",
        )
    })
}

/// Lower-cases keys at every depth, except the names that users chose.
fn fold_keys(table: Table, keys_are_names: bool) -> Result<Table, Error> {
    let mut folded = Table::new();
    for (key, value) in table {
        let key = if keys_are_names {
            key
        } else {
            key.to_ascii_lowercase()
        };
        let value = match value {
            Value::Table(inner) => Value::Table(fold_keys(
                inner,
                !keys_are_names && NAME_TABLES.contains(&key.as_str()),
            )?),
            other => other,
        };
        if folded.insert(key.clone(), value).is_some() {
            let message = format!(
                "the key {} is given twice, in different letter case",
                quoted(&key)
            );
            return Err(Error::invalid(message, "keep one of them"));
        }
    }
    Ok(folded)
}

fn take_section<T: DeserializeOwned + Default>(top: &mut Table, name: &str) -> Result<T, Error> {
    top.remove(name)
        .map_or(Ok(T::default()), |section| read_keys(section, name))
}

fn read_keys<T: DeserializeOwned>(value: Value, section: &str) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let key = format!("{section}.{}", error.path());
        let mut cause = error
            .inner()
            .message()
            .replace("unknown field", "unknown key");
        // The usual message quotes the value, which may be a secret.
        if key.split('.').any(|step| step == "env") {
            cause = "expected a table of text, as in env = { NAME = \"value\" }".into();
        } else if key.split('.').any(|step| step == "secrets") && !cause.contains("unknown key") {
            cause = "expected a table with host, and file or variable".into();
        }
        Error::invalid(
            format!("{}: {cause}", quoted(key.trim_matches('.'))),
            "correct or remove it",
        )
    })
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use shutfast_api::{BackendName, Count, Size};

    use super::*;

    fn parse(text: &str) -> Result<Config, Error> {
        Config::parse(
            text,
            Path::new("/etc/box/policy.toml"),
            Some(Path::new("/home/ada")),
        )
    }

    #[test]
    fn a_profile_starts_from_the_top_level_keys() {
        let config = parse(
            "limits = { memory = '2G', pids = 9 }\nfilesystem.read = ['data', '~/notes']\n\
             [profiles.Small]\nlimits.memory = '64mb'\nfilesystem.read = []",
        )
        .unwrap();
        assert_eq!(
            config.profile(None).unwrap().read,
            ["/etc/box/data", "/home/ada/notes"].map(PathBuf::from)
        );
        let small = config.profile(Some("Small")).unwrap();
        assert_eq!(
            (small.limits.memory, small.limits.pids),
            (Size(64 << 20), Count(9))
        );
        assert!(small.read.is_empty());
    }

    #[test]
    fn letter_case_matters_only_in_names() {
        let config = parse("Backend = 'NATIVE'\r\n[Env]\r\nMixed = 'Case'\r\n").unwrap();
        let policy = config.profile(None).unwrap();
        assert_eq!(
            (policy.backend, policy.env["Mixed"].as_str()),
            (BackendName::Native, "Case")
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, named) in [
            ("limits.memroy = '1G'", "memroy"),
            ("[profiles.a]\nbakend = 'auto'", "profiles.a.bakend"),
            ("limits.pids = 0", "limits.pids"),
            ("limits.disk = 'lots'", "`lots` is not a size"),
            ("waive = ['everything']", "unknown guarantee `everything`"),
            ("\nlimits.memory = 1G", "line 2"),
            ("backend = 'auto'\nBACKEND = 'host'", "given twice"),
        ] {
            let refusal = parse(text).unwrap_err();
            assert!(refusal.message.contains(named), "{text}: {refusal}");
        }
    }

    #[test]
    fn deep_nesting_is_refused_without_a_crash() {
        assert!(parse(&format!("a = {}", "[".repeat(100_000))).is_err());
        assert!(parse(&format!("{}b = 1", "a.".repeat(100_000))).is_err());
    }
}
