//! Changes the registers of a task that is stopped in a system call.

use std::ffi::c_long;
use std::io;

use rustix::process::Pid;

use crate::result::check;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// # Safety
/// `address` and `data` must be what `request` takes.
pub unsafe fn ptrace(
    request: c_long,
    task: Pid,
    address: usize,
    data: usize,
) -> io::Result<c_long> {
    // SAFETY: the caller's promise.
    check(unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            request,
            task.as_raw_pid() as c_long,
            address,
            data,
        )
    })
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::ffi::c_long;
    use std::io;

    use rustix::process::Pid;

    use crate::registers::ptrace;

    fn set(task: Pid, register: libc::c_int, value: u64) -> io::Result<()> {
        const POKE_USER: c_long = 6;
        // SAFETY: the request takes an offset among the tracee's registers, and a number.
        unsafe { ptrace(POKE_USER, task, register as usize * 8, value as usize) }.map(drop)
    }

    pub fn set_number(task: Pid, number: i64) -> io::Result<()> {
        set(task, libc::ORIG_RAX, number as u64)
    }

    pub fn set_result(task: Pid, result: i64) -> io::Result<()> {
        set(task, libc::RAX, result as u64)
    }

    pub fn set_arguments(task: Pid, [second, third, fourth]: [u64; 3]) -> io::Result<()> {
        set(task, libc::RSI, second)?;
        set(task, libc::RDX, third)?;
        set(task, libc::R10, fourth)
    }
}

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use std::ffi::c_long;
    use std::io;

    use rustix::process::Pid;

    use crate::registers::ptrace;

    const GET_REGISTERS: c_long = 0x4204;
    const SET_REGISTERS: c_long = 0x4205;
    const GENERAL: usize = 1;
    const CALL_NUMBER: usize = 0x404;

    /// A short slice stands for the first registers of the set.
    fn transfer<T: Copy>(
        request: c_long,
        task: Pid,
        set: usize,
        values: &mut [T],
    ) -> io::Result<()> {
        let mut bytes = libc::iovec {
            iov_base: values.as_mut_ptr().cast(),
            iov_len: size_of_val(values),
        };
        // SAFETY: the request reads or fills the numbers that the vector points at, which outlive the call.
        unsafe { ptrace(request, task, set, &raw mut bytes as usize) }.map(drop)
    }

    pub fn set_number(task: Pid, number: i64) -> io::Result<()> {
        transfer(SET_REGISTERS, task, CALL_NUMBER, &mut [number as i32])
    }

    pub fn set_result(task: Pid, result: i64) -> io::Result<()> {
        transfer(SET_REGISTERS, task, GENERAL, &mut [result])
    }

    pub fn set_arguments(task: Pid, arguments: [u64; 3]) -> io::Result<()> {
        let mut values = [0; 4];
        transfer(GET_REGISTERS, task, GENERAL, &mut values)?;
        values[1..].copy_from_slice(&arguments);
        transfer(SET_REGISTERS, task, GENERAL, &mut values)
    }
}
