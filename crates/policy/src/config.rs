//! The TOML file: top-level keys are the default profile, and `[profiles.NAME]` starts from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Entrance, Error, HumanDuration, Vocabulary};
use toml::Value;

use crate::policy::Policy;
use crate::profile::{DEFAULT_PROFILE, PathBase, ProfileKeys};
use crate::server::{ServerSettings, Tenant, check_tenant};
use crate::toml_file::{self, read_keys, take_section};

pub const MAX_CONFIG_BYTES: usize = 1 << 20;
/// A time that no session of one client outlasts.
const TEN_YEARS: HumanDuration = HumanDuration(Duration::from_secs(3650 * 86_400));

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
    /// Parses a config file. Relative paths start from the folder of `file`, and `~` is `home`.
    pub fn parse(text: &str, file: &Path, home: Option<&Path>) -> Result<Self, Error> {
        let paths = PathBase {
            folder: file.parent().unwrap_or(file),
            home,
        };
        Self::from_text(text, &paths).map_err(|error| match Entrance::current().vocabulary() {
            Vocabulary::Keywords => error,
            _ => prefixed(&file.display().to_string(), error),
        })
    }

    fn from_text(text: &str, paths: &PathBase) -> Result<Self, Error> {
        let mut top = toml_file::parse(text)?;
        let named: BTreeMap<String, ProfileKeys> = take_section(&mut top, "profiles")?;
        let mut tenants: BTreeMap<String, Tenant> = take_section(&mut top, "tenants")?;
        let mut server: ServerSettings = take_section(&mut top, "server")?;
        let files = [
            &mut server.tls_certificate,
            &mut server.tls_key,
            &mut server.webhook_secret_file,
        ];
        let logins = tenants
            .values_mut()
            .map(|tenant| &mut tenant.registries.logins);
        for path in files.into_iter().chain(logins).flatten() {
            *path = paths.absolute(path.clone())?;
        }
        if named.contains_key(DEFAULT_PROFILE) {
            let remedy = "the top-level keys are the default profile: move its keys there";
            return Err(Error::invalid(
                "`profiles.default` cannot be defined",
                remedy,
            ));
        }
        let top_level: ProfileKeys = read_keys(Value::Table(top), "")?;
        let default = top_level.over(Policy::default(), paths)?;
        let mut profiles = BTreeMap::new();
        for (name, profile) in named {
            let policy = profile
                .over(default.clone(), paths)
                .map_err(|error| prefixed(&format!("profile {}", quoted(&name)), error))?;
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
            for profile in &tenant.profiles {
                config
                    .profile(Some(profile))
                    .map_err(|error| prefixed(&format!("tenant {}", quoted(name)), error))?;
            }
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

    /// The files that hold tenants' logins to registries.
    pub fn login_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.tenants
            .values()
            .filter_map(|tenant| tenant.registries.logins.as_ref())
    }

    /// Whether the file names some tenants, but not this one.
    pub fn omits_tenant(&self, tenant: &str) -> bool {
        !self.tenants.is_empty() && !self.tenants.contains_key(tenant)
    }

    /// Lets tenants that the file does not name use every profile. A private server's only tenant is its operator.
    pub fn give_every_profile(&mut self) {
        let named = self.profiles.keys().filter(|name| *name != DEFAULT_PROFILE);
        self.unnamed_tenant.profiles.extend(named.cloned());
    }

    /// Makes `policy` the only profile, with sandboxes that never expire. This suits a server with one client.
    pub fn keep_only(&mut self, policy: Policy) {
        let server = ServerSettings {
            sandbox_ttl: TEN_YEARS,
            sandbox_idle: TEN_YEARS,
            paused_ttl: TEN_YEARS,
            ..self.server.clone()
        };
        *self = Self {
            profiles: [(DEFAULT_PROFILE.into(), policy)].into(),
            server,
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

/// Says which file, profile or tenant an error is about.
fn prefixed(subject: &str, error: Error) -> Error {
    Error {
        message: format!("{subject}: {}", error.message),
        ..error
    }
}

#[cfg(test)]
mod tests {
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
            let error = parse(text).unwrap_err();
            assert!(error.message.contains(named), "{text}: {error}");
        }
    }

    #[test]
    fn a_mistake_in_a_secret_names_its_key_and_never_its_value() {
        for table in ["network.secrets", "profiles.a.network.secrets"] {
            let message = |text| parse(&format!("{table}{text}")).unwrap_err().message;
            assert!(message(".KEY.valeu = '12345'").contains("unknown key `valeu`"));
            for text in [
                " = '12345'",
                ".KEY = '12345'",
                ".KEY = [12345]",
                ".KEY.host = 12345",
                ".KEY = 'unknown key 12345'",
            ] {
                assert!(!message(text).contains("12345"), "{text}");
            }
        }
    }

    #[test]
    fn deep_nesting_is_refused_without_a_crash() {
        assert!(parse(&format!("a = {}", "[".repeat(100_000))).is_err());
        assert!(parse(&format!("{}b = 1", "a.".repeat(100_000))).is_err());
    }
}
