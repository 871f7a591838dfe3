//! The inside of the Lepus broker, shared by its binaries, tests and benchmarks.
//!
//! **This library is internal and may change in any release.** What Lepus offers is its protocols,
//! flags, settings and data format. `docs/architecture.md` says how the modules fit together.

pub mod audit;
pub mod auth;
pub mod base;
mod bridges;
pub mod catalog;
pub mod cli;
pub mod client;
pub mod cluster;
pub mod config;
pub mod definitions;
pub mod management;
pub mod message;
pub mod net;
pub mod node;
pub mod protocols;
pub mod queues;
mod raft;
pub mod routing;
pub mod runtime;
pub mod shard;
pub mod storage;
