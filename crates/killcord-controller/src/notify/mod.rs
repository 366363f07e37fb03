//! Tells people of stops, trips and resumes, on threads that no stop waits for.

mod config;
mod formats;

use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, header};
use killcord_net::{linux, random};
use killcord_proto::base::format::Format;
use killcord_proto::base::time::format_duration;
use killcord_proto::controller::notifications::{Courier, Errand, Notification, TAKE_OVER_AFTER};
use killcord_proto::store::state::State;
use tokio::time::{Instant, sleep, timeout};

use self::config::Recipient;
pub use self::config::Recipients;
use crate::engine::Engine;

/// Long enough for a healthy fleet's verdict to be stored first.
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

impl Recipients {
    pub(crate) fn couriers(&self, state: &State) -> Vec<Courier> {
        let sender = u32::from_ne_bytes(random());
        let courier = |it: &Recipient| {
            Courier::new(&it.name, it.topics.clone(), self.unconfirmed_after, sender, state)
        };
        self.all.iter().map(courier).collect()
    }

    pub(crate) fn warnings(&self, format: Format) -> Vec<String> {
        if format < Format::BUDGETS && !self.all.is_empty() {
            return vec!["no notification is sent until an admin runs `killcord upgrade`".into()];
        }
        let failing = |it: &Recipient| {
            Some(format!(
                "notifications to {} are failing: {}",
                it.name,
                it.failure.lock().clone()?
            ))
        };
        self.all.iter().filter_map(failing).collect()
    }
}

pub(crate) async fn keep_telling(engine: Arc<Engine>, index: usize, mut courier: Courier) {
    let recipient = &engine.recipients.all[index];
    loop {
        sleep(BETWEEN_LOOKS).await;
        let moment = engine.moment();
        let errand = courier.next(&moment.state, moment.now);
        drop(moment);
        match errand {
            None if courier.is_up_to_date() => *recipient.failure.lock() = None,
            None => {}
            Some(Errand::Store { expected, new }) => {
                engine.tell(|it, _| it.store_delivery(expected, new))
            }
            Some(Errand::Send(notifications)) => {
                let (delivered, failure) = recipient.tell_of_all(&notifications).await;
                courier.on_sent(delivered, failure.is_some(), linux::now().boot);
                if let Some(failure) = &failure {
                    engine.metrics.failed_notifications.inc();
                    tracing::warn!(
                        recipient = recipient.name,
                        "a notification failed, and will be sent again: {failure}"
                    );
                }
                *recipient.failure.lock() = failure;
            }
        }
    }
}

impl Recipient {
    /// Ends early, so that progress is stored before another controller would take over.
    async fn tell_of_all(&self, notifications: &[Notification]) -> (usize, Option<String>) {
        let began = Instant::now();
        for (delivered, notification) in notifications.iter().enumerate() {
            if began.elapsed() > (TAKE_OVER_AFTER - REPLY_TIMEOUT) / 2 {
                return (delivered, None);
            }
            if let Err(failure) = self.tell(notification).await {
                return (delivered, Some(failure));
            }
        }
        (notifications.len(), None)
    }

    /// No error holds the URL, which may be a secret.
    pub(crate) async fn tell(&self, notification: &Notification) -> Result<(), String> {
        let link = self.console.as_ref().map(|console| format!("{console}/#{}", notification.view));
        for request in
            formats::requests(&self.kind, notification, link.as_deref(), linux::now().wall)
        {
            let posted = timeout(REPLY_TIMEOUT, self.post(request)).await;
            let silent = || format!("no reply in {}", format_duration(REPLY_TIMEOUT));
            let status = posted.map_err(|_| silent())?.map_err(|error| error.to_string())?;
            if !status.is_success() {
                return Err(format!("it replied {status}"));
            }
        }
        Ok(())
    }

    async fn post(
        &self,
        (headers, body): formats::Message,
    ) -> Result<hyper::StatusCode, Box<dyn std::error::Error + Send + Sync>> {
        let request =
            self.url.request(Method::POST).header(header::CONTENT_TYPE, "application/json");
        let request =
            headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        Ok(self.url.send(self.tls.as_ref(), request.body(body.into())?, None).await?.0)
    }
}
