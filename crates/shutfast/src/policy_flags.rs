//! The operator's policy: a profile of the config file, with the flags laid over it.

use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Count, Cpus, Error, Guarantee, HumanDuration, Size};
use shutfast_policy::{
    HostRule, LimitChanges, Policy, Secret, SecretSource, check_module, check_variable,
    hide_patterns,
};
use shutfast_runtime::load_config;

const ACCESS: &str = "What the code may touch";
const LIMITS: &str = "Limits, for the whole process tree";
const POLICY: &str = "Policy";

#[derive(Args)]
pub struct PolicyFlags {
    /// Work in this host folder, which is writable; /workspace leads to it
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = ACCESS)]
    workspace: Option<PathBuf>,
    /// Show a host path at its own place, read-only
    #[arg(long, value_name = "PATH", help_heading = ACCESS)]
    read: Vec<PathBuf>,
    /// Show a host path at its own place, writable
    #[arg(long, value_name = "PATH", help_heading = ACCESS)]
    write: Vec<PathBuf>,
    /// Hide what matches in the grants, as in .gitignore; .env files and credentials are hidden already
    #[arg(long, value_name = "PATH", help_heading = ACCESS)]
    hide: Vec<String>,
    /// Set a variable; with no value, pass on your own
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = ACCESS)]
    env: Vec<String>,
    /// Reach this host, through shutfast's proxy: a name, *.name or address; ports 80 and 443 unless one is given
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', help_heading = ACCESS)]
    allow_host: Vec<HostRule>,
    /// Allow a host, and send it your variable NAME in the Authorization header; code sees only a placeholder
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = ACCESS)]
    secret: Vec<String>,
    /// The Python to use, such as a venv's; its folders are shown read-only
    #[arg(long, value_name = "PATH", value_hint = ValueHint::ExecutablePath, help_heading = ACCESS)]
    python: Option<PathBuf>,
    /// Fork Python from a template that has imported this, so that runs after the first start warm
    #[arg(long, value_name = "MODULE", value_delimiter = ',', help_heading = POLICY)]
    pub preload: Vec<String>,

    /// Wall-clock time [default: 60s]
    #[arg(long, value_name = "TIME", allow_negative_numbers = true, help_heading = LIMITS)]
    timeout: Option<HumanDuration>,
    /// Memory, with files outside the granted folders [default: 1G]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = LIMITS)]
    memory: Option<Size>,
    /// Processes and threads [default: 256]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = LIMITS)]
    pids: Option<Count>,
    /// Files that the run adds [default: 512M, and 32G in granted folders]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = LIMITS)]
    disk: Option<Size>,
    /// Output that a result holds; a stream is never cut [default: 16M]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, help_heading = LIMITS)]
    output_limit: Option<Size>,
    /// CPUs' worth of time, such as 0.5 or 2 [default: no limit]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = LIMITS)]
    cpus: Option<Cpus>,

    /// Read the policy from this TOML file; flags add to it
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = POLICY)]
    pub config: Option<PathBuf>,
    /// Use this profile of the config file
    #[arg(long, value_name = "NAME", help_heading = POLICY)]
    profile: Option<String>,
    /// auto, native, landlock, docker, podman, nerdctl, kubernetes, remote or host [default: auto]
    #[arg(long, value_name = "NAME", help_heading = POLICY)]
    backend: Option<BackendName>,
    /// Run in this container image
    #[arg(long, value_name = "REF", help_heading = POLICY)]
    image: Option<String>,
    /// With --image: the engine's runtime, such as runsc for gVisor
    #[arg(long, value_name = "NAME", help_heading = POLICY)]
    runtime: Option<String>,
    /// Do without filesystem, network, processes, privileges, syscalls, memory, pids, disk or cpu
    #[arg(long, value_name = "GUARANTEE", value_delimiter = ',', help_heading = POLICY)]
    waive: Vec<Guarantee>,
    /// Allow `--backend host`, which confines nothing
    #[arg(long, help_heading = POLICY)]
    pub unsafe_host: bool,
}

