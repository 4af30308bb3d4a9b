//! `SO_SNDBUF` and `SO_RCVBUF`, where memory is supervised. A size is cut down to the usual default, which the
//! meter assumes, as the kernel cuts it down to `net.core.wmem_max`.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use shutfast_sys::{errno_of, keyed};

use super::caller::CallingThread;

/// The kernel doubles this.
const MAX_BUFFER_BYTES: u32 = 104 << 10;

pub fn set_buffer_size(caller: &CallingThread, arguments: [u64; 6]) -> Result<()> {
    let [socket, level, option, address, length, _] = arguments;
    // A workload's own filter can send a tracer any call.
    let options = [libc::SO_SNDBUF, libc::SO_RCVBUF];
    if level as i32 != libc::SOL_SOCKET || !options.contains(&(option as i32)) {
        return Err(Errno::NOSYS);
    }
    let socket = match caller.copy_descriptor(socket as i32) {
        Err(Errno::BADF) => return Err(Errno::BADF),
        // The caller is a template's fork, or a filter around shutfast denies the copy. The size is only a hint.
        Err(_) => return Ok(()),
        Ok(socket) => socket,
    };
    if (length as i32) < 4 {
        return Err(Errno::INVAL);
    }
    let asked = u32::from_ne_bytes(caller.read(address, 4)?.as_chunks().0[0]);
    keyed::set_socket_option(socket.as_fd(), option as i32, asked.min(MAX_BUFFER_BYTES))
        .map_err(|error| errno_of(&error))
}
