//! A worker's connection to a controller, in each of its states.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use killcord_proto::wire::ToWorker;

use super::socket::{Ended, Socket};

pub enum Link {
    Down,
    Dialling(Pin<Box<dyn Future<Output = Result<Socket, String>> + Send>>),
    Up(Box<Socket>),
}

pub enum Event {
    Connected(Box<Socket>),
    Received(ToWorker),
    Failed(String),
}

impl From<Ended> for Event {
    fn from(ended: Ended) -> Self {
        Self::Failed(match ended {
            Ended::Closed => "the connection closed".into(),
            Ended::Broken(cause) => cause,
        })
    }
}

impl Link {
    /// The caller replaces the link after anything but a message.
    pub async fn next(&mut self) -> Event {
        poll_fn(|cx| self.poll(cx)).await
    }

    /// It never waits. A controller that has stopped reading gives no reply, and so is left in time.
    pub async fn send(&mut self, frame: String) -> Option<Event> {
        let Self::Up(socket) = self else { return None };
        let mut frame = Some(frame);
        let sent =
            poll_fn(|cx| Poll::Ready(socket.send(cx, frame.take().expect("it is polled once"))));
        if let Poll::Ready(Err(ended)) = sent.await { Some(ended.into()) } else { None }
    }

    fn poll(&mut self, cx: &mut Context) -> Poll<Event> {
        Poll::Ready(match self {
            Self::Down => return Poll::Pending,
            Self::Dialling(dialling) => ready!(dialling.as_mut().poll(cx))
                .map(Box::new)
                .map_or_else(Event::Failed, Event::Connected),
            Self::Up(socket) => {
                if let Poll::Ready(Err(ended)) = socket.poll_flush(cx) {
                    return Poll::Ready(ended.into());
                }
                match ready!(socket.poll_receive(cx)).map(|frame| serde_json::from_str(&frame)) {
                    Ok(Ok(message)) => Event::Received(message),
                    Ok(Err(error)) => Event::Failed(format!("an unreadable frame: {error}")),
                    Err(ended) => ended.into(),
                }
            }
        })
    }
}
