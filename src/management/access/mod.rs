//! Decides who is calling and what that caller may do. The API and the console both come through
//! here, so they obey the same rules.
//!
//! A request is checked in three steps:
//!
//! 1. `login` authenticates it, which yields a [`Caller`].
//! 2. [`Admitted`](rule::Admitted) checks the [`rule`] of the operation: a user tag, and perhaps
//!    the lease.
//! 3. [`RequestContext`] checks the caller's permissions on each vhost and resource that is named.

mod caller;
mod commands;
mod context;
pub(super) mod lease;
mod login;
pub(super) mod rule;

pub(crate) use self::caller::{Caller, UserTag};
pub(crate) use self::context::RequestContext;
