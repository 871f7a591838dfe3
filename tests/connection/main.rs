//! Tests of a connection's state machine, with no socket and on a virtual clock. Most are scripted
//! with the rig in `script`. `conversations` feeds it random input through `any_bytes`.

mod any_bytes;
mod closing;
mod conversations;
mod heartbeats;
mod lease;
mod leaving;
mod purge;
mod revocation;
mod script;
mod sliced;
mod timeouts;
mod withheld;
