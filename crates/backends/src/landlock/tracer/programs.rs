//! Starts the programs that the kernel could not: a script whose interpreter has a name in the view, and a program
//! for which Landlock has no rule.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::errno_of;
use shutfast_sys::procfs;

use super::lookup::{FileFinder, GivenPath};
use super::split_folders::reopen;
use super::tracee::{Answer, FollowUp, Tracee};
use super::view::View;
use super::zones::{ZoneAccess, Zones, place_of};

/// The kernel reads this much of a script.
const HEADER_BYTES: u64 = 256;
const MAX_ARGUMENTS: usize = 1 << 18;
const MAX_COPIES: usize = 16;

/// A script's `#!` line.
struct Shebang {
    interpreter: Vec<u8>,
    argument: Option<Vec<u8>>,
}

/// A copy of a program, alone in a folder so that it keeps its name.
struct ProgramCopy {
    folder: PathBuf,
    original: PathBuf,
    bytes: u64,
}

pub(super) struct Programs {
    /// The copies that Landlock lets the sandbox run, oldest first.
    copies: VecDeque<ProgramCopy>,
    /// The most that they may take together. They count toward the disk limit.
    max_bytes: u64,
}

impl Programs {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            copies: VecDeque::new(),
            max_bytes,
        }
    }

    /// For a script such as `/tmp/venv/bin/pip`: starts its interpreter as the kernel would have.
    pub(super) fn through_interpreter(
        &self,
        tracee: &mut Tracee,
        given: &GivenPath,
        view: &View,
        zones: &Zones,
    ) -> Result<Option<Answer>> {
        // The kernel says why a program cannot be run.
        let Ok(Some(shebang)) =
            find_program(tracee, given, view, zones).and_then(|file| shebang_of(&file))
        else {
            return Ok(None);
        };
        let Some(real) = view.redirect_to_folder(&shebang.interpreter) else {
            return Ok(None);
        };
        start_script(tracee, given, &shebang, &real).map(Some)
    }

    /// For a program in a split folder. Only the kernel can open a file to run it, so a copy is run.
    pub(super) fn start_denied(
        &mut self,
        tracee: &mut Tracee,
        given: &GivenPath,
        view: &View,
        zones: &Zones,
    ) -> Result<Answer> {
        let file = find_program(tracee, given, view, zones)?;
        let Some(shebang) = shebang_of(&file)? else {
            let copy = self.copy(&file, view)?;
            let mut call = tracee.call;
            call.arguments[0] = tracee.write_path(&copy)?;
            return Ok(Answer::Replace(call, FollowUp::Nothing));
        };
        let interpreter = GivenPath {
            folder: libc::AT_FDCWD,
            path: shebang.interpreter.clone(),
        };
        let real = match find_program(tracee, &interpreter, view, zones) {
            Ok(file) if zones.check_writable(&file).is_ok() => self.copy(&file, view)?,
            _ => view
                .redirect_to_folder(&interpreter.path)
                .unwrap_or(interpreter.path),
        };
        start_script(tracee, given, &shebang, &real)
    }

    fn copy(&mut self, program: &OwnedFd, view: &View) -> Result<Vec<u8>> {
        let status = rustix::fs::fstat(program)?;
        let version = format!(
            "{}-{}-{}.{}",
            status.st_dev, status.st_ino, status.st_ctime, status.st_ctime_nsec
        );
        let copy = ProgramCopy {
            folder: view.own_path(version),
            original: place_of(program)?,
            bytes: status.st_size as u64,
        };
        if copy.bytes > self.max_bytes {
            return Err(Errno::NOSPC);
        }
        let path = copy
            .folder
            .join(copy.original.file_name().ok_or(Errno::ACCESS)?);
        if !path.exists() {
            let original = File::from(reopen(program, OFlags::RDONLY)?);
            self.write_copy(original, copy, &path)
                .map_err(|error| errno_of(&error))?;
        }
        Ok(path.as_os_str().as_bytes().into())
    }

    fn write_copy(&mut self, original: File, copy: ProgramCopy, path: &Path) -> io::Result<()> {
        self.make_room_for(&copy)?;
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        fs::create_dir(&copy.folder)?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o700)
            .open(path)?;
        if let Err(error) = io::copy(&mut original.take(copy.bytes), &mut file) {
            fs::remove_dir_all(&copy.folder)?;
            return Err(error);
        }
        self.copies.push_back(copy);
        Ok(())
    }

    /// Removes earlier versions of the program, and then the oldest copies. One that is running is not disturbed.
    fn make_room_for(&mut self, new: &ProgramCopy) -> io::Result<()> {
        let is_outdated =
            |old: &ProgramCopy| old.original == new.original || old.folder == new.folder;
        loop {
            let bytes: u64 = self.copies.iter().map(|old| old.bytes).sum();
            let is_full = self.copies.len() >= MAX_COPIES || bytes + new.bytes > self.max_bytes;
            let index = self
                .copies
                .iter()
                .position(is_outdated)
                .or(is_full.then_some(0));
            let Some(old) = index.and_then(|index| self.copies.remove(index)) else {
                return Ok(());
            };
            fs::remove_dir_all(old.folder)?;
        }
    }
}

