//! The web client's files, built in.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Nothing from elsewhere, nothing inline, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Each is a path, a media type and the file's text.
macro_rules! files {
    ($($kind:literal: $($name:literal),+;)+) => {
        [$($((concat!("/web/", $name), $kind, include_str!(concat!("../web/", $name)))),+),+]
    };
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let page = ("/", "text/html; charset=utf-8", include_str!("../web/index.html"));
    let files = files! {
        "text/css; charset=utf-8": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript; charset=utf-8": "answer.js", "api.js", "app.js", "diff.js", "document.js", "dom.js",
            "examples.js", "prompt.js", "settings.js", "snippets.js";
    };
    files.into_iter().chain([page]).fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // So that an upgrade never mixes old files with new.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
