//! The settings of the event exchange.

use super::settings::Settings;

const VHOST: &str = "event_exchange.vhost";
pub(super) const PLUGIN: &str = "rabbitmq_event_exchange";

#[derive(Clone, Debug)]
pub struct Events {
    /// Where the events of all vhosts are published.
    pub(crate) vhost: String,
    /// Whether the operator has asked for the exchange, by its plugin or by this setting. If not, a
    /// permission to read everything was not meant to show what happens in other vhosts.
    pub(crate) is_requested: bool,
}

impl Events {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let vhost = settings.optional_bare(VHOST);
        Self {
            is_requested: vhost.is_some(),
            vhost: vhost.unwrap_or_else(|| "/".to_owned()),
        }
    }
}
