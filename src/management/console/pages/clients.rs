//! Connections, channels and consumers: their lists and their pages.

use std::time::Duration;

use maud::{Markup, Render, html};
use serde_json::Value;

use crate::management::Result;
use crate::management::console::action::reword_not_found;
use crate::management::console::actions::messages::CLOSE_CONNECTION;
use crate::management::console::link::Link;
use crate::management::console::page_request::{PageRequest, no_such};
use crate::management::console::view::layout::Page;
use crate::management::console::view::table::{Column, Table, rows};
use crate::management::console::view::widgets::{
    badges, card, count, date_time, facts, integer, items, limit, live, pairs, plain, rate, state,
    text, tiles,
};
use crate::management::documents::projection::Document;
use crate::management::format::{size, span};
use crate::management::operations::connections::{self, Filter};

const USER: Column = Column::text("User", "user", |_, row| plain(&row["user"]));
const STATE: Column = Column::text("State", "state", |_, row| state(&row["state"]));
const UNACKED: Column = Column::number("Unacked", "messages_unacknowledged", |_, row| {
    count(&row["messages_unacknowledged"])
});

const CONNECTIONS: [Column; 9] = [
    Column::text("Client", "name", |_, row| {
        html! {
            (client_link("connection", &row["name"]))
            small { (text(&row["user_provided_name"])) }
        }
    })
    .also_showing("user_provided_name"),
    Column::VHOST,
    Column::NODE,
    USER,
    STATE,
    Column::number("Channels", "channels", |_, row| count(&row["channels"])).minor(),
    Column::number("From client", "recv_oct_details.rate", |_, row| {
        byte_rate(&row["recv_oct_details"])
    })
    .minor(),
    Column::number("To client", "send_oct_details.rate", |_, row| {
        byte_rate(&row["send_oct_details"])
    })
    .minor(),
    Column::number("Connected", "connected_at", |_, row| {
        date_time(integer(&row["connected_at"]))
    })
    .minor(),
];

const CHANNELS: [Column; 10] = [
    Column::text(
        "Channel",
        "name",
        |_, row| html! { (client_link("channel", &row["name"])) " " (modes(row)) },
    ),
    Column::VHOST,
    Column::NODE,
    USER,
    STATE,
    Column::number("Consumers", "consumer_count", |_, row| {
        count(&row["consumer_count"])
    })
    .minor(),
    UNACKED,
    Column::number(
        "Publish/s",
        "message_stats.publish_details.rate",
        |_, row| rate(&row["message_stats"]["publish_details"]),
    )
    .minor(),
    Column::number(
        "Deliver/s",
        "message_stats.deliver_get_details.rate",
        |_, row| rate(&row["message_stats"]["deliver_get_details"]),
    )
    .minor(),
    Column::number("Ack/s", "message_stats.ack_details.rate", |_, row| {
        rate(&row["message_stats"]["ack_details"])
    })
    .minor(),
];

pub(super) const CONSUMERS: [Column; 7] = [
    Column::text("Tag", "consumer_tag", |_, row| consumer_link(row)),
    Column::text("Queue", "queue.name", |_, row| queue_link(row)),
    Column::text("Vhost", "queue.vhost", |_, row| {
        plain(&row["queue"]["vhost"])
    })
    .minor(),
    Column::text("Channel", "channel_details.name", |_, row| {
        client_link("channel", &row["channel_details"]["name"])
    })
    .minor(),
    Column::text("State", "activity_status", |_, row| {
        let auto_ack = badges(&[(row["ack_required"] == false, "auto-ack")]);
        html! { (state(&row["activity_status"])) " " (auto_ack) }
    }),
    Column::number("Prefetch", "prefetch_count", |_, row| {
        limit(&row["prefetch_count"])
    })
    .minor(),
    UNACKED,
];