/// The file, if the policy lets the caller run it.
fn find_program(tracee: &Tracee, given: &GivenPath, view: &View, zones: &Zones) -> Result<OwnedFd> {
    let lookup = FileFinder {
        thread: tracee.thread()?,
        view,
    };
    let file = lookup.file(given, true)?;
    let access = zones.find(&file)?.map(|found| found.access);
    if !matches!(access, Some(ZoneAccess::Read | ZoneAccess::Write)) {
        return Err(Errno::ACCESS);
    }
    rustix::fs::access(procfs::path_of(&file), Access::EXEC_OK)?;
    Ok(file)
}

fn shebang_of(file: &OwnedFd) -> Result<Option<Shebang>> {
    let mut header = Vec::new();
    let mut reader = File::from(reopen(file, OFlags::RDONLY)?).take(HEADER_BYTES);
    reader
        .read_to_end(&mut header)
        .map_err(|error| errno_of(&error))?;
    Ok(parse_shebang(&header))
}

/// All that follows the interpreter is one argument.
fn parse_shebang(header: &[u8]) -> Option<Shebang> {
    let line = header
        .strip_prefix(b"#!")?
        .split(|byte| *byte == b'\n')
        .next()?;
    let mut parts = line.trim_ascii().splitn(2, |byte| b" \t".contains(byte));
    Some(Shebang {
        interpreter: parts.next().filter(|name| !name.is_empty())?.into(),
        argument: parts.next().map(|argument| argument.trim_ascii().into()),
    })
}

fn start_script(
    tracee: &mut Tracee,
    script: &GivenPath,
    shebang: &Shebang,
    real_interpreter: &[u8],
) -> Result<Answer> {
    let given = read_pointers(tracee, tracee.call.arguments[1])?;
    let mut arguments = vec![tracee.write_path(&shebang.interpreter)?];
    if let Some(argument) = &shebang.argument {
        arguments.push(tracee.write_path(argument)?);
    }
    arguments.push(tracee.write_path(&script.path)?);
    arguments.extend(given.iter().skip(1));
    arguments.push(0);
    let mut call = tracee.call;
    call.arguments[0] = tracee.write_path(real_interpreter)?;
    call.arguments[1] = tracee.write_words(&arguments)?;
    Ok(Answer::Replace(call, FollowUp::Nothing))
}

/// Copies a list of pointers that ends in a null one.
fn read_pointers(tracee: &Tracee, list: u64) -> Result<Vec<u64>> {
    let mut pointers = Vec::new();
    loop {
        let bytes = tracee
            .thread()?
            .read(list.wrapping_add(8 * pointers.len() as u64), 8)?;
        match u64::from_ne_bytes(bytes.as_chunks().0[0]) {
            0 => return Ok(pointers),
            _ if pointers.len() == MAX_ARGUMENTS => return Err(Errno::TOOBIG),
            pointer => pointers.push(pointer),
        }
    }
}

#[test]
fn test_a_shebang_has_at_most_one_argument() {
    let shebang = parse_shebang(b"#! /tmp/python  -u -E \nrest").unwrap();
    assert_eq!(shebang.interpreter, b"/tmp/python");
    assert_eq!(shebang.argument.unwrap(), b"-u -E");
    assert!(parse_shebang(b"#!\n").is_none() && parse_shebang(b"\x7fELF").is_none());
}
