//! The gate, through its public interface.

mod limits;
mod messages;
mod notebooks;
mod properties;
mod rules;
mod settings;
mod support;
mod unknowns;
