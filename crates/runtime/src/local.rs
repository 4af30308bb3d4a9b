//! Gives a one-shot instance to a run that the operator starts from the command line.

use std::path::PathBuf;

use shutfast_api::{Error, Language, RunResult};
use shutfast_backends::{Backends, SandboxSpec, Template};
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_toolchain::HostEnvironment;

use crate::admission::Admitted;
use crate::control::RunControl;
use crate::forking;
use crate::instance::Instance;
use crate::plan::RunPlan;
use crate::publish::{HostListeners, Publisher};
use crate::request::RunData;
use crate::run::{Observer, run};

/// Runs work for a caller who is the operator, and who has one thread until the first instance has started.
pub struct LocalRunner {
    private: Vec<PathBuf>,
    backends: Backends,
    caller: HostEnvironment,
}

impl LocalRunner {
    /// `private` are files that no grant may overlap, such as the config file.
    pub fn new(unsafe_host: bool, private: Vec<PathBuf>) -> Self {
        Self {
            backends: Backends::for_one_run(unsafe_host),
            private,
            caller: HostEnvironment::from_process(),
        }
    }

    /// Verifies a new instance, runs the work in it, and blocks until both have ended.
    pub fn run_once(
        &self,
        policy: &Policy,
        admitted: Admitted,
        input: RunData,
        listeners: HostListeners,
        control: &RunControl,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        let id = shutfast_store::new_id("run")?;
        let plan = RunPlan::for_operator(admitted, policy, &self.caller)?;
        let implicit_reads = plan.implicit_reads();
        let optional_reads = plan.optional_reads();
        let spec = SandboxSpec {
            implicit_reads: &implicit_reads,
            optional_reads: &optional_reads,
            private: &self.private,
            published_ports: &listeners.ports,
            ..SandboxSpec::new(policy)
        };
        // With nothing to import, a template would only slow a single run.
        let template = match !policy.preload.is_empty() && plan.may_fork() {
            true => Some(self.start_template(spec)?),
            false => None,
        };
        let warm = template
            .as_ref()
            .map(|template| (template, Lifetime::OneShot));
        let instance = Instance::open(&self.backends, SandboxSpec { warm, ..spec })?;
        publish(&instance, policy, listeners)?;
        let ran = run(&id, plan, instance.clone(), input, control, observer);
        instance.with_changes(pollster::block_on(ran))
    }

    fn start_template(&self, spec: SandboxSpec) -> Result<Template, Error> {
        let writable = spec.policy.writable_paths();
        let named = spec.policy.python.as_deref();
        let python = self.caller.toolchain(Language::Python, named, &writable)?;
        let python = self.caller.with_user_packages(python, &writable);
        forking::start_template(&self.backends, spec, &python, &writable)
    }

    pub fn backends(&self) -> &Backends {
        &self.backends
    }

    /// The program that would run code in this language.
    pub fn program_for(&self, language: Language) -> Result<PathBuf, Error> {
        Ok(self.caller.toolchain(language, None, &[])?.program)
    }
}

fn publish(instance: &Instance, policy: &Policy, listeners: HostListeners) -> Result<(), Error> {
    if listeners.ports.is_empty() {
        return Ok(());
    }
    let mut ports = Vec::new();
    for (socket, published) in listeners.sockets.into_iter().zip(listeners.ports) {
        ports.push((socket, instance.port(policy, published.port)?));
    }
    let publisher = Publisher::start(ports).map_err(|error| {
        Error::unavailable(
            format_args!("could not publish the ports: {error}"),
            "check ulimit -u and ulimit -n",
        )
    })?;
    *instance.publisher.lock() = Some(publisher);
    Ok(())
}
