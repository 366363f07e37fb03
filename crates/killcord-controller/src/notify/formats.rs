//! A notification as each service takes it.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use killcord_proto::base::text;
use killcord_proto::base::time::WallTime;
use killcord_proto::controller::notifications::{Notification, Topic};
use serde_json::{Value, json};

use super::config::Kind;

/// PagerDuty takes a summary of 1,024 characters.
const SUMMARY_BYTES: usize = 1000;

/// Its own headers, and its body.
pub(super) type Message = (Vec<(&'static str, String)>, String);

pub(super) fn requests(
    kind: &Kind,
    notification: &Notification,
    link: Option<&str>,
    now: WallTime,
) -> Vec<Message> {
    let plain = |body: Value| (Vec::new(), body.to_string());
    match kind {
        Kind::Slack => vec![plain(slack(notification, link))],
        Kind::PagerDuty(key) => pagerduty(key.expose(), notification, link).map(plain).collect(),
        Kind::Webhook(key) => vec![webhook(key, notification, link, now)],
    }
}

fn headline(notification: &Notification) -> String {
    format!("Killcord: {}", text::cut(&notification.summary, SUMMARY_BYTES))
}

/// Unescaped, a reason could call `<!channel>`, or show a link under a false name.
fn slack(notification: &Notification, link: Option<&str>) -> Value {
    let text = format!("{} ({})", headline(notification), notification.id);
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let text = link.iter().fold(text, |text, link| format!("{text} <{link}>"));
    json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
}

/// A resume resolves what its stops opened. A test is resolved at once.
fn pagerduty(
    key: &str,
    notification: &Notification,
    link: Option<&str>,
) -> impl Iterator<Item = Value> {
    let (actions, severity): (&[_], _) = match notification.topic {
        Topic::Resume => (&["resolve"], "info"),
        Topic::Test => (&["trigger", "resolve"], "info"),
        Topic::Budget | Topic::Approval | Topic::Expiry => (&["trigger"], "warning"),
        Topic::Stop | Topic::Pause | Topic::Trip => (&["trigger"], "error"),
        Topic::Unconfirmed => (&["trigger"], "critical"),
    };
    let payload = json!({
        "summary": headline(notification), "source": "killcord", "severity": severity, "timestamp": notification.at,
        "class": notification.topic, "custom_details": notification,
    });
    let events = notification
        .incidents
        .iter()
        .flat_map(move |incident| actions.iter().map(move |action| (incident, *action)));
    events.map(move |(incident, action)| {
        let mut event = json!({"routing_key": key, "event_action": action, "dedup_key": incident});
        if action == "trigger" {
            event["payload"] = payload.clone();
        }
        if let Some(link) = link.filter(|_| action == "trigger") {
            event["links"] = json!([{"href": link, "text": "Killcord's console"}]);
        }
        event
    })
}

/// As Standard Webhooks describes. The time that is signed is this attempt's.
fn webhook(
    key: &hmac::Key,
    notification: &Notification,
    link: Option<&str>,
    now: WallTime,
) -> Message {
    let kind = format!("killcord.{}", notification.topic);
    let mut body = json!({"type": kind, "timestamp": notification.at, "data": notification});
    body["data"]["link"] = link.into();
    let body = body.to_string();
    let (id, time) = (&notification.id, now.since(WallTime::default()).as_secs());
    let signature =
        BASE64_STANDARD.encode(hmac::sign(key, format!("{id}.{time}.{body}").as_bytes()));
    let headers = [
        ("webhook-id", id.clone()),
        ("webhook-timestamp", time.to_string()),
        ("webhook-signature", format!("v1,{signature}")),
    ];
    (headers.into(), body)
}
