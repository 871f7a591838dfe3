//! What the channels of one connection share: who the client is, what it may do, and how much of
//! the broker's memory it takes.

use std::mem;
use std::time::Duration;

use super::Peer;
use super::pending_counts::PendingCounts;
use super::publisher::ExchangeCache;
use super::{ClientContext, ShardContext};
use crate::audit::Actor;
use crate::auth::{Access, LoginAttempt, Principal, Proof};
use crate::base::{ChannelId, ConnectionId, Error, ErrorKind, Name, Permit, SteadyTime, Timestamp};
use crate::catalog::{Catalog, Command};
use crate::routing::RoutingShare;

/// What a connection's publishes may cost before its queues have taken them.
pub(super) const CREDIT_BYTES: u64 = 512 << 10;
/// For how long after running out of credit a connection is reported as in `flow`.
const FLOW_STATE_HOLD: Duration = Duration::from_secs(1);

/// A client that has logged in and has opened a vhost.
///
/// A protocol uses it in this order:
///
/// 1. A [`PendingLogin`](super::PendingLogin) yields a principal. Once any
///    [`vhost_inquiry`](Principal::vhost_inquiry) has been answered, [`open`](Self::open) makes
///    the session.
/// 2. Before each batch of input and each event, if [`is_access_current`](Self::is_access_current)
///    is false: [`refresh_access`](Self::refresh_access), and then check each channel's reads.
/// 3. Input is read only while the session [`has_credit`](Self::has_credit). `Event::Credit` goes
///    to [`return_credit`](Self::return_credit), and every other event to its channel.
/// 4. [`flush_counters`](Self::flush_counters) ends each batch.
/// 5. At [`next_timeout`](Self::next_timeout): [`handle_timeout`](Self::handle_timeout).
/// 6. Once its channels have closed: [`delete_exclusive_queues`](Self::delete_exclusive_queues).
///
/// An error from any of these ends the connection.
#[derive(Debug)]
pub(crate) struct ClientSession {
    pub(super) id: ConnectionId,
    pub(super) principal: Principal,
    /// The name of the connection.
    pub(super) name: Name,
    /// The principal's permissions in the session's vhost.
    pub(super) access: Access,
    pub(super) opened_at: SteadyTime,
    /// The same moment as a time of day, for reports.
    pub(crate) connected_at: Timestamp,
    /// The credit in use by publishes that were sent or that wait for the lease or for their route.
    /// A proxied publish may hold it until its confirm.
    pub(super) in_flight_bytes: u64,
    out_of_credit_at: Option<SteadyTime>,
    pub(super) routing_share: RoutingShare,
    /// The bytes of open transactions. The protocol adds those of half-received messages.
    pub(crate) staged_bytes: usize,
    /// Whether the client has ever asked for a queue that must be deleted when it goes.
    pub(super) owns_queues: bool,
    pub(super) exchange_cache: ExchangeCache,
    /// Whether the client has gone. What it sent may still be waiting to be carried out.
    pub(crate) has_hung_up: bool,
    /// When its channels stop waiting for the lease, if one has waited since the node last had it.
    pub(crate) lease_deadline: Option<SteadyTime>,
    /// Its place under the connection limits of the vhost, the user and the node.
    _permits: [Permit; 3],
}

/// Whether a closing session must wait for the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cleanup {
    Done,
    /// The catalog's outcome will come addressed to the default [`ChannelId`].
    Pending,
}

impl ClientSession {
    /// Admits a client to a vhost, if it has permissions there and no connection limit is reached.
    pub(crate) fn open(
        id: ConnectionId,
        peer: &Peer,
        mut principal: Principal,
        vhost_name: &str,
        context: &ShardContext,
    ) -> Result<Self, Error> {
        let user = principal.name().clone();
        let refused = |detail: &str| {
            let text = format!("access to vhost '{vhost_name}' refused for user '{user}'{detail}");
            Error::new(ErrorKind::NotAllowed, text)
        };
        let limit_reached =
            |whose: &str| refused(&format!(": the connection limit of {whose} is reached"));

        let Some(vhost) = context.catalog.vhost(vhost_name) else {
            let text = format!("vhost {vhost_name} not found");
            return Err(Error::new(ErrorKind::NotAllowed, text));
        };
        // The user may have been changed or deleted since the login.
        principal
            .refresh(&context.catalog)
            .map_err(|_| refused(""))?;
        let access = principal.access(&vhost.name).ok_or_else(|| refused(""))?;

        let vhost_permit = vhost
            .connections
            .take(vhost.max_connections)
            .ok_or_else(|| limit_reached("the vhost"))?;
        let user_permit = principal
            .take_connection_permit()
            .ok_or_else(|| limit_reached("the user"))?;
        let server = &context.server;
        let node_permit = server
            .connections
            .take(server.amqp.connection_max)
            .ok_or_else(|| limit_reached("the node"))?;

        Ok(Self {
            id,
            principal,
            name: peer.to_string().into(),
            access,
            opened_at: context.now.steady,
            connected_at: context.now.wall,
            in_flight_bytes: 0,
            out_of_credit_at: None,
            routing_share: RoutingShare::default(),
            staged_bytes: 0,
            owns_queues: false,
            exchange_cache: ExchangeCache::default(),
            has_hung_up: false,
            lease_deadline: None,
            _permits: [vhost_permit, user_permit, node_permit],
        })
    }