pub(crate) async fn list_connections(request: &PageRequest) -> Result<Page> {
    let connections = connections::list(request, filter(request))
        .await
        .map_err(reword_not_found)?;
    let table = Table::new("connections", &CONNECTIONS)
        .with_vhost_choice()
        .searchable(request, &connections)?;
    Ok(Page::new("Connections", table))
}

pub(crate) async fn list_channels(request: &PageRequest) -> Result<Page> {
    let channels = connections::channels(request, filter(request))
        .await
        .map_err(reword_not_found)?;
    let table = Table::new("channels", &CHANNELS)
        .with_vhost_choice()
        .searchable(request, &channels)?;
    Ok(Page::new("Channels", table))
}

pub(crate) async fn list_consumers(request: &PageRequest) -> Result<Page> {
    let consumers = connections::consumers(request, request.optional_query("vhost"))
        .await
        .map_err(reword_not_found)?;
    let table = Table::new("consumers", &CONSUMERS)
        .with_vhost_choice()
        .searchable(request, &consumers)?;
    Ok(Page::new("Consumers", table))
}

pub(crate) async fn show_connection(request: &PageRequest) -> Result<Page> {
    let name = request.query("name");
    let lookup = connections::find(request, name);
    let found = request.find("connection", &["name"], lookup).await?;
    let channels = Table::new("channels", &CHANNELS).embedded(request, &found.channels())?;
    let connection = found.to_full_json(request);
    let body = html! {
        (tiles(&[
            ("Channels", count(&connection["channels"])),
            ("From client", byte_rate(&connection["recv_oct_details"])),
            ("To client", byte_rate(&connection["send_oct_details"])),
            ("Waiting to be sent", size(integer(&connection["send_pend"])).render()),
        ]))
        .columns {
            (card("Session", connection_settings(&connection)))
            (card("Client", client_properties(&connection)))
        }
        (card("Channels", channels))
    };
    Ok(Page::new(name, live("connection", body))
        .about("Connection", found.vhost())
        .with_tools(request.button(&CLOSE_CONNECTION, &[("name", name)])))
}

fn connection_settings(connection: &Value) -> Markup {
    let user = html! { (text(&connection["user"])) ", by " (text(&connection["auth_mechanism"])) };
    let heartbeat = match integer(&connection["timeout"]) {
        0 => "none".into(),
        seconds => span(Duration::from_secs(seconds)),
    };
    let frame_max = size(integer(&connection["frame_max"]));
    let tls = if connection["ssl"] == true {
        plain(&connection["ssl_protocol"])
    } else {
        "no".render()
    };
    facts(&[
        ("State", state(&connection["state"])),
        ("User", user),
        ("Connected", date_time(integer(&connection["connected_at"]))),
        ("Heartbeat", heartbeat.render()),
        ("Largest frame", frame_max.render()),
        ("Channel limit", limit(&connection["channel_max"])),
        ("TLS", tls),
        ("Certificate", plain(&connection["peer_cert_subject"])),
    ])
}

fn client_properties(connection: &Value) -> Markup {
    let mut shown = Vec::new();
    if let Value::Object(properties) = &connection["client_properties"] {
        for (name, value) in properties {
            let value = if value.is_object() {
                pairs(value)
            } else {
                plain(value)
            };
            shown.push((name.as_str(), value));
        }
    }
    facts(&shown)
}

