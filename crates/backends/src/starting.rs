//! Tries back ends in turn, until one has verified every guarantee that the policy requires.

use std::collections::VecDeque;

use shutfast_api::{
    BackendName, Cause, Code, Enforcement, Entrance, Error, Guarantee, PolicyOption, policy_advice,
};
use shutfast_policy::Policy;

use crate::backend::{Backend, Launch, Verifier};
use crate::spec::Root;
use crate::verified::Verified;

pub(crate) type NamedBackend<'a> = (BackendName, &'a dyn Backend);

/// A sandbox that is being built. Its caller may start threads and do other work before it verifies.
pub struct Starting<'a> {
    attempt: Attempt<'a>,
    selection: Selection<'a>,
}

struct Attempt<'a> {
    name: BackendName,
    confines: bool,
    verifier: Verifier<'a>,
}

struct Selection<'a> {
    launch: Launch<'a>,
    untried: VecDeque<NamedBackend<'a>>,
    passed_over: Vec<(BackendName, Error)>,
}

impl<'a> Starting<'a> {
    pub(crate) fn new(
        launch: Launch<'a>,
        untried: VecDeque<NamedBackend<'a>>,
    ) -> Result<Self, Error> {
        let mut selection = Selection {
            launch,
            untried,
            passed_over: Vec::new(),
        };
        let attempt = selection.start_next()?;
        selection.launch.host.stop_forking();
        Ok(Self { attempt, selection })
    }

    /// Verifies the instance, or steps down to the next back end. This is the only way to get a sandbox's channel.
    pub fn verify(self) -> Result<Verified, Error> {
        let Self {
            mut attempt,
            mut selection,
        } = self;
        loop {
            let name = attempt.name;
            match attempt.verify(selection.launch.spec.policy) {
                Ok(mut verified) => {
                    verified
                        .enforcement
                        .caveats
                        .splice(..0, selection.caveats());
                    let Launch { host, spec, .. } = selection.launch;
                    verified
                        .layout
                        .env
                        .extend(host.callers_variables(spec.root));
                    return Ok(verified);
                }
                Err(error) => selection.pass_over(name, error)?,
            }
            attempt = selection.start_next()?;
        }
    }
}

impl Attempt<'_> {
    fn verify(self, policy: &Policy) -> Result<Verified, Error> {
        let verified = (self.verifier)()?;
        if self.confines {
            check_complete(policy, &verified.enforcement)?;
        }
        Ok(verified)
    }
}

impl<'a> Selection<'a> {
    fn start_next(&mut self) -> Result<Attempt<'a>, Error> {
        while let Some((name, backend)) = self.untried.pop_front() {
            let capabilities = backend.capabilities();
            match self.start(name, backend) {
                Ok(verifier) => {
                    return Ok(Attempt {
                        name,
                        confines: capabilities.confines,
                        verifier,
                    });
                }
                Err(error) => self.pass_over(name, error)?,
            }
        }
        Err(self.all_failed())
    }

    fn start(&self, name: BackendName, backend: &'a dyn Backend) -> Result<Verifier<'a>, Error> {
        let capabilities = backend.capabilities();
        if !self.launch.spec.policy.network.allow.is_empty() && !capabilities.allow_list {
            return Err(Error::unavailable(
                format_args!("the `{name}` back end cannot keep code to an allow-list"),
                "use `native`, a container engine or `kubernetes`, or remove the allowed hosts",
            ));
        }
        if self.launch.spec.has_layers() && !capabilities.layers {
            return Err(Error::unavailable(
                format_args!("the `{name}` back end cannot mount layers"),
                "use `native`",
            ));
        }
        if !capabilities.confines && !self.launch.host.unsafe_host {
            let remedy = match Entrance::current() {
                Entrance::Python | Entrance::PythonAdapter | Entrance::PythonConfig => {
                    "choose another back end"
                }
                _ => {
                    "add --unsafe-host if the code is as trusted as you are, or choose another back end"
                }
            };
            return Err(Error::invalid(
                format!("nothing ran: the `{name}` back end confines nothing"),
                remedy,
            ));
        }
        backend.start(&self.launch)
    }

    /// Returns the error if it is the request's fault, since no other back end would do better. On the host's root,
    /// the weaker back end's error is always kept, since it makes sense only beside the stronger one's.
    fn pass_over(&mut self, name: BackendName, error: Error) -> Result<(), Error> {
        let is_last_on_host = self.launch.spec.root == Root::Host && self.untried.is_empty();
        if error.code != Code::IsolationUnavailable && !is_last_on_host {
            return Err(error);
        }
        self.passed_over.push((name, error));
        Ok(())
    }

    fn caveats(&self) -> impl Iterator<Item = String> {
        self.passed_over
            .iter()
            .map(|(name, error)| format!("`{name}` was passed over: {}", error.reason()))
    }

    fn all_failed(&self) -> Error {
        // One option settles this refusal, and the other back ends' reasons would bury it.
        if let Some((_, last)) = self.passed_over.last()
            && last.cause == Cause::NeedsRoot
            && self.launch.spec.policy.requires(Guarantee::Privileges)
        {
            return with_waiver_first(last);
        }
        if let [(_, first), others @ ..] = &self.passed_over[..]
            && others.iter().all(|(_, other)| other == first)
        {
            return first.clone();
        }
        let mut reasons = Vec::new();
        let mut remedies = Vec::new();
        for (name, error) in &self.passed_over {
            reasons.push(format!("{name}: {}", error.reason()));
            remedies.push(format!("{name}, {}", error.remedy));
        }
        let kind = match self.launch.spec.root {
            Root::Host => "back end",
            Root::Image(_) => "container engine",
        };
        Error::unavailable(
            format_args!("no {kind} could prove the policy. {}", reasons.join(". ")),
            format!("for {}", remedies.join(". For ")),
        )
    }
}

