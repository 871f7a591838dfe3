//! Stands in front of every HTTP socket, and answers while the node cannot serve yet.
//!
//! Until then no login can be checked, so only the control socket is told what the node waits for.

use std::process;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use tokio::sync::watch;

use crate::client::RABBITMQ_VERSION;
use crate::config::Config;
use crate::management::Error;
use crate::shard::NodeState;

#[derive(Clone)]
pub(super) enum Stage {
    /// The node reads its own disk, which needs nobody else. Requests wait for that.
    Recovering,
    /// A member is doing this, and may need other nodes. Liveness checks pass, so that an
    /// orchestrator keeps it running and starts the next node.
    Waiting(Arc<str>),
    Serving(Routers),
}

#[derive(Clone)]
pub(super) struct Routers {
    pub(super) management: Router,
    pub(super) prometheus: Router,
    pub(super) control: Router,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Service {
    Management,
    Prometheus,
    Control,
}

struct Front {
    service: Service,
    stage: watch::Receiver<Stage>,
    /// What stands before a route of the API on this socket.
    api_prefix: String,
    node_name: String,
}

pub(super) fn front(service: Service, stage: watch::Receiver<Stage>, config: &Config) -> Router {
    let path_prefix = match service {
        Service::Management => config.api.path_prefix.as_str(),
        Service::Prometheus | Service::Control => "",
    };
    let front = Arc::new(Front {
        service,
        stage,
        api_prefix: format!("{path_prefix}/api/"),
        node_name: config.node_name.clone(),
    });
    Router::new().fallback(move |request| front.clone().respond(request))
}

impl Front {
    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let mut stages = self.stage.clone();
        loop {
            let stage = stages.borrow_and_update().clone();
            match stage {
                Stage::Serving(routers) => {
                    let router = match self.service {
                        Service::Management => routers.management,
                        Service::Prometheus => routers.prometheus,
                        Service::Control => routers.control,
                    };
                    let response = TowerToHyperService::new(router).call(request);
                    return response.await.into_response();
                }
                Stage::Waiting(activity) => return self.respond_early(&request, &activity),
                Stage::Recovering if self.route(&request) == "node/startup" => {
                    return self.respond_early(&request, "restoring its queues");
                }
                Stage::Recovering => {}
            }
            if stages.changed().await.is_err() {
                return Error::unavailable("the node could not start").into_response();
            }
        }
    }

    /// The path after `/api/`, or nothing for a request that is not to the API.
    fn route<'a>(&self, request: &'a Request) -> &'a str {
        let route = request.uri().path().strip_prefix(&self.api_prefix);
        route.unwrap_or_default().trim_end_matches('/')
    }

    fn respond_early(&self, request: &Request, activity: &str) -> Response {
        let is_owner = self.service == Service::Control;
        let activity = if is_owner {
            activity
        } else {
            "starting: `lepus ctl status` on its host says what it waits for"
        };
        let reason = format!("the node is {activity}");
        let is_read = request.method().is_safe();
        match self.route(request) {
            "node/startup" if is_read && is_owner => Json(json!({
                "is_booting": true,
                "activity": activity,
                "name": self.node_name,
                "os_pid": process::id(),
            }))
            .into_response(),
            "node/startup" if is_read => {
                Json(json!({ "is_booting": true, "activity": activity })).into_response()
            }
            "version" if is_read => Json(RABBITMQ_VERSION).into_response(),
            // A node without clients blocks none. Bitnami's chart starts the next pod on this.
            "health/checks/local-alarms" if is_read => {
                Json(json!({ "status": "ok" })).into_response()
            }
            "node/stop" if is_owner && request.method() == Method::POST => {
                let stopped = NodeState::request_stop().map(|()| StatusCode::NO_CONTENT);
                stopped
                    .map_err(|error| Error::unavailable(error.to_string()))
                    .into_response()
            }
            _ => {
                let body = json!({ "status": "failed", "error": "starting", "reason": reason });
                (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
            }
        }
    }
}