pub(crate) async fn show_channel(request: &PageRequest) -> Result<Page> {
    let lookup = connections::find_channel(request, request.query("name"));
    let found = request.find("channel", &["name"], lookup).await?;
    let channel = found.to_full_json(request);
    let stats = &channel["message_stats"];
    let consumers = items(&channel["consumer_details"]);
    let settings = facts(&[
        (
            "Connection",
            client_link("connection", &channel["connection_details"]["name"]),
        ),
        (
            "State",
            html! { (state(&channel["state"])) " " (modes(&channel)) },
        ),
        ("User", plain(&channel["user"])),
        ("Prefetch, each consumer", limit(&channel["prefetch_count"])),
        (
            "Prefetch, whole channel",
            limit(&channel["global_prefetch_count"]),
        ),
        (
            "Uncommitted messages",
            count(&channel["messages_uncommitted"]),
        ),
        ("Uncommitted acks", count(&channel["acks_uncommitted"])),
    ]);
    let body = html! {
        (tiles(&[
            ("Publish/s", rate(&stats["publish_details"])),
            ("Confirm/s", rate(&stats["confirm_details"])),
            ("Unconfirmed", count(&channel["messages_unconfirmed"])),
            ("Deliver/s", rate(&stats["deliver_get_details"])),
            ("Ack/s", rate(&stats["ack_details"])),
            ("Unacked", count(&channel["messages_unacknowledged"])),
        ]))
        (card("Settings", settings))
        (card("Consumers", rows(request, &CONSUMERS, consumers)))
    };
    Ok(Page::new(request.query("name"), live("channel", body))
        .about("Channel", text(&channel["vhost"])))
}

pub(crate) async fn show_consumer(request: &PageRequest) -> Result<Page> {
    let vhost = request.query("vhost");
    let tag = request.query("name");
    let consumers = connections::consumers(request, Some(vhost))
        .await
        .map_err(reword_not_found)?;
    // A tag is unique only within its channel.
    let found = consumers
        .iter()
        .find(|consumer| {
            consumer.name() == tag && consumer.channel.name() == request.query("channel")
        })
        .ok_or_else(|| no_such("consumer", tag))?;
    let consumer = &found.to_full_json(request);
    let timeout = match integer(&consumer["consumer_timeout"]) {
        // Either value means that there is no timeout.
        0 | u64::MAX => String::new(),
        millis => span(Duration::from_millis(millis)),
    };
    let settings = facts(&[
        ("Queue", queue_link(consumer)),
        (
            "Channel",
            client_link("channel", &consumer["channel_details"]["name"]),
        ),
        ("State", state(&consumer["activity_status"])),
        ("Unacked", count(&consumer["messages_unacknowledged"])),
        ("Prefetch", limit(&consumer["prefetch_count"])),
        ("Acknowledges", plain(&consumer["ack_required"])),
        ("Exclusive", plain(&consumer["exclusive"])),
        ("Must ack within", timeout.render()),
        ("Arguments", pairs(&consumer["arguments"])),
    ]);
    Ok(Page::new(tag, live("consumer", card("Settings", settings))).about("Consumer", vhost))
}

fn filter(request: &PageRequest) -> Filter<'_> {
    Filter {
        vhost: request.optional_query("vhost"),
        user: None,
    }
}

/// Links to a connection or a channel. The label leaves out the broker's own address, so
/// `client -> broker (1)` is shown as `client (1)`.
fn client_link(path: &str, name: &Value) -> Markup {
    let name = text(name);
    let (client, broker) = name.split_once(" -> ").unwrap_or((name, ""));
    let channel_number = broker.find(' ').map_or("", |space| &broker[space..]);
    Link::named(path, name).labelled(&format!("{client}{channel_number}"))
}

fn consumer_link(consumer: &Value) -> Markup {
    let tag = text(&consumer["consumer_tag"]);
    Link::within("consumer", text(&consumer["queue"]["vhost"]), tag)
        .with("channel", text(&consumer["channel_details"]["name"]))
        .labelled(tag)
}

fn queue_link(consumer: &Value) -> Markup {
    let name = text(&consumer["queue"]["name"]);
    Link::queue(text(&consumer["queue"]["vhost"]), name).labelled(name)
}

fn modes(channel: &Value) -> Markup {
    badges(&[
        (channel["confirm"] == true, "confirms"),
        (channel["transactional"] == true, "transactions"),
    ])
}

fn byte_rate(details: &Value) -> Markup {
    let bytes = details["rate"].as_f64().unwrap_or_default() as u64;
    html! { span.zero[bytes == 0] { (size(bytes)) "/s" } }
}