fn with_waiver_first(error: &Error) -> Error {
    let waiver = PolicyOption::Waive.set_to(Guarantee::Privileges);
    Error::unavailable(
        format_args!("this needs {waiver}, because {}", error.reason()),
        format!(
            "add {waiver} to run code as root, with no capabilities and still confined; or {}",
            error.remedy
        ),
    )
    .caused_by(Cause::NeedsRoot)
}

/// Refuses a report that lacks a guarantee which the policy requires.
fn check_complete(policy: &Policy, enforcement: &Enforcement) -> Result<(), Error> {
    let held = |guarantee| {
        enforcement
            .guarantees
            .get(guarantee)
            .is_some_and(|held| held.enforced)
    };
    match Guarantee::ALL
        .iter()
        .find(|guarantee| policy.requires(**guarantee) && !held(guarantee))
    {
        None => Ok(()),
        Some(missing) => Err(Error::unavailable(
            format_args!(
                "the `{}` back end cannot hold `{missing}` here",
                enforcement.backend
            ),
            format!(
                "run `shutfast doctor` for the fix, or {}",
                policy_advice(format_args!(
                    "accept the risk with {}",
                    PolicyOption::Waive.set_to(missing)
                ))
            ),
        )
        .caused_by(Cause::HostUnsuitable)),
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use parking_lot::Mutex;
    use shutfast_api::BackendName::{Docker, Host, Landlock, Native, Podman};
    use shutfast_api::{Held, Mechanism};
    use shutfast_meter::{CheckReason, LimitStatus};
    use shutfast_policy::Overlays;

    use super::*;
    use crate::backend::HostContext;
    use crate::capabilities::{Capabilities, ProgramSource};
    use crate::report::base_report;
    use crate::spec::SandboxSpec;
    use crate::verified::{InstanceHandle, Layout};

    #[derive(Clone)]
    enum FakeBehavior {
        Works,
        FailsToStart(Error),
        FailsToVerify(Error),
        Lacks(Guarantee),
        Omits(Guarantee),
    }
    use FakeBehavior::*;

    struct FakeBackend<'a> {
        name: BackendName,
        behavior: FakeBehavior,
        started: &'a Mutex<Vec<BackendName>>,
    }

    struct FakeInstance;

    impl InstanceHandle for FakeInstance {
        fn check_limits(&mut self, _: CheckReason) -> io::Result<LimitStatus> {
            Ok(LimitStatus::Within(Duration::ZERO))
        }

        fn kill(&self) -> io::Result<()> {
            Ok(())
        }
    }

    impl Backend for FakeBackend<'_> {
        fn capabilities(&self) -> Capabilities {
            Capabilities {
                confines: self.name != Host,
                makes_namespaces: false,
                programs: ProgramSource::Host,
                is_local: true,
                allow_list: self.name != Landlock,
                terminal: false,
                preload: false,
                pooled: false,
                layers: false,
                own_generations: None,
            }
        }

        fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
            self.started.lock().push(self.name);
            let mut enforcement = base_report(self.name, launch.spec.policy, |_| {
                Held::by_kernel([Mechanism::Seccomp])
            });
            match self.behavior.clone() {
                Works => {}
                FailsToStart(error) => return Err(error),
                FailsToVerify(error) => return Ok(Box::new(|| Err(error))),
                Lacks(guarantee) => {
                    enforcement.guarantees.insert(guarantee, Held::NOT);
                }
                Omits(guarantee) => {
                    enforcement.guarantees.remove(&guarantee);
                }
            }
            let verified = Verified {
                channel: UnixStream::pair().unwrap().0,
                enforcement,
                layout: Layout {
                    is_system_writable: false,
                    workspace: "/workspace".into(),
                    scripts: "/scripts".into(),
                    env: Vec::new(),
                },
                handle: Box::new(FakeInstance),
                proxy_listener: None,
                read_only: Vec::new(),
            };
            Ok(Box::new(|| Ok(verified)))
        }
    }

    /// Returns the outcome, and the back ends that were started, in order.
    fn select(
        policy: &Policy,
        behaviors: &[(BackendName, FakeBehavior)],
    ) -> (Result<Enforcement, Error>, Vec<BackendName>) {
        let started = Mutex::default();
        let mut fakes = Vec::new();
        for (name, behavior) in behaviors.iter().cloned() {
            fakes.push(FakeBackend {
                name,
                behavior,
                started: &started,
            });
        }
        let launch = Launch {
            spec: SandboxSpec::new(policy),
            grants: Default::default(),
            overlays: &Overlays::default(),
            host: &HostContext::new(false, false),
        };
        let backends = fakes.iter().map(|fake| (fake.name, fake as &dyn Backend));
        let verified = Starting::new(launch, backends.collect()).and_then(Starting::verify);
        let started = started.lock().clone();
        (verified.map(|verified| verified.enforcement), started)
    }

    fn unavailable(reason: &str) -> Error {
        Error::unavailable(reason, format!("fix {reason}"))
    }

    #[test]
    fn the_first_back_end_that_works_is_the_only_one_started() {
        let (report, started) = select(&Policy::default(), &[(Native, Works), (Landlock, Works)]);
        assert_eq!(started, [Native]);
        assert!(report.unwrap().caveats.is_empty());
    }

    #[test]
    fn back_ends_are_tried_in_order_and_each_failure_is_a_caveat() {
        let behaviors = [
            (Docker, FailsToStart(unavailable("a"))),
            (Podman, FailsToVerify(unavailable("b"))),
            (Native, Works),
        ];
        let (report, started) = select(&Policy::default(), &behaviors);
        let report = report.unwrap();
        assert_eq!(started, [Docker, Podman, Native]);
        assert_eq!(report.backend, Native);
        assert_eq!(
            report.caveats,
            ["`docker` was passed over: a", "`podman` was passed over: b"]
        );
    }

    #[test]
    fn a_fault_in_the_request_does_not_step_down() {
        let fault = Error::invalid("a bad path", "fix it");
        for behavior in [FailsToStart(fault.clone()), FailsToVerify(fault.clone())] {
            let (report, started) =
                select(&Policy::default(), &[(Native, behavior), (Landlock, Works)]);
            assert_eq!(report.unwrap_err(), fault);
            assert_eq!(started, [Native]);
        }
    }

    #[test]
    fn an_incomplete_report_is_refused_unless_the_guarantee_is_waived() {
        for behavior in [Lacks(Guarantee::Memory), Omits(Guarantee::Memory)] {
            let behaviors = [(Native, behavior)];
            let mut policy = Policy::default();
            let error = select(&policy, &behaviors).0.unwrap_err();
            assert_eq!(error.cause, Cause::HostUnsuitable);
            assert_eq!(
                error.reason(),
                "the `native` back end cannot hold `memory` here"
            );
            policy.waive.insert(Guarantee::Memory);
            assert!(select(&policy, &behaviors).0.is_ok());
        }
    }

    #[test]
    fn a_back_end_that_confines_nothing_is_not_started_without_consent() {
        let (report, started) = select(&Policy::default(), &[(Host, Works)]);
        assert_eq!(report.unwrap_err().code, Code::InvalidRequest);
        assert!(started.is_empty());
    }

    #[test]
    fn different_failures_are_combined_in_order() {
        let behaviors = [
            (Native, FailsToStart(unavailable("a"))),
            (Landlock, FailsToVerify(unavailable("b"))),
        ];
        let error = select(&Policy::default(), &behaviors).0.unwrap_err();
        assert_eq!(error.code, Code::IsolationUnavailable);
        assert_eq!(
            error.reason(),
            "no back end could prove the policy. native: a. landlock: b"
        );
        assert_eq!(error.remedy, "for native, fix a. For landlock, fix b");
    }

    #[test]
    fn the_last_engines_complaint_about_the_request_keeps_its_code() {
        let policy = Policy {
            image: Some("python".into()),
            ..Policy::default()
        };
        let invalid = Error::invalid("b", "fix b");
        let behaviors = [
            (BackendName::Docker, FailsToStart(unavailable("a"))),
            (BackendName::Nerdctl, FailsToStart(invalid.clone())),
        ];
        assert_eq!(select(&policy, &behaviors).0.unwrap_err(), invalid);
    }

    #[test]
    fn the_same_failure_is_reported_once() {
        let behavior = FailsToStart(unavailable("a"));
        let behaviors = [(Native, behavior.clone()), (Landlock, behavior)];
        let (report, _) = select(&Policy::default(), &behaviors);
        assert_eq!(report.unwrap_err(), unavailable("a"));
    }
}
