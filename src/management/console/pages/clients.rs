//! Connections, channels and consumers: their lists and their pages.

use std::time::Duration;

use maud::{Markup, Render, html};
use serde_json::Value;

use super::Page;
use crate::management::Result;
use crate::management::console::actions::CLOSE;
use crate::management::console::link::Link;
use crate::management::console::page_request::{PageRequest, absent};
use crate::management::console::table::{Column, Table, rows};
use crate::management::console::widgets::{
    badges, card, count, facts, items, limit, live, moment, pairs, plain, rate, state, text, tiles,
    whole,
};
use crate::management::format::{size, span};

const USER: Column = Column::text("User", "user", |_, row| plain(&row["user"])).minor();
const STATE: Column = Column::text("State", "state", |_, row| state(&row["state"]));
const UNACKED: Column = Column::number("Unacked", "messages_unacknowledged", |_, row| {
    count(&row["messages_unacknowledged"])
});

const CONNECTIONS: [Column; 9] = [
    Column::text("Client", "name", |_, row| {
        html! { (client_link("connection", &row["name"])) small { (text(&row["user_provided_name"])) } }
    }),
    Column::VHOST,
    Column::NODE,
    USER,
    STATE,
    Column::number("Channels", "channels", |_, row| count(&row["channels"])),
    Column::number("From client", "recv_oct_details.rate", |_, row| {
        byte_rate(&row["recv_oct_details"])
    })
    .minor(),
    Column::number("To client", "send_oct_details.rate", |_, row| {
        byte_rate(&row["send_oct_details"])
    })
    .minor(),
    Column::number("Connected", "connected_at", |_, row| {
        moment(whole(&row["connected_at"]))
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

pub(crate) const CONSUMERS: [Column; 7] = [
    Column::text("Tag", "consumer_tag", |_, row| {
        let link = Link::within("consumer", text(&row["queue"]["vhost"]), text(&row["consumer_tag"]));
        link.with("channel", text(&row["channel_details"]["name"])).labelled(text(&row["consumer_tag"]))
    }),
    Column::text("Queue", "queue.name", |_, row| queue_link(row)),
    Column::text("Vhost", "queue.vhost", |_, row| plain(&row["queue"]["vhost"])).minor(),
    Column::text("Channel", "channel_details.name", |_, row| client_link("channel", &row["channel_details"]["name"]))
        .minor(),
    Column::text("State", "activity_status", |_, row| {
        html! { (state(&row["activity_status"])) " " (badges(&[(row["ack_required"] == false, "auto-ack")])) }
    })
    .minor(),
    Column::number("Prefetch", "prefetch_count", |_, row| limit(&row["prefetch_count"])).minor(),
    UNACKED,
];

pub(crate) async fn connections(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "connections",
        source: Link::to("connections"),
        columns: &CONNECTIONS,
    };
    Ok(Page::new(
        "Connections",
        table
            .searchable(visit, Some("vhosts/{}/connections"))
            .await?,
    ))
}

pub(crate) async fn channels(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "channels",
        source: Link::to("channels"),
        columns: &CHANNELS,
    };
    Ok(Page::new(
        "Channels",
        table.searchable(visit, Some("vhosts/{}/channels")).await?,
    ))
}

pub(crate) async fn consumers(visit: &PageRequest) -> Result<Page> {
    let table = Table {
        noun: "consumers",
        source: Link::to("consumers"),
        columns: &CONSUMERS,
    };
    Ok(Page::new(
        "Consumers",
        table.searchable(visit, Some("consumers/{}")).await?,
    ))
}

pub(crate) async fn connection(visit: &PageRequest) -> Result<Page> {
    let (name, connection) = (
        visit.query("name"),
        visit
            .fetch("connection", "connections/{}", &["name"])
            .await?,
    );
    let source = Link::api("connections/{}/channels", &[name]);
    let channels = Table {
        noun: "channels",
        source,
        columns: &CHANNELS,
    }
    .embedded(visit)
    .await?;
    let heartbeat = Some(whole(&connection["timeout"]))
        .filter(|&seconds| seconds > 0)
        .map(Duration::from_secs);
    let session = facts(&[
        ("State", state(&connection["state"])),
        (
            "User",
            html! { (text(&connection["user"])) ", by " (text(&connection["auth_mechanism"])) },
        ),
        ("Connected", moment(whole(&connection["connected_at"]))),
        (
            "Heartbeat",
            heartbeat.map_or_else(|| "none".into(), span).render(),
        ),
        (
            "Largest frame",
            size(whole(&connection["frame_max"])).render(),
        ),
        ("Channel limit", limit(&connection["channel_max"])),
        (
            "TLS",
            if connection["ssl"] == true {
                plain(&connection["ssl_protocol"])
            } else {
                "no".render()
            },
        ),
        ("Certificate", plain(&connection["peer_cert_subject"])),
    ]);
    let properties = connection["client_properties"]
        .as_object()
        .into_iter()
        .flatten();
    let shown = |value: &Value| {
        if value.is_object() {
            pairs(value)
        } else {
            plain(value)
        }
    };
    let properties: Vec<_> = properties
        .map(|(name, value)| (name.as_str(), shown(value)))
        .collect();
    let body = html! {
        (tiles(&[
            ("Channels", count(&connection["channels"])),
            ("From client", byte_rate(&connection["recv_oct_details"])),
            ("To client", byte_rate(&connection["send_oct_details"])),
            ("Waiting to be sent", size(whole(&connection["send_pend"])).render()),
        ]))
        .columns { (card("Session", session)) (card("Client", facts(&properties))) }
        (card("Channels", channels))
    };
    let page =
        Page::new(name, live("connection", body)).about("Connection", text(&connection["vhost"]));
    Ok(page.with_tools(visit.button(&CLOSE, &[("name", name)])))
}

pub(crate) async fn channel(visit: &PageRequest) -> Result<Page> {
    let channel = visit.fetch("channel", "channels/{}", &["name"]).await?;
    let (stats, consumers) = (
        &channel["message_stats"],
        items(&channel["consumer_details"]),
    );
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
        (card("Consumers", rows(visit, &CONSUMERS, consumers)))
    };
    Ok(Page::new(visit.query("name"), live("channel", body))
        .about("Channel", text(&channel["vhost"])))
}

pub(crate) async fn consumer(visit: &PageRequest) -> Result<Page> {
    let (vhost, tag) = (visit.query("vhost"), visit.query("name"));
    let namesakes = visit
        .api
        .get(&Link::api("consumers/{}", &[vhost]).with("name", tag))
        .await?;
    let is_it = |each: &&Value| {
        each["consumer_tag"] == tag && each["channel_details"]["name"] == visit.query("channel")
    };
    let consumer = items(&namesakes)
        .iter()
        .find(is_it)
        .ok_or_else(|| absent("consumer", tag))?;
    let timeout =
        Some(whole(&consumer["consumer_timeout"])).filter(|millis| (1..u64::MAX).contains(millis));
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
        (
            "Must ack within",
            timeout
                .map(|millis| span(Duration::from_millis(millis)))
                .unwrap_or_default()
                .render(),
        ),
        ("Arguments", pairs(&consumer["arguments"])),
    ]);
    Ok(Page::new(tag, live("consumer", card("Settings", settings))).about("Consumer", vhost))
}

/// The broker's own address is in every name, and is left out of the label.
fn client_link(path: &str, name: &Value) -> Markup {
    let (client, rest) = text(name).split_once(" -> ").unwrap_or((text(name), ""));
    Link::named(path, text(name)).labelled(&format!(
        "{client}{}",
        rest.find(' ').map_or("", |at| &rest[at..])
    ))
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
