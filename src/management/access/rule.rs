//! What an operation demands of a request before it starts: a user tag, and perhaps the lease.
//!
//! An operation states its rule in its signature, by taking an [`Admitted`]:
//!
//! ```text
//! async fn delete(context: &Admitted<Leased<Admin>>, name: &str) -> Result<Outcome>
//! ```
//!
//! The only way to get one is to pass the rule's checks, so neither the API nor the console can
//! leave a check out. An operation that takes a bare [`RequestContext`] is open to every caller.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use axum::http::HeaderMap;

use super::caller::{Caller, UserTag};
use super::context::RequestContext;
use crate::config::Config;
use crate::management::http::server::Peer;
use crate::management::{ManagementState, Result};

pub(crate) trait Rule: 'static {
    const TAG: UserTag;
    const NEEDS_LEASE: bool = false;

    fn max_body_bytes(config: &Config) -> u64 {
        config.api.max_body_bytes
    }
}

/// Needs the tag `management`, which every [`Caller`] has.
pub(crate) enum Management {}

/// Needs the tag `policymaker`.
pub(crate) enum Policymaker {}

/// Needs the tag `monitoring`.
pub(crate) enum Monitoring {}

/// Needs the tag `administrator`.
pub(crate) enum Admin {}

/// As [`Admin`], and its body may hold a batch of messages, or the largest that the broker takes.
pub(crate) enum Migrator {}

/// Needs the tag of `R`, and the [lease](super::lease), so that the request is judged on current
/// definitions.
///
/// Every change to the catalog and every publish has such a rule. Reads do not, and neither do
/// actions on only this node, its connections or a queue's messages: an operator needs those on a
/// node that is cut off from the cluster.
pub(crate) struct Leased<R>(PhantomData<R>);

impl Rule for Management {
    const TAG: UserTag = UserTag::Management;
}

impl Rule for Policymaker {
    const TAG: UserTag = UserTag::Policymaker;
}

impl Rule for Monitoring {
    const TAG: UserTag = UserTag::Monitoring;
}

impl Rule for Admin {
    const TAG: UserTag = UserTag::Administrator;
}

impl Rule for Migrator {
    const TAG: UserTag = UserTag::Administrator;

    fn max_body_bytes(config: &Config) -> u64 {
        const BATCH_BYTES: u64 = 8 << 20;
        config.amqp.max_message_bytes + BATCH_BYTES
    }
}

impl<R: Rule> Rule for Leased<R> {
    const TAG: UserTag = R::TAG;
    const NEEDS_LEASE: bool = true;

    fn max_body_bytes(config: &Config) -> u64 {
        R::max_body_bytes(config)
    }
}

/// Who a request says that it is from.
pub(crate) enum Claim<'a> {
    Request {
        peer: Peer,
        headers: &'a HeaderMap,
        /// The only vhost that the request is about, if there is one.
        vhost: Option<&'a str>,
    },
    Known(Caller, Peer),
}

/// A [`RequestContext`] that has passed the checks of the rule `R`.
pub(crate) struct Admitted<R> {
    context: RequestContext,
    rule: PhantomData<fn() -> R>,
}

impl<R: Rule> Admitted<R> {
    /// Waits for the lease if the rule needs it, identifies the caller, and checks its tag.
    ///
    /// The lease comes first, so that a password that has been changed on another node is not
    /// accepted.
    pub(crate) async fn check(state: Arc<ManagementState>, claim: Claim<'_>) -> Result<Self> {
        let catalog = if R::NEEDS_LEASE {
            state.await_current_catalog().await?
        } else {
            state.node_state.catalog.snapshot()
        };
        let (caller, peer) = match claim {
            Claim::Request {
                peer,
                headers,
                vhost,
            } => (state.identify(peer, headers, vhost, &catalog).await?, peer),
            Claim::Known(caller, peer) => (caller.refreshed(&catalog)?, peer),
        };
        caller.require(R::TAG)?;
        Ok(Self {
            context: RequestContext::new(state, catalog, caller, peer),
            rule: PhantomData,
        })
    }
}

impl<R> Deref for Admitted<R> {
    type Target = RequestContext;

    fn deref(&self) -> &RequestContext {
        &self.context
    }
}

impl RequestContext {
    /// Checks a rule for a caller that is already known. The compiler infers `R` from the operation
    /// that the result is passed to.
    pub(crate) async fn admit<R: Rule>(&self) -> Result<Admitted<R>> {
        Admitted::check(
            self.state.clone(),
            Claim::Known(self.caller.clone(), self.peer),
        )
        .await
    }
}
