//! Bindings. Every queue is also shown as bound to the default exchange by its name.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use sha2::{Digest, Sha256};

use super::request::{ApiRequest, Reply};
use crate::base::Name;
use crate::catalog::{BindingDef, Command, Destination, Exchange, Vhost};
use crate::definitions::{commands, definition_json};
use crate::management::projection::{Document, Fields};
use crate::management::{Error, RequestContext, Result};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// A binding, with the name of its vhost.
struct BindingIn(Name, Arc<BindingDef>);

impl Document for BindingIn {
    fn name(&self) -> &str {
        self.1.destination.name()
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        definition_json::binding(&self.0, &self.1).describe(actor, fields);
        fields.put_with("properties_key", || properties_key(&self.1));
    }
}

/// What tells a binding from the others between the same two ends: its key, and a digest of any arguments.
pub(crate) fn properties_key(binding: &BindingDef) -> String {
    let key = percent_encode(&binding.routing_key, ESCAPED)
        .to_string()
        .replace("%20", "+");
    match (key.is_empty(), binding.arguments.is_empty()) {
        (true, true) => "~".into(),
        (false, true) => key,
        (_, false) => {
            format!(
                "{key}~{}",
                BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(binding.arguments.as_bytes())[..9])
            )
        }
    }
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    let in_vhost = |vhost| {
        super::ExchangeIn::all(vhost)
            .into_iter()
            .flat_map(move |source| outbound(vhost, &source.1))
    };
    call.list(call.scope()?.into_iter().flat_map(in_vhost))
}

pub(crate) async fn from_exchange(call: ApiRequest) -> Reply {
    let vhost = call.own_vhost()?;
    call.list(outbound(
        vhost,
        vhost
            .exchange(call.exchange_part("name"))
            .ok_or_else(Error::not_found)?,
    ))
}

pub(crate) async fn to_exchange(call: ApiRequest) -> Reply {
    call.list(inbound(
        call.own_vhost()?,
        Destination::Exchange(call.exchange_part("name").into()),
    )?)
}

pub(crate) async fn to_queue(call: ApiRequest) -> Reply {
    call.list(inbound(
        call.own_vhost()?,
        Destination::Queue(call.part("name").into()),
    )?)
}

pub(crate) async fn list_between(call: ApiRequest) -> Reply {
    call.list(between(&call)?)
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    call.show(Some(named(&call)?))
}

pub(crate) async fn bind(call: ApiRequest) -> Reply {
    let (vhost, source) = (&call.own_vhost()?.name, call.exchange_part("source"));
    let binding = commands::binding(vhost, source, destination(&call)?, &call.fields()?)?;
    let parts = [call.part("name").into(), properties_key(&(&binding).into())];
    let location = parts
        .map(|part| percent_encode(part.as_bytes(), ESCAPED).to_string())
        .join("/");
    call.run(Command::Bind(binding)).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, location)]).into_response())
}

pub(crate) async fn unbind(call: ApiRequest) -> Reply {
    let BindingIn(vhost, binding) = named(&call)?;
    call.answer(Command::Unbind(binding.to_binding(&vhost)))
        .await
}

fn destination(call: &ApiRequest) -> Result<Destination> {
    match call.part("kind") {
        "q" => Ok(Destination::Queue(call.part("name").into())),
        "e" => Ok(Destination::Exchange(call.exchange_part("name").into())),
        _ => Err(Error::not_found()),
    }
}

/// Empty if either end is absent.
fn between(call: &ApiRequest) -> Result<Vec<BindingIn>> {
    let mut bindings = inbound(call.own_vhost()?, destination(call)?).unwrap_or_default();
    bindings.retain(|BindingIn(_, binding)| *binding.source == *call.exchange_part("source"));
    Ok(bindings)
}

fn named(call: &ApiRequest) -> Result<BindingIn> {
    let is_named = |BindingIn(_, binding): &BindingIn| properties_key(binding) == call.part("key");
    between(call)?
        .into_iter()
        .find(is_named)
        .ok_or_else(Error::not_found)
}

fn outbound(vhost: &Vhost, source: &Exchange) -> Vec<BindingIn> {
    if source.name.is_empty() {
        return vhost
            .queues()
            .map(|queue| implicit(vhost, &queue.name))
            .collect();
    }
    source
        .bindings()
        .map(|binding| BindingIn(vhost.name.clone(), binding.clone()))
        .collect()
}

fn inbound(vhost: &Vhost, destination: Destination) -> Result<Vec<BindingIn>> {
    let by_name = match &destination {
        Destination::Queue(name) => vhost.queue(name).map(|_| Some(implicit(vhost, name))),
        Destination::Exchange(name) => vhost.exchange(name).map(|_| None),
    };
    let made = vhost
        .bindings_to(&destination)
        .into_iter()
        .map(|binding| BindingIn(vhost.name.clone(), binding.clone()));
    Ok(by_name
        .ok_or_else(Error::not_found)?
        .into_iter()
        .chain(made)
        .collect())
}

fn implicit(vhost: &Vhost, queue: &Name) -> BindingIn {
    let (destination, routing_key) = (Destination::Queue(queue.clone()), queue.clone().into());
    let binding = BindingDef {
        source: Name::default(),
        destination,
        routing_key,
        arguments: Default::default(),
    };
    BindingIn(vhost.name.clone(), Arc::new(binding))
}
