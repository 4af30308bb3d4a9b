//! System calls that are answered in the kernel's place, because a filter cannot read their memory or files.
//!
//! A call's memory is copied once, and the answer acts on that copy. A call that could do harm is never let go
//! on. `answerer` takes the calls from a seccomp listener, and `caller` reaches the task that made one. The tracer
//! of the `landlock` back end uses the same answers.

mod affinity;
mod answerer;
mod buffers;
mod caller;
mod chmod;
mod fallocate;
mod folder_move;
mod memfd;
mod open;
mod opener;
mod rename;
mod resolve;
mod sysinfo;

pub use affinity::set_affinity;
pub use answerer::CallAnswerer;
pub use buffers::set_buffer_size;
pub use caller::CallingThread;
pub use open::OpenHow;
pub use opener::serve_opener;
pub use sysinfo::fill_sysinfo;