    pub(crate) fn user(&self) -> &Name {
        self.principal.name()
    }

    pub(super) fn actor(&self) -> Actor {
        Actor {
            user: self.user().clone(),
            peer: self.name.clone(),
        }
    }

    #[inline]
    pub(crate) fn vhost(&self) -> &Name {
        self.access.vhost()
    }

    #[inline]
    pub(crate) fn is_access_current(&self, catalog: &Catalog) -> bool {
        self.principal.is_current(catalog)
    }

    /// Takes over a change of users or permissions. Fails if the client may no longer be connected.
    pub(crate) fn refresh_access(&mut self, catalog: &Catalog) -> Result<(), Error> {
        self.principal.refresh(catalog)?;
        if catalog.vhost(self.vhost()).is_none() {
            return Err(self.vhost_deleted());
        }
        let Some(access) = self.principal.access(self.vhost()) else {
            let text = format!(
                "user '{}' no longer has access to vhost '{}'",
                self.user(),
                self.vhost()
            );
            return Err(Error::new(ErrorKind::Terminated, text));
        };
        self.access = access;
        // An exchange in the cache is one that the old permissions allowed.
        self.exchange_cache.clear();
        Ok(())
    }

    /// Has the backends check a new token, and returns whether there will be a reply for
    /// [`renew`](Self::renew). A login without a token has nothing to renew.
    pub(crate) fn start_renewal(token: &[u8], context: &mut ClientContext) -> bool {
        let principal = &context.session.principal;
        if principal.expires_at().is_none() {
            return false;
        }
        let attempt = LoginAttempt {
            user: principal.name().clone(),
            proof: Proof::Token(token.into()),
            address: principal.address(),
        };
        context.ask_backends(ChannelId::default(), attempt.into());
        true
    }

    /// Takes over the expiry and the permissions of the new token. The caller must then
    /// [`refresh_access`](Self::refresh_access), and check each channel's reads.
    pub(crate) fn renew(&mut self, login: Result<Box<Principal>, String>) -> Result<(), Error> {
        let reason = match login {
            Ok(mut principal) if principal.name() == self.user() => {
                // A backend that has admitted the user to the vhost is not asked again.
                principal.record_vhost_verdict(self.vhost().clone(), true);
                self.principal = *principal;
                return Ok(());
            }
            Ok(principal) => format!("it is for the user '{}'", principal.name()),
            Err(reason) => reason,
        };
        let user = &**self.user();
        tracing::warn!(target: "connection", user, "new secret refused: {reason}");
        let text = "the new secret was refused. The broker's log has the cause";
        Err(Error::new(ErrorKind::NotAllowed, text))
    }

    /// Whether the client may publish more. One message may overdraw the credit.
    #[inline]
    pub(crate) fn has_credit(&self) -> bool {
        self.in_flight_bytes < CREDIT_BYTES
    }

    /// Queues have taken publishes that cost `bytes`.
    #[inline]
    pub(crate) fn return_credit(&mut self, bytes: u64) {
        self.in_flight_bytes -= bytes;
    }

    pub(crate) fn has_publishes_in_flight(&self) -> bool {
        self.in_flight_bytes > 0
    }

    /// By how much a large message has overdrawn the credit.
    pub(crate) fn overdraft_bytes(&self) -> usize {
        self.in_flight_bytes.saturating_sub(CREDIT_BYTES) as usize
    }

    /// Call it after each batch of input, for [`is_in_flow`](Self::is_in_flow).
    pub(crate) fn record_credit_use(&mut self, now: SteadyTime) {
        if !self.has_credit() {
            self.out_of_credit_at = Some(now);
        }
    }

    /// Whether the client is out of credit, or lately was.
    pub(crate) fn is_in_flow(&self, now: SteadyTime) -> bool {
        let ran_out_lately = self
            .out_of_credit_at
            .is_some_and(|time| now.since(time) < FLOW_STATE_HOLD);
        ran_out_lately || !self.has_credit()
    }

    /// Adds the batch's publishes to the metrics of their exchanges.
    pub(crate) fn flush_counters(&mut self, pending: &mut PendingCounts) {
        self.exchange_cache.flush_counters(pending);
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.principal.expires_at()
    }

    /// Fails if the login has expired.
    pub(crate) fn handle_timeout(&self, now: SteadyTime) -> Result<(), Error> {
        self.principal.check_expiry(now)
    }

    /// Asks the catalog to delete the exclusive queues and reply queues of the session in
    /// `context`.
    pub(crate) fn delete_exclusive_queues(context: &mut ClientContext) -> Cleanup {
        if !mem::take(&mut context.session.owns_queues) {
            return Cleanup::Done;
        }
        context.submit(
            ChannelId::default(),
            Command::ReleaseOwner(context.session.id),
        );
        Cleanup::Pending
    }

    #[cold]
    pub(super) fn vhost_deleted(&self) -> Error {
        let text = format!("vhost '{}' is deleted", self.vhost());
        Error::new(ErrorKind::Terminated, text)
    }
}