impl PolicyFlags {
    /// The policy, and the files that must stay out of every sandbox's reach.
    pub fn resolve(self) -> Result<(Policy, Vec<PathBuf>), Error> {
        if self.config.is_none()
            && self
                .profile
                .as_deref()
                .is_some_and(|name| name != "default")
        {
            let message = format!(
                "the profile {} needs a config file",
                quoted(&self.profile.unwrap_or_default())
            );
            return Err(Error::invalid(
                message,
                "name the file that defines it with --config",
            ));
        }
        let (config, private) = self
            .config
            .as_deref()
            .map(load_config)
            .transpose()?
            .unwrap_or_default();
        let mut policy = config.profile(self.profile.as_deref())?.clone();
        policy.backend = self.backend.unwrap_or(policy.backend);
        (policy.image, policy.runtime) =
            (self.image.or(policy.image), self.runtime.or(policy.runtime));
        policy.waive.extend(self.waive);
        policy.workspace = self
            .workspace
            .as_deref()
            .map(absolute)
            .transpose()?
            .or(policy.workspace);
        // A bare name is looked up on the PATH.
        let python = self.python.map(|path| {
            if path.components().count() > 1 {
                absolute(&path)
            } else {
                Ok(path)
            }
        });
        policy.python = python.transpose()?.or(policy.python);
        for (given, granted) in [
            (self.read, &mut policy.read),
            (self.write, &mut policy.write),
        ] {
            granted.extend(
                given
                    .iter()
                    .map(|path| absolute(path))
                    .collect::<Result<Vec<_>, _>>()?,
            );
        }
        for pattern in &self.hide {
            let here = absolute(Path::new("."))?;
            policy.hide.extend(hide_patterns(
                pattern,
                &here,
                std::env::home_dir().as_deref(),
            )?);
        }
        policy.preload.extend(
            self.preload
                .iter()
                .map(|name| check_module(name))
                .collect::<Result<Vec<_>, _>>()?,
        );
        policy.network.allow.extend(self.allow_host);
        for (name, secret) in self
            .secret
            .iter()
            .map(|given| secret(given))
            .collect::<Result<Vec<_>, _>>()?
        {
            policy
                .network
                .allow
                .extend((!policy.network.allows(&secret.host)).then(|| secret.host.grant()));
            if policy
                .network
                .secrets
                .insert(name.clone(), secret)
                .is_some()
            {
                let message = format!("the secret {} is given twice", quoted(&name));
                return Err(Error::invalid(
                    message,
                    "a secret has one host: give the other its own name",
                ));
            }
        }
        policy.env.extend(
            self.env
                .iter()
                .map(|given| variable(given))
                .collect::<Result<Vec<_>, _>>()?,
        );
        let Self {
            timeout,
            memory,
            pids,
            disk,
            output_limit: output,
            cpus,
            ..
        } = self;
        policy.limits = policy.limits.with(LimitChanges {
            timeout,
            memory,
            pids,
            disk,
            output,
            cpus,
        })?;
        Ok((policy, private))
    }
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path).map_err(|error| {
        Error::invalid(
            format!(
                "{} cannot be used: {error}",
                quoted(&path.to_string_lossy())
            ),
            "give its full path",
        )
    })
}

/// The error does not quote it, in case the value was typed in by mistake.
fn secret(given: &str) -> Result<(String, Secret), Error> {
    let (name, host) = given
        .rsplit_once('@')
        .filter(|(name, _)| !name.contains('='))
        .ok_or_else(|| {
            Error::invalid(
                "--secret takes a variable's name and a host",
                "write --secret API_KEY@api.example.com",
            )
        })?;
    Ok((
        name.into(),
        Secret::new(name, host, None, SecretSource::Variable(name.into()))?,
    ))
}

fn variable(given: &str) -> Result<(String, String), Error> {
    let (name, value) = given
        .split_once('=')
        .map_or((given, None), |(name, value)| (name, Some(value)));
    check_variable(name, "")?;
    let value = value
        .map_or_else(|| std::env::var(name), |value| Ok(value.to_owned()))
        .map_err(|error| {
            let cause = if error == std::env::VarError::NotPresent {
                "is not set"
            } else {
                "is not UTF-8"
            };
            Error::invalid(
                format!("the variable {} {cause}", quoted(name)),
                "export it, or write --env NAME=VALUE",
            )
        })?;
    Ok((name.to_owned(), value))
}
