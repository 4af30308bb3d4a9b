//! The `kubernetes` back end: an instance is a pod, and its channel is an `exec` session in that pod.
//!
//! A cluster may accept a NetworkPolicy and not enforce it, so each pod tries to reach a canary before it is used.

mod backend;
mod canary;
mod client;
mod connection;
mod lossless;
mod manifest;
mod network_policy;
mod pod;
mod pool;
mod verify;

pub(crate) use backend::Cluster;
