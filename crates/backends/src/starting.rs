//! Tries back ends in turn, until one has verified every guarantee that the policy requires.

use std::collections::VecDeque;

use shutfast_api::{BackendName, Cause, Code, Enforcement, Error, Guarantee};
use shutfast_policy::Policy;

use crate::backend::{Backend, Launch, Verifier};
use crate::spec::Root;
use crate::verified::Verified;

pub(crate) type Candidate<'a> = (BackendName, &'a dyn Backend);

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
    untried: VecDeque<Candidate<'a>>,
    passed_over: Vec<(BackendName, Error)>,
}

impl<'a> Starting<'a> {
    pub(crate) fn new(launch: Launch<'a>, untried: VecDeque<Candidate<'a>>) -> Result<Self, Error> {
        let mut selection = Selection {
            launch,
            untried,
            passed_over: Vec::new(),
        };
        let attempt = selection.start_next()?;
        selection.launch.host.stop_forking();
        Ok(Self { attempt, selection })
    }

    /// This is the only way to a sandbox's channel.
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
        if !capabilities.confines && !self.launch.host.unsafe_host {
            return Err(Error::invalid(
                format!("nothing ran: the `{name}` back end confines nothing"),
                "add --unsafe-host if the code is as trusted as you are, or choose another back end",
            ));
        }
        backend.start(&self.launch)
    }

    /// Returns the error if it is the request's fault, since no other back end would do better. The last
    /// back end's error is always kept, to be reported with those before it.
    fn pass_over(&mut self, name: BackendName, error: Error) -> Result<(), Error> {
        if error.code != Code::IsolationUnavailable && !self.untried.is_empty() {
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
                "run `shutfast doctor` for the fix, or accept the risk with `--waive {missing}`"
            ),
        )
        .caused_by(Cause::HostUnsuitable)),
    }
}
