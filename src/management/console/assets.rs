//! The stylesheet, the script and the icon. Their links carry a digest, so a browser may keep them for ever.

use std::sync::LazyLock;

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// A name, a media type and the text.
const FILES: [(&str, &str, &str); 3] = [
    (
        "console.css",
        "text/css; charset=utf-8",
        include_str!("console.css"),
    ),
    (
        "console.js",
        "text/javascript; charset=utf-8",
        include_str!("console.js"),
    ),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

static DIGEST: LazyLock<u32> =
    LazyLock::new(|| crc32fast::hash(FILES.map(|(.., text)| text).concat().as_bytes()));

pub(crate) fn link(name: &str) -> String {
    format!("assets/{name}?{:08x}", *DIGEST)
}

pub(crate) fn router() -> Router {
    FILES
        .into_iter()
        .fold(Router::new(), |router, (name, kind, text)| {
            let headers = [
                (header::CONTENT_TYPE, kind),
                (header::CACHE_CONTROL, "max-age=31536000, immutable"),
            ];
            router.route(
                &format!("/assets/{name}"),
                get(move || async move { (headers, text) }),
            )
        })
}
