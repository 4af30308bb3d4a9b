//! Answers the calls that take a path. Most go on to the kernel, with the path redirected if the view says so.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use shutfast_sys::errno_of;

use super::lookup::{FileFinder, GivenPath};
use super::path_calls::{PathCall, PathOperation};
use super::programs::Programs;
use super::system_files::{self, SystemFile};
use super::tasks::Tasks;
use super::terminals::Terminals;
use super::tracee::{Answer, FollowUp, Tracee};
use super::view::View;
use super::zones::Zones;
use super::{hidden_status, own_proc, split_folders};

/// The sandbox's files, as far as the tracer knows of them.
pub(crate) struct Files {
    pub(super) view: View,
    pub(super) zones: Zones,
    terminals: Terminals,
    programs: Programs,
}

impl Files {
    pub fn new(view: View, zones: Zones, max_copied_bytes: u64) -> Self {
        Self {
            view,
            zones,
            terminals: Terminals::default(),
            programs: Programs::new(max_copied_bytes),
        }
    }

    fn may_be_denied(&self, path_call: &PathCall) -> bool {
        self.zones.has_split_folders() && path_call.operation.needs_landlock_right()
    }

    pub(super) fn answer(
        &mut self,
        tracee: &mut Tracee,
        path_call: PathCall,
        tasks: &Tasks,
    ) -> Result<Answer> {
        // The paths of an undumpable task cannot be read, so they mean the host's.
        let Ok(thread) = tracee.thread() else {
            return Ok(let_kernel_make(tracee, path_call, FollowUp::Nothing));
        };
        let mut paths = Vec::new();
        for index in 0..path_call.positions.len() {
            match path_call.path(index, thread) {
                Ok(given) => paths.push(given),
                // The kernel knows which calls may have no path.
                Err(_) => return Ok(let_kernel_make(tracee, path_call, FollowUp::Nothing)),
            }
        }
        let is_nameless =
            OFlags::from_bits_retain(path_call.details()[0]).contains(OFlags::TMPFILE);
        if path_call.operation == PathOperation::Open && is_nameless {
            // This makes `/` mean the folder in which the sandbox's files are made.
            paths[0].path.extend(b"/.");
        }
        let follow_up = match self.may_be_denied(&path_call) {
            true => FollowUp::MakeIfDenied(path_call),
            false => FollowUp::Nothing,
        };
        let special = match path_call.operation {
            PathOperation::Open => self.open_special(tracee, path_call, &paths[0], tasks)?,
            PathOperation::Inspect => {
                system_files::find(&paths[0].path, &self.view, &self.zones)?;
                let lookup = FileFinder {
                    thread,
                    view: &self.view,
                };
                hidden_status::answer(&path_call, &paths[0], &lookup, &self.zones)?
            }
            PathOperation::Execute => {
                self.programs
                    .through_interpreter(tracee, &paths[0], &self.view, &self.zones)?
            }
            _ => None,
        };
        match special {
            Some(Answer::Replace(call, _)) => return Ok(Answer::Replace(call, follow_up)),
            Some(answer) => return Ok(answer),
            None => {}
        }
        let mut redirected = path_call;
        for (given, (_, position)) in paths.iter().zip(path_call.positions) {
            if let Some(real) = self
                .view
                .redirect(&given.path)
                .map_err(|error| errno_of(&error))?
            {
                redirected.call.arguments[*position] = tracee.write_path(&real)?;
            }
        }
        if path_call.operation == PathOperation::MakeSymlink {
            let text = tracee.thread()?.read_path(path_call.call.arguments[0])?;
            if let Some(real) = split_folders::link_text(&self.view, &text) {
                redirected.call.arguments[0] = tracee.write_path(&real)?;
            }
        }
        Ok(let_kernel_make(tracee, redirected, follow_up))
    }

    /// Opens what Landlock cannot tell from the host's: a terminal, a part of /proc, or the copy of a file in /etc.
    fn open_special(
        &mut self,
        tracee: &mut Tracee,
        path_call: PathCall,
        given: &GivenPath,
        tasks: &Tasks,
    ) -> Result<Option<Answer>> {
        let flags = OFlags::from_bits_retain(path_call.details()[0]);
        if flags.contains(OFlags::PATH) || !given.path.starts_with(b"/") {
            return Ok(None);
        }
        let thread = tracee.thread()?;
        if given.path.starts_with(b"/dev/") {
            let lookup = FileFinder {
                thread,
                view: &self.view,
            };
            let terminal = self.terminals.open(given, flags, &lookup)?;
            return terminal.map(|file| give(tracee, &file, flags)).transpose();
        }
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC) {
            return Ok(None);
        }
        if let Some(file) = own_proc::open(&given.path, thread, tasks, &self.view)? {
            return give(tracee, &file, flags).map(Some);
        }
        match system_files::find(&given.path, &self.view, &self.zones)? {
            SystemFile::Plain => Ok(None),
            SystemFile::Copy(file) => {
                give(tracee, &split_folders::reopen(&file, flags)?, flags).map(Some)
            }
            SystemFile::Elsewhere(real) => {
                let mut call = path_call.call;
                call.arguments[path_call.positions[0].1] = tracee.write_path(&real)?;
                Ok(Some(Answer::Replace(call, FollowUp::Nothing)))
            }
        }
    }

    /// Makes a call that Landlock has denied, if the policy allows it.
    pub(super) fn make_denied(
        &mut self,
        tracee: &mut Tracee,
        path_call: PathCall,
    ) -> Result<Answer> {
        let thread = tracee.thread().or(Err(Errno::ACCESS))?;
        let lookup = FileFinder {
            thread,
            view: &self.view,
        };
        match path_call.operation {
            PathOperation::Open => {
                let file = split_folders::open(&path_call, &lookup, &self.zones)?;
                give(
                    tracee,
                    &file,
                    OFlags::from_bits_retain(path_call.details()[0]),
                )
            }
            PathOperation::Execute => {
                let given = path_call.path(0, thread)?;
                self.programs
                    .start_denied(tracee, &given, &self.view, &self.zones)
            }
            _ => split_folders::change(&path_call, &lookup, &self.zones)
                .map(|()| Answer::Return(Ok(0))),
        }
    }
}

/// Lets the kernel make the call. A task that made just this one, and needs nothing after it, is not stopped again.
fn let_kernel_make(tracee: &Tracee, path_call: PathCall, follow_up: FollowUp) -> Answer {
    match follow_up {
        FollowUp::Nothing if path_call.call == tracee.call => Answer::Proceed,
        _ => Answer::Replace(path_call.call, follow_up),
    }
}

fn give(tracee: &mut Tracee, file: &OwnedFd, flags: OFlags) -> Result<Answer> {
    let number = tracee.give_file(file.as_fd(), flags.contains(OFlags::CLOEXEC))?;
    Ok(Answer::Return(Ok(number)))
}
