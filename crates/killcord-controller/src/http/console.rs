//! The console's files, which are built into the executable.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Nothing is fetched from elsewhere, no text can become a script, and no other site can frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal: $kind:literal),* $(,)?) => {
        [$((concat!("/console/", $name), $kind, include_str!(concat!("../../console/", $name)))),*]
    };
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let page = ("/", "text/html", include_str!("../../console/index.html"));
    let files = files! {
        "icon.svg": "image/svg+xml",
        "style.css": "text/css",
        "api.js": "text/javascript",
        "dialog.js": "text/javascript",
        "live.js": "text/javascript",
        "main.js": "text/javascript",
        "meaning.js": "text/javascript",
        "notices.js": "text/javascript",
        "outbox.js": "text/javascript",
        "page.js": "text/javascript",
        "session.js": "text/javascript",
        "ui.js": "text/javascript",
        "dialogs/budget.js": "text/javascript",
        "dialogs/forget.js": "text/javascript",
        "dialogs/resume.js": "text/javascript",
        "dialogs/stop.js": "text/javascript",
        "vendor/preact.js": "text/javascript",
        "views/activity.js": "text/javascript",
        "views/budgets.js": "text/javascript",
        "views/fleet.js": "text/javascript",
        "views/log.js": "text/javascript",
        "views/sign-in.js": "text/javascript",
        "views/stops.js": "text/javascript",
        "views/verdict.js": "text/javascript",
    };
    files.into_iter().chain([page]).fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_FRAME_OPTIONS, "DENY"),
            (header::REFERRER_POLICY, "no-referrer"),
        ];
        router.route(
            path,
            get(async move || {
                (headers, [(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text)
            }),
        )
    })
}
