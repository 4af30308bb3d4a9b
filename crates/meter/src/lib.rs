//! Supervised memory and disk.

pub use shutfast_jail::{Check, Occasion};
