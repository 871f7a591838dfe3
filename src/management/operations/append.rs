//! Adds messages from another broker to a queue, with the exchange, key, user and death history
//! that they had there. `lepus migrate` does this.

use super::messages::check_size;
use crate::auth::Permission;
use crate::client::Appended;
use crate::management::access::rule::{Admitted, Leased, Migrator};
use crate::management::{Error, Result};
use crate::message::Properties;
use crate::protocols::amqp091::take_publish;

/// `frames` are those of a `basic.publish` for each message, with its body in one frame.
pub(crate) async fn append(
    context: &Admitted<Leased<Migrator>>,
    vhost: &str,
    queue: &str,
    mut frames: &[u8],
) -> Result<Appended> {
    let queue = context.queue(vhost, queue, Permission::Write).await?;
    if context.node_state().alarm().is_some() {
        return Err(Error::unavailable("the broker has a memory or disk alarm"));
    }
    let mut messages = Vec::new();
    while !frames.is_empty() {
        let mut message = take_publish(&mut frames)
            .ok_or_else(|| Error::bad_request("the body is not a list of basic.publish frames"))?;
        let properties = Properties::parse(message.properties)?;
        // The messages in front of one that is too large still go.
        match check_size(context, &message) {
            Err(error) if messages.is_empty() => return Err(error),
            Err(_) => break,
            Ok(()) => {}
        }
        message.is_dead_lettered = properties
            .headers
            .is_some_and(|headers| headers.get("x-death").is_some());
        messages.push((message, message.meta(&properties)?));
    }
    Ok(context.state.direct_client.append(queue, &messages).await?)
}
