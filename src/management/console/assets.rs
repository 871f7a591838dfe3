//! Serves the stylesheet, the script and the icon.
//!
//! Their links carry a checksum of all three, so a browser may cache them without a limit.

use std::sync::LazyLock;

use axum::Router;
use axum::http::header;
use axum::routing::get;

struct Asset {
    name: &'static str,
    media_type: &'static str,
    content: &'static str,
}

const ASSETS: [Asset; 3] = [
    Asset {
        name: "console.css",
        media_type: "text/css; charset=utf-8",
        content: include_str!("console.css"),
    },
    Asset {
        name: "console.js",
        media_type: "text/javascript; charset=utf-8",
        content: include_str!("console.js"),
    },
    Asset {
        name: "icon.svg",
        media_type: "image/svg+xml",
        content: include_str!("icon.svg"),
    },
];

static CHECKSUM: LazyLock<u32> =
    LazyLock::new(|| crc32fast::hash(ASSETS.map(|asset| asset.content).concat().as_bytes()));

pub(crate) fn link(name: &str) -> String {
    format!("assets/{name}?{:08x}", *CHECKSUM)
}

pub(crate) fn router() -> Router {
    let mut router = Router::new();
    for asset in ASSETS {
        let headers = [
            (header::CONTENT_TYPE, asset.media_type),
            (header::CACHE_CONTROL, "max-age=31536000, immutable"),
        ];
        let content = asset.content;
        let handler = move || async move { (headers, content) };
        router = router.route(&format!("/assets/{}", asset.name), get(handler));
    }
    router
}
