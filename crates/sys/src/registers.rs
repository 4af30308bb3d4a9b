//! The registers of a task that is stopped in a system call.

use std::ffi::c_long;
use std::io;

use rustix::process::Pid;

use crate::result::check;

const GET_REGISTER_SET: c_long = 0x4204;
const SET_REGISTER_SET: c_long = 0x4205;
const GENERAL_REGISTERS: usize = 1;

/// # Safety
/// `address` and `data` must be what `request` takes.
pub(crate) unsafe fn ptrace(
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

/// # Safety
/// `T` must be plain numbers, since the kernel may fill it.
unsafe fn transfer<T>(request: c_long, task: Pid, set: usize, value: &mut T) -> io::Result<()> {
    let mut bytes = libc::iovec {
        iov_base: (value as *mut T).cast(),
        iov_len: size_of::<T>(),
    };
    // SAFETY: the request reads or fills no more than the vector says, and `value` outlives the call.
    unsafe { ptrace(request, task, set, &raw mut bytes as usize) }.map(drop)
}

/// The registers with which a task made a call. Each method that writes starts from these, so nothing of an
/// earlier change remains.
#[derive(Clone, Copy)]
pub struct Registers {
    task: Pid,
    values: libc::user_regs_struct,
}

impl Registers {
    /// The task must be stopped at the start of a call.
    pub fn read(task: Pid) -> io::Result<Self> {
        // SAFETY: the structure is plain numbers, of which all zeroes is a valid value.
        unsafe {
            let mut values: libc::user_regs_struct = std::mem::zeroed();
            transfer(GET_REGISTER_SET, task, GENERAL_REGISTERS, &mut values)?;
            Ok(Self { task, values })
        }
    }

    fn write(mut self) -> io::Result<()> {
        // SAFETY: the structure is plain numbers.
        unsafe {
            transfer(
                SET_REGISTER_SET,
                self.task,
                GENERAL_REGISTERS,
                &mut self.values,
            )
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Registers {
    const NO_CALL: u64 = u64::MAX;
    const CALL_INSTRUCTION_BYTES: u64 = 2;

    /// The lowest address of the stack that the task may be using. The 128 bytes beneath its pointer are its own.
    pub fn stack_end(&self) -> u64 {
        self.values.rsp.wrapping_sub(128)
    }

    /// At the start of a call: makes this one instead. The filter judges it afresh.
    pub fn replace_call(mut self, number: i64, arguments: [u64; 6]) -> io::Result<()> {
        let values = &mut self.values;
        values.orig_rax = number as u64;
        [
            values.rdi, values.rsi, values.rdx, values.r10, values.r8, values.r9,
        ] = arguments;
        self.write()
    }

    /// At the end of a call: gives its result to the call that the task made, which the kernel may yet restart.
    pub fn restore(mut self, result: i64) -> io::Result<()> {
        self.values.rax = result as u64;
        self.write()
    }

    /// At either end of a call: makes no call, and returns this.
    pub fn skip_call(mut self, result: i64) -> io::Result<()> {
        self.values.orig_rax = Self::NO_CALL;
        self.restore(result)
    }

    /// At either end of a call: the task will make its own call again from the start.
    pub fn rewind(mut self) -> io::Result<()> {
        self.values.rip = self.values.rip.wrapping_sub(Self::CALL_INSTRUCTION_BYTES);
        self.skip_call(self.values.orig_rax as i64)
    }
}

/// The methods do as those for x86_64 do.
#[cfg(target_arch = "aarch64")]
impl Registers {
    const NO_CALL: i64 = -1;
    const CALL_INSTRUCTION_BYTES: u64 = 4;

    fn set_number(&self, number: i64) -> io::Result<()> {
        const CALL_NUMBER: usize = 0x404;
        // SAFETY: the value is a number.
        unsafe {
            transfer(
                SET_REGISTER_SET,
                self.task,
                CALL_NUMBER,
                &mut (number as i32),
            )
        }
    }

    pub fn stack_end(&self) -> u64 {
        self.values.sp
    }

    pub fn replace_call(mut self, number: i64, arguments: [u64; 6]) -> io::Result<()> {
        self.values.regs[..6].copy_from_slice(&arguments);
        self.set_number(number)?;
        self.write()
    }

    pub fn restore(mut self, result: i64) -> io::Result<()> {
        self.values.regs[0] = result as u64;
        self.write()
    }

    pub fn skip_call(self, result: i64) -> io::Result<()> {
        self.set_number(Self::NO_CALL)?;
        self.restore(result)
    }

    pub fn rewind(mut self) -> io::Result<()> {
        self.values.pc = self.values.pc.wrapping_sub(Self::CALL_INSTRUCTION_BYTES);
        self.skip_call(self.values.regs[0] as i64)
    }
}
