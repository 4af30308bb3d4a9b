//! `getaddrinfo` and `freeaddrinfo`, as far as Rust's standard library uses them: a name, and no service.

use std::ffi::{CStr, c_char, c_int};
use std::net::IpAddr;
use std::ptr;

use super::hosts;

/// One entry of a list. `info` comes first, so a pointer to it is a pointer to the whole.
#[repr(C)]
struct AddressNode {
    info: libc::addrinfo,
    ipv4: libc::sockaddr_in,
    ipv6: libc::sockaddr_in6,
}

/// # Safety
/// As for `getaddrinfo`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_getaddrinfo(
    name: *const c_char,
    service: *const c_char,
    _hints: *const libc::addrinfo,
    list: *mut *mut libc::addrinfo,
) -> c_int {
    if name.is_null() || !service.is_null() {
        return libc::EAI_SERVICE;
    }
    // SAFETY: the caller passes a string.
    let name = unsafe { CStr::from_ptr(name) };
    let addresses = match hosts::addresses_of(&name.to_string_lossy()) {
        Ok(addresses) if addresses.is_empty() => return libc::EAI_NONAME,
        Ok(addresses) => addresses,
        Err(error) if error.kind() == std::io::ErrorKind::TimedOut => return libc::EAI_AGAIN,
        Err(_) => return libc::EAI_FAIL,
    };
    let mut first = ptr::null_mut();
    for address in addresses.into_iter().rev() {
        first = prepend(address, first);
    }
    // SAFETY: the caller passes a place for the list.
    unsafe { list.write(first) };
    0
}

fn prepend(address: IpAddr, next: *mut libc::addrinfo) -> *mut libc::addrinfo {
    // SAFETY: all zeroes is valid for these C structures. The node is ours alone until it is returned.
    unsafe {
        let node = Box::into_raw(Box::new(std::mem::zeroed::<AddressNode>()));
        match address {
            IpAddr::V4(address) => {
                (*node).ipv4.sin_family = libc::AF_INET as _;
                (*node).ipv4.sin_addr.s_addr = u32::from_ne_bytes(address.octets());
                (*node).info.ai_family = libc::AF_INET;
                (*node).info.ai_addr = (&raw mut (*node).ipv4).cast();
                (*node).info.ai_addrlen = size_of::<libc::sockaddr_in>() as _;
            }
            IpAddr::V6(address) => {
                (*node).ipv6.sin6_family = libc::AF_INET6 as _;
                (*node).ipv6.sin6_addr.s6_addr = address.octets();
                (*node).info.ai_family = libc::AF_INET6;
                (*node).info.ai_addr = (&raw mut (*node).ipv6).cast();
                (*node).info.ai_addrlen = size_of::<libc::sockaddr_in6>() as _;
            }
        }
        (*node).info.ai_socktype = libc::SOCK_STREAM;
        (*node).info.ai_next = next;
        node.cast()
    }
}

/// # Safety
/// `list` must come from [`__wrap_getaddrinfo`], and must not be used again.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_freeaddrinfo(mut list: *mut libc::addrinfo) {
    while !list.is_null() {
        // SAFETY: each entry is a box that `prepend` made.
        let node = unsafe { Box::from_raw(list.cast::<AddressNode>()) };
        list = node.info.ai_next;
    }
}
