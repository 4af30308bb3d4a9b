//! A pod from outside.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use serde_json::Value;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_meter::{Check, Occasion};
use shutfast_sys::is_ready;
use ureq::http::Method;

use super::api::Api;
use super::manifest::{MANAGED, RELAY, SANDBOX};
use crate::contained::{Failure, await_greeting};
use crate::verified::InstanceHandle;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the kubelet has to say why a guest has gone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// Reasons for waiting that waiting will not mend.
const HOPELESS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// Dropping it deletes the pod.
struct Claim {
    api: Arc<Api>,
    path: String,
}

pub(super) struct Pod {
    pub channel: UnixStream,
    claim: Claim,
    /// The guest's end of the channel closed before ours did.
    was_lost: std::cell::Cell<bool>,
}

fn states(record: &Value) -> impl Iterator<Item = (&Value, &Value)> {
    let lists = ["initContainerStatuses", "containerStatuses"]
        .map(|list| record["status"][list].as_array());
    lists
        .into_iter()
        .flatten()
        .flatten()
        .map(|container| (&container["name"], &container["state"]))
}

fn describe(state: &Value) -> String {
    let said = ["reason", "message"]
        .iter()
        .filter_map(|key| state[key].as_str());
    quoted(&said.collect::<Vec<_>>().join(": "))
}

fn cannot_start(cause: impl std::fmt::Display) -> Error {
    let remedy = "check `image`, kubernetes.guest_image, and the namespace's events and quota";
    Error::unavailable(
        format_args!("the sandbox's pod did not start: {cause}"),
        remedy,
    )
}

impl Claim {
    fn record(&self) -> Result<Option<Value>, Error> {
        let record = self.api.call(Method::GET, &self.path, &Value::Null)?;
        Ok(record.filter(|record| record["metadata"]["deletionTimestamp"].is_null()))
    }

    fn await_running(&self, timeout: Duration) -> Result<Value, Error> {
        let started = Instant::now();
        loop {
            let record = self
                .record()?
                .ok_or_else(|| cannot_start("it was deleted"))?;
            if states(&record)
                .filter(|(_, state)| state["running"].is_object())
                .count()
                == 2
            {
                return Ok(record);
            }
            for (name, state) in states(&record) {
                if state["waiting"]["reason"]
                    .as_str()
                    .is_some_and(|reason| HOPELESS.contains(&reason))
                {
                    return Err(cannot_start(format_args!(
                        "{name} is at {}",
                        describe(&state["waiting"])
                    )));
                } else if state["terminated"]["exitCode"]
                    .as_i64()
                    .is_some_and(|code| code != 0)
                {
                    return Err(cannot_start(format_args!(
                        "{name} ended with {}",
                        describe(&state["terminated"])
                    )));
                }
            }
            if record["status"]["phase"] == "Failed" || started.elapsed() > timeout {
                let conditions = record["status"]["conditions"]
                    .as_array()
                    .into_iter()
                    .flatten();
                let unmet = conditions
                    .filter(|condition| condition["status"] == "False")
                    .map(describe)
                    .next();
                return Err(cannot_start(
                    unmet.unwrap_or_else(|| describe(&record["status"])),
                ));
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Err(refusal) = self.api.call(Method::DELETE, &self.path, &Value::Null) {
            eprintln!(
                "shutfast: a pod is left for a later start to collect: {}",
                refusal.reason()
            );
        }
    }
}

impl Pod {
    /// Returns once the guest has spoken, with the cluster's record.
    pub fn start(
        api: &Arc<Api>,
        name: &str,
        manifest: &Value,
        timeout: Duration,
    ) -> Result<(Self, Value), Error> {
        api.call(Method::POST, "pods", manifest)?
            .ok_or_else(|| cannot_start("its name is taken"))?;
        let claim = Claim {
            api: api.clone(),
            path: format!("pods/{name}"),
        };
        let record = claim.await_running(timeout)?;
        let pod = Self {
            channel: api.exec(
                name,
                RELAY,
                ["shutfast", crate::internal_commands::POD_RELAY],
            )?,
            claim,
            was_lost: false.into(),
        };
        await_greeting(&pod.channel, GREETING_TIMEOUT).map_err(|failure| pod.explain(failure))?;
        Ok((pod, record))
    }

    pub fn explain(&self, failure: Failure) -> Error {
        match failure {
            Failure::Silent(error) => cannot_start(format_args!(
                "the guest in {} did not answer: {error}",
                self.claim.path
            )),
            Failure::Refused(refusal) => refusal,
        }
    }

    pub fn is_connected(&self) -> bool {
        is_ready(&self.channel, PollFlags::RDHUP, Duration::ZERO).is_ok_and(|hung_up| !hung_up)
    }

    /// Under cgroup v2 the memory limit kills the guest with everything else.
    fn ran_out_of_memory(&self) -> io::Result<bool> {
        let started = Instant::now();
        while started.elapsed() < STATUS_TIMEOUT {
            let record = self
                .claim
                .record()
                .map_err(|refusal| io::Error::other(refusal.reason().to_owned()))?;
            let record = record.ok_or_else(|| io::Error::other("its pod was deleted"))?;
            match states(&record)
                .find(|(name, _)| **name == SANDBOX)
                .map(|(_, state)| &state["terminated"])
            {
                Some(ended) if ended["exitCode"] == 0 => return Ok(false),
                Some(ended) if ended["reason"] == "OOMKilled" => return Ok(true),
                Some(ended) if ended.is_object() => {
                    return Err(io::Error::other(format!(
                        "its pod ended: {}",
                        describe(ended)
                    )));
                }
                _ => std::thread::sleep(LOOK_EVERY),
            }
        }
        Ok(false)
    }
}

impl InstanceHandle for Pod {
    fn check_limits(&mut self, occasion: Occasion) -> io::Result<Check> {
        if occasion == Occasion::RunEnded && self.was_lost.get() && self.ran_out_of_memory()? {
            return Ok(Check::OutOfMemory);
        }
        Ok(Check::Within(Duration::from_secs(1)))
    }

    fn kill(&self) -> io::Result<()> {
        self.was_lost.set(!self.is_connected());
        self.channel.shutdown(Shutdown::Both)
    }
}

/// A pod ends when its channel does, so those that a crash left behind are the ones that have ended.
pub(super) fn remove_orphans(api: &Api) -> Result<(), Error> {
    let ours = format!("pods?labelSelector={}%3D{}", MANAGED.0, MANAGED.1);
    let is_over = |pod: &&Value| {
        let created = pod["metadata"]["creationTimestamp"]
            .as_str()
            .into_iter()
            .flat_map(humantime::parse_rfc3339)
            .next();
        let is_stuck = created.is_some_and(|created| {
            created
                .elapsed()
                .is_ok_and(|age| age > Duration::from_secs(3600))
        });
        match pod["status"]["phase"].as_str() {
            Some("Succeeded" | "Failed") => true,
            phase => phase == Some("Pending") && is_stuck,
        }
    };
    for name in api
        .list(&ours)?
        .iter()
        .filter(is_over)
        .filter_map(|pod| pod["metadata"]["name"].as_str())
    {
        api.call(Method::DELETE, &format!("pods/{name}"), &Value::Null)?;
    }
    Ok(())
}
