//! Another shutfast server. A thread stands in for the guest and speaks that server's HTTP API, so its own
//! gate, quotas and audit log apply, and the two need not be the same version.

mod calls;
mod http;
mod job;
mod runs;
mod stand_in;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Enforcement, Error, Feature, Guarantee, Isolation};
use shutfast_meter::{Check, Occasion};
use shutfast_policy::{Limits, Policy};

use self::http::Server;
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::verified::{InstanceHandle, Layout, Verified};

/// How soon the other server removes a sandbox that we have stopped tending, as after a crash.
const LEASE: &str = "2m";

/// A lasting sandbox of the other server's. Dropping it removes that.
struct Lease {
    server: Server,
    route: String,
    /// Its report when it was made, which every later one must equal.
    proved: Value,
    timeout: shutfast_api::HumanDuration,
    /// Why it was given up.
    fault: Mutex<Option<String>>,
}

struct Tenancy {
    lease: Arc<Lease>,
    channel: UnixStream,
}

impl Lease {
    fn renew(&self) -> Result<Value, Error> {
        self.server.json(
            "POST",
            &format!("{}/extend", self.route),
            &json!({ "ttl": LEASE }),
        )
    }

    fn differs_from(&self, report: &Value) -> bool {
        let Some(mut report) = report.as_object().cloned() else {
            return true;
        };
        // It tells of one run, and not of the sandbox.
        report.extend(
            self.proved
                .get("warm")
                .map(|warm| ("warm".into(), warm.clone())),
        );
        Some(&report) != self.proved.as_object()
    }
}

fn wanting(cause: impl std::fmt::Display) -> Error {
    let remedy = "correct the other server's profile, or choose another with remote.profile";
    Error::unavailable(format_args!("the remote server {cause}"), remedy)
}

pub(crate) struct Remote;

impl Backend for Remote {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            programs: ProgramSource::Server,
            is_local: false,
            allow_list: false,
            terminal: false,
            preload: false,
            pooled: false,
            own_generations: None,
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let policy = launch.spec.policy;
        Ok(Box::new(|| open(policy)))
    }
}

fn open(policy: &Policy) -> Result<Verified, Error> {
    let server = Server::new(&policy.remote)?;
    let mut limits = json!(policy.limits);
    for waived in policy.waive.iter().map(|waived| {
        if *waived == Guarantee::Cpu {
            "cpus"
        } else {
            waived.name()
        }
    }) {
        limits.as_object_mut().map(|limits| limits.remove(waived));
    }
    let asked =
        json!({ "profile": policy.remote.profile, "limits": limits, "ttl": LEASE, "idle": LEASE });
    let made = server
        .json("POST", "/v1/sandboxes", &asked)
        .map_err(|refusal| match refusal.code {
            shutfast_api::Code::IsolationUnavailable | shutfast_api::Code::QuotaExceeded => refusal,
            _ => Error::unavailable(refusal.message, refusal.remedy),
        })?;
    let route = format!(
        "/v1/sandboxes/{}",
        http::encoded(made["id"].as_str().unwrap_or_default().as_bytes())
    );
    let proved = made["enforcement"].clone();
    let lease = Arc::new(Lease {
        server,
        route,
        proved,
        timeout: policy.limits.timeout,
        fault: None.into(),
    });
    lease.renew().map_err(|refusal| {
        let message = format!(
            "the remote server cannot extend a sandbox's life: {}",
            refusal.message
        );
        Error::unavailable(message, "upgrade shutfast on the other server")
    })?;
    let start = || {
        let (channel, theirs) = UnixStream::pair()?;
        let (handle, tended) = (
            Tenancy {
                lease: lease.clone(),
                channel: channel.try_clone()?,
            },
            lease.clone(),
        );
        std::thread::Builder::new().spawn(move || stand_in::serve(&tended, theirs))?;
        io::Result::Ok((channel, handle))
    };
    let (channel, handle) =
        start().map_err(|error| Error::unavailable(error, "check ulimit -u and ulimit -n"))?;
    let enforcement = judge(&made, policy, &lease.server.url)?;
    let workspace = enforcement.workspace.clone().into();
    Ok(Verified {
        channel,
        enforcement,
        layout: Layout {
            workspace,
            scripts: "/".into(),
            env: Vec::new(),
        },
        handle: Box::new(handle),
        proxy_listener: None,
        read_only: Vec::new(),
    })
}

/// Its report, as ours. It is that server's word, so the server must be one that the operator trusts.
fn judge(sandbox: &Value, policy: &Policy, url: &str) -> Result<Enforcement, Error> {
    let unreadable = |error| wanting(format_args!("gave a report that cannot be read: {error}"));
    let theirs: Enforcement =
        serde_json::from_value(sandbox["enforcement"].clone()).map_err(unreadable)?;
    let limits: Limits = serde_json::from_value(sandbox["limits"].clone()).map_err(unreadable)?;
    let (ours, is_held) = (&policy.limits, |guarantee| {
        theirs
            .guarantees
            .get(guarantee)
            .is_some_and(|held| held.enforced)
    });
    if theirs.isolation == Isolation::None {
        return Err(wanting("confines nothing"));
    }
    let is_within = |guarantee: &Guarantee| match guarantee {
        Guarantee::Memory => limits.memory <= ours.memory,
        Guarantee::Pids => limits.pids <= ours.pids,
        Guarantee::Disk => limits.disk <= ours.disk,
        Guarantee::Cpu => limits.cpus.is_some() && limits.cpus <= ours.cpus,
        _ => true,
    };
    let mut required = Guarantee::ALL
        .iter()
        .filter(|guarantee| policy.requires(**guarantee));
    if let Some(lacking) = required.find(|guarantee| !is_held(guarantee) || !is_within(guarantee)) {
        return Err(wanting(format_args!(
            "does not hold `{lacking}` as this policy requires"
        )));
    }
    if let Some(path) = theirs.grants.write.first() {
        return Err(wanting(format_args!(
            "lets code write its host's {}, which this policy does not grant",
            quoted(path)
        )));
    }
    if let Some(host) = theirs.grants.hosts.first() {
        return Err(wanting(format_args!(
            "lets code reach {}, which this policy does not grant",
            quoted(host)
        )));
    }
    let whose = format!(
        "this is the report of {url}, whose back end is `{}`",
        theirs.backend
    );
    Ok(Enforcement {
        backend: BackendName::Remote,
        isolation: if policy.waive.is_empty() {
            Isolation::Full
        } else {
            Isolation::Partial
        },
        waived: policy.waive.iter().copied().collect(),
        caveats: [whose].into_iter().chain(theirs.caveats).collect(),
        policy_digest: policy.digest(),
        features: theirs
            .features
            .into_iter()
            .filter(|feature| *feature != Feature::Terminal)
            .collect(),
        ..theirs
    })
}

impl InstanceHandle for Tenancy {
    fn check_limits(&mut self, _: Occasion) -> io::Result<Check> {
        self.lease
            .fault
            .lock()
            .clone()
            .map_or(Ok(Check::Within(Duration::from_secs(1))), |fault| {
                Err(io::Error::other(fault))
            })
    }

    fn kill(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        // If the server cannot be told, it removes the sandbox once the lease has run out.
        drop(self.lease.server.promptly("DELETE", &self.lease.route));
    }
}
