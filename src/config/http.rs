//! The two HTTP services, management and Prometheus: where each listens, and what is particular to it.

use std::net::SocketAddr;
use std::time::Duration;

use super::overrides::ListenerFlag;
use super::settings::Settings;
use super::tls::Tls;
use super::value::{ANY, Size, Value, keywords};

/// Where one HTTP service listens. `[::]` stands for every interface: see [`Config`](super::Config).
#[derive(Clone, Debug)]
pub struct Http {
    pub tcp_listener: Option<SocketAddr>,
    pub tls_listener: Option<(SocketAddr, Tls)>,
}

impl Http {
    pub(super) fn read_management(settings: &mut Settings, flag: Option<ListenerFlag>) -> Http {
        // RabbitMQ's older spelling has a single listener, with a switch for TLS.
        let older = if settings.optional("management.listener.ssl") == Some(true) {
            "ssl"
        } else {
            "tcp"
        };
        settings.unrecord("management.listener.ssl");
        settings.rename(
            "management.listener.port",
            &format!("management.{older}.port"),
        );
        settings.rename("management.listener.ip", &format!("management.{older}.ip"));
        if older == "ssl" {
            settings.rename("management.listener.ssl_opts", "management.ssl");
        }

        // As in RabbitMQ, TLS replaces this plain listener unless both are written.
        let wants_tls = older == "ssl" || is_written(settings, "management.ssl");
        let wants_tcp = !wants_tls || is_written(settings, "management.tcp");
        Http {
            tcp_listener: read_tcp_listener(settings, "management.tcp", 15672, wants_tcp, flag),
            tls_listener: read_tls_listener(settings, "management.ssl", 15671, wants_tls),
        }
    }

    pub(super) fn read_prometheus(settings: &mut Settings, flag: Option<ListenerFlag>) -> Http {
        let wants_tls = is_written(settings, "prometheus.ssl");
        Http {
            tcp_listener: read_tcp_listener(settings, "prometheus.tcp", 15692, true, flag),
            tls_listener: read_tls_listener(settings, "prometheus.ssl", 15691, wants_tls),
        }
    }
}

fn is_written(settings: &Settings, listener: &str) -> bool {
    ["port", "ip", "certfile", "keyfile"]
        .iter()
        .any(|key| settings.has(&format!("{listener}.{key}")))
}

fn read_tcp_listener(
    settings: &mut Settings,
    family: &str,
    default_port: u16,
    is_wanted: bool,
    flag: Option<ListenerFlag>,
) -> Option<SocketAddr> {
    enum Switch {
        Off,
    }
    keywords!(Switch { Off = "none" });

    let is_off = settings
        .optional::<Switch>(&format!("{family}.listener"))
        .is_some();
    let written =
        Some(read_address(settings, family, default_port)).filter(|_| is_wanted && !is_off);
    let listener = flag.map_or(written, |ListenerFlag(address)| address);
    settings.unrecord(family);
    match listener {
        Some(address) => {
            settings.record(&format!("{family}.ip"), address.ip().show());
            settings.record(&format!("{family}.port"), address.port().show());
        }
        None => settings.record(&format!("{family}.listener"), "none".to_owned()),
    }
    listener
}

fn read_tls_listener(
    settings: &mut Settings,
    family: &str,
    default_port: u16,
    is_wanted: bool,
) -> Option<(SocketAddr, Tls)> {
    Some(read_address(settings, family, default_port)).zip(Tls::read(settings, family, is_wanted))
}

fn read_address(settings: &mut Settings, family: &str, default_port: u16) -> SocketAddr {
    SocketAddr::new(
        settings.get(&format!("{family}.ip"), ANY),
        settings.get(&format!("{family}.port"), default_port),
    )
}

/// The management API and the console.
#[derive(Clone, Debug)]
pub struct Api {
    /// Empty, or a path that starts with a slash and does not end with one.
    pub path_prefix: String,
    /// Origins that may call the API from a browser. `*` is any.
    pub cors_origins: Vec<String>,
    pub cors_max_age: Duration,
    pub max_body_bytes: u64,
    /// How long a login to the console lasts.
    pub session_timeout: Duration,
    /// The value of `Strict-Transport-Security`. It is fit for a header.
    pub hsts_policy: Option<String>,
    /// How often counts are sampled for rates, charts and findings. At least 100 ms.
    pub sample_interval: Duration,
}

impl Api {
    pub(super) fn read(settings: &mut Settings) -> Api {
        let origins = settings.list::<HeaderText>("management.cors.allow_origins", Vec::new());
        Api {
            path_prefix: settings
                .optional("management.path_prefix")
                .map(|UrlPath(path)| path)
                .unwrap_or_default(),
            cors_origins: origins
                .into_iter()
                .map(|HeaderText(origin)| origin)
                .collect(),
            cors_max_age: Duration::from_secs(
                settings.get("management.cors.max_age", 1800_u32).into(),
            ),
            max_body_bytes: settings
                .get("management.http.max_body_size", Size(20_000_000))
                .0,
            session_timeout: Duration::from_secs(60)
                * settings.get("management.login_session_timeout", 480_u32),
            hsts_policy: settings
                .optional("management.hsts.policy")
                .map(|HeaderText(policy)| policy),
            sample_interval: settings
                .duration("collect_statistics_interval", 5000)
                .max(Duration::from_millis(100)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Metrics {
    /// Starts with a slash and does not end with one.
    pub path: String,
    /// Whether `path` itself gives a series for each object.
    pub per_object: bool,
}

impl Metrics {
    pub(super) fn read(settings: &mut Settings) -> Metrics {
        let UrlPath(path) = settings.get("prometheus.path", UrlPath("/metrics".to_owned()));
        if path.is_empty() {
            settings.fail(
                "prometheus.path",
                "prometheus.path must have a name, such as /metrics".to_owned(),
            );
        }
        Metrics {
            path,
            per_object: settings.get("prometheus.return_per_object_metrics", false),
        }
    }
}

struct UrlPath(String);

impl Value for UrlPath {
    fn parse(text: &str) -> Result<Self, String> {
        if !text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/-_.~".contains(c))
        {
            return Err("a path of letters, digits and / - _ . ~".to_owned());
        }
        Ok(UrlPath(
            text.split('/')
                .filter(|segment| !segment.is_empty())
                .flat_map(|segment| ["/", segment])
                .collect(),
        ))
    }

    fn show(&self) -> String {
        if self.0.is_empty() {
            "/".to_owned()
        } else {
            self.0.clone()
        }
    }
}

struct HeaderText(String);

impl Value for HeaderText {
    fn parse(text: &str) -> Result<Self, String> {
        let fits = text.chars().all(|c| c == ' ' || c.is_ascii_graphic());
        if fits {
            Ok(HeaderText(text.to_owned()))
        } else {
            Err("printable ASCII".to_owned())
        }
    }

    fn show(&self) -> String {
        self.0.clone()
    }
}
