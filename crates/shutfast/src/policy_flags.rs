//! The operator's policy: a profile of the config file, with the flags laid over it.

use std::env::VarError;
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Count, Cpus, Error, Guarantee, HumanDuration, Size};
use shutfast_policy::{
    Config, HostRule, LimitChanges, Policy, Secret, SecretSource, check_module, check_variable,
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
    /// Hold back changes to the workspace until you have seen and applied them
    #[arg(long, help_heading = ACCESS)]
    review: bool,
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

    /// Wall-clock time, or `none` [default: 60s]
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
    /// CPU time of all the run's processes together [default: no limit]
    #[arg(long, value_name = "TIME", allow_negative_numbers = true, help_heading = LIMITS)]
    cpu_time: Option<HumanDuration>,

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
    /// Returns the policy, and the files that must stay out of every sandbox's reach.
    pub fn resolve(self) -> Result<(Policy, Vec<PathBuf>), Error> {
        let (config, private) = self.read_config()?;
        let mut policy = config.profile(self.profile.as_deref())?.clone();
        self.apply_backend(&mut policy);
        self.apply_paths(&mut policy)?;
        for name in &self.preload {
            policy.preload.push(check_module(name)?);
        }
        self.apply_network(&mut policy)?;
        for given in &self.env {
            let (name, value) = parse_variable(given)?;
            policy.env.insert(name, value);
        }
        policy.limits = policy.limits.with(LimitChanges {
            timeout: self.timeout,
            memory: self.memory,
            pids: self.pids,
            disk: self.disk,
            output: self.output_limit,
            cpus: self.cpus,
            cpu_time: self.cpu_time,
        })?;
        Ok((policy, private))
    }

    fn read_config(&self) -> Result<(Config, Vec<PathBuf>), Error> {
        if let Some(file) = &self.config {
            return load_config(file);
        }
        if let Some(name) = &self.profile
            && name != "default"
        {
            let message = format!("the profile {} needs a config file", quoted(name));
            return Err(Error::invalid(
                message,
                "name the file that defines it with --config",
            ));
        }
        Ok((Config::default(), Vec::new()))
    }

    fn apply_backend(&self, policy: &mut Policy) {
        if let Some(backend) = self.backend {
            policy.backend = backend;
        }
        if let Some(image) = &self.image {
            policy.image = Some(image.clone());
        }
        if let Some(runtime) = &self.runtime {
            policy.runtime = Some(runtime.clone());
        }
        policy.waive.extend(&self.waive);
    }

    fn apply_paths(&self, policy: &mut Policy) -> Result<(), Error> {
        if let Some(workspace) = &self.workspace {
            policy.workspace = Some(absolute(workspace)?);
        }
        policy.review |= self.review;
        if let Some(python) = &self.python {
            // A bare name is looked up on the PATH.
            let is_bare_name = python.components().count() <= 1;
            policy.python = Some(if is_bare_name {
                python.clone()
            } else {
                absolute(python)?
            });
        }
        for path in &self.read {
            policy.read.push(absolute(path)?);
        }
        for path in &self.write {
            policy.write.push(absolute(path)?);
        }
        for pattern in &self.hide {
            let current_folder = absolute(Path::new("."))?;
            let home = std::env::home_dir();
            policy
                .hide
                .extend(hide_patterns(pattern, &current_folder, home.as_deref())?);
        }
        Ok(())
    }

    fn apply_network(&self, policy: &mut Policy) -> Result<(), Error> {
        let network = &mut policy.network;
        network.allow.extend(self.allow_host.iter().cloned());
        let secrets = self.secret.iter().map(|given| parse_secret(given));
        for (name, secret) in secrets.collect::<Result<Vec<_>, _>>()? {
            if !network.allows(&secret.host) {
                network.allow.push(secret.host.grant());
            }
            if network.secrets.contains_key(&name) {
                let message = format!("the secret {} is given twice", quoted(&name));
                return Err(Error::invalid(
                    message,
                    "a secret has one host: give the other its own name",
                ));
            }
            network.secrets.insert(name, secret);
        }
        Ok(())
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

/// Parses `NAME@HOST`. The error does not quote it, in case the secret's value was typed by mistake.
fn parse_secret(given: &str) -> Result<(String, Secret), Error> {
    let (name, host) = given
        .rsplit_once('@')
        .filter(|(name, _)| !name.contains('='))
        .ok_or_else(|| {
            Error::invalid(
                "--secret takes a variable's name and a host",
                "write --secret API_KEY@api.example.com",
            )
        })?;
    let secret = Secret::new(name, host, None, SecretSource::Variable(name.into()))?;
    Ok((name.into(), secret))
}

/// Parses `NAME=VALUE`. A bare `NAME` takes its value from this process's environment.
fn parse_variable(given: &str) -> Result<(String, String), Error> {
    if let Some((name, value)) = given.split_once('=') {
        check_variable(name, "")?;
        return Ok((name.into(), value.into()));
    }
    check_variable(given, "")?;
    let problem = match std::env::var(given) {
        Ok(value) => return Ok((given.into(), value)),
        Err(VarError::NotPresent) => "is not set",
        Err(VarError::NotUnicode(_)) => "is not UTF-8",
    };
    Err(Error::invalid(
        format!("the variable {} {problem}", quoted(given)),
        "export it, or write --env NAME=VALUE",
    ))
}
