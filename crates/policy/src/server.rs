//! The config file's `[server]` and `[tenants.NAME]`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Count, Error, HumanDuration, Size, named_enum};

use crate::hosts::HostRule;
use crate::policy::Policy;
use crate::profile::DEFAULT_PROFILE;
use crate::sandbox_domain::SandboxDomain;

const HOUR: Duration = Duration::from_secs(3600);
const MAX_NAME_BYTES: usize = 64;

named_enum! {
    /// What a token may do.
    Role, "role" {
        /// Run code and use sandboxes, as its tenant.
        Run = "run",
        /// Decide its tenant's approvals.
        Approve = "approve",
        /// Read every tenant's runs and sandboxes, the audit log and the metrics, and change nothing.
        Audit = "audit" | "auditor",
        /// All of those, for every tenant. It also ends their runs and sandboxes, and reloads the config.
        Admin = "admin",
    }
}

named_enum! {
    /// Where a request for a person's approval stands.
    ApprovalStatus, "status" {
        Pending = "pending",
        Approved = "approved",
        Denied = "denied",
        /// No one decided in time.
        Expired = "expired",
        /// Its policy changed, or it could no longer run as it was asked.
        Voided = "voided",
        /// Its caller cancelled it.
        Withdrawn = "withdrawn",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table of server keys")]
pub struct ServerSettings {
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Serve without TLS on an address that is not loopback.
    pub allow_plain_http: bool,
    /// Every name beneath it leads to this server, and stands for a port of a sandbox.
    pub sandbox_domain: Option<SandboxDomain>,
    /// A sandbox that is made through E2B's protocol may have ports that need no token.
    pub public_ports: bool,
    /// The longest that a sandbox may live, and the default.
    pub sandbox_ttl: HumanDuration,
    pub sandbox_idle: HumanDuration,
    /// How long a paused sandbox is kept.
    pub paused_ttl: HumanDuration,
    /// The longest that a background run in a persistent sandbox may take, and the default.
    pub background_timeout: HumanDuration,
    pub result_retention: HumanDuration,
    /// The most that the stored results of each tenant may take.
    pub result_storage: Size,
    /// Keep the code of each run with its result.
    pub keep_code: bool,
    /// Wait for the disk before each run.
    pub flush_audit: bool,
    /// How long audit entries are kept.
    #[serde(deserialize_with = "audit_retention")]
    pub audit_retention: HumanDuration,
    pub shutdown_grace: HumanDuration,
    /// The most instances to keep ready for each tenant, profile and set of limits.
    pub pool: u8,
    /// The memory that all sandboxes together may use. If absent, it follows what the machine has available.
    pub memory_budget: Option<Size>,
    /// How long a run waits for memory.
    pub queue_timeout: HumanDuration,
    /// How long a tenant's resident launcher and Python template serve before they are replaced.
    pub template_lifetime: HumanDuration,
    /// How long a run waits for a person.
    pub approval_timeout: HumanDuration,
    /// The address that is told of each new approval. Such addresses often hold a secret.
    #[serde(skip_serializing)]
    pub webhook_url: Option<String>,
    pub webhook_secret_file: Option<PathBuf>,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7878).into(),
            tls_certificate: None,
            tls_key: None,
            allow_plain_http: false,
            sandbox_domain: None,
            public_ports: false,
            sandbox_ttl: HumanDuration(24 * HOUR),
            sandbox_idle: HumanDuration(HOUR),
            paused_ttl: HumanDuration(30 * 24 * HOUR),
            background_timeout: HumanDuration::MAX,
            result_retention: HumanDuration(7 * 24 * HOUR),
            result_storage: Size(256 << 20),
            keep_code: true,
            flush_audit: false,
            audit_retention: HumanDuration::MAX,
            shutdown_grace: HumanDuration(Duration::from_secs(10)),
            pool: 4,
            memory_budget: None,
            queue_timeout: HumanDuration(Duration::from_secs(120)),
            template_lifetime: HumanDuration(Duration::from_secs(60)),
            approval_timeout: HumanDuration(HOUR / 4),
            webhook_url: None,
            webhook_secret_file: None,
        }
    }
}

/// An address as people type it: `127.0.0.1:7878`, `localhost:7878`, `[::1]:7878`, or a port on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let given = text.trim().to_ascii_lowercase();
    let port = given.strip_prefix("localhost:").unwrap_or(&given);
    if let Ok(port) = port.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    given.parse().map_err(|_| {
        format!(
            "{} is not an address; write one like 127.0.0.1:7878",
            quoted(text)
        )
    })
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    parse_address(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// Refuses `90` and `6m`. Someone who meant days or months would lose the whole log within minutes.
fn audit_retention<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HumanDuration, D::Error> {
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    let amount = text.trim().trim_end_matches(['m', 'M']).trim_end();
    let is_number = |c: char| c.is_ascii_digit() || "._".contains(c);
    if amount.chars().all(is_number) {
        return Err(serde::de::Error::custom(format!(
            "{} has no clear unit; write it like 90d, 1y or 30min, or `none` to keep every entry",
            quoted(&text)
        )));
    }
    text.parse().map_err(serde::de::Error::custom)
}

/// A tenant that the file does not name gets the defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields, default, expecting = "a table of tenant keys")]
#[schema(as = Quotas)]
pub struct Tenant {
    /// The profiles that it may name. The first is used when it names none.
    pub profiles: Vec<String>,
    pub sandboxes: Count,
    pub snapshots: Count,
    /// Runs at one time. It may have as many file calls beside them.
    pub concurrent_runs: Count,
    pub requests_per_second: Count,
    pub pending_approvals: Count,
    #[serde(skip_serializing)]
    #[schema(ignore)]
    pub registries: TenantRegistries,
}

/// How a server pulls images for a tenant.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table of registry keys")]
pub struct TenantRegistries {
    /// A file in the form of Docker's config.json.
    pub logins: Option<PathBuf>,
    /// The hosts that a pull may reach although their addresses are not public.
    pub private_hosts: Vec<HostRule>,
    /// The most that the tenant's images may take.
    pub storage: Size,
}

impl TenantRegistries {
    /// A registry that the operator has written in a pattern is meant to be reached, whatever its address.
    pub fn with_hosts_of(mut self, policy: &Policy) -> Self {
        let named = policy.images.iter().filter_map(|pattern| pattern.host());
        self.private_hosts.extend(named);
        self
    }
}

impl Default for TenantRegistries {
    fn default() -> Self {
        Self {
            logins: None,
            private_hosts: Vec::new(),
            storage: Size(128 << 30),
        }
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self {
            profiles: vec![DEFAULT_PROFILE.into()],
            sandboxes: Count(1024),
            snapshots: Count(32),
            concurrent_runs: Count(64),
            requests_per_second: Count(5000),
            pending_approvals: Count(100),
            registries: TenantRegistries::default(),
        }
    }
}

pub fn check_tenant(name: &str) -> Result<(), Error> {
    let plain = |c: char| c.is_alphanumeric() || "._-@".contains(c);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(plain) {
        let remedy = format!("use 1 to {MAX_NAME_BYTES} letters, digits and . _ - @");
        return Err(Error::invalid(
            format!("{} is not a name for a tenant", quoted(name)),
            remedy,
        ));
    }
    Ok(())
}
