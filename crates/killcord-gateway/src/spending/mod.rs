//! What a model's call costs, for budgets in `tokens` and `usd`: reserved before, and settled after.

mod prices;
mod request;
mod usage;

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Response};
use killcord::Grant;
use killcord_guard::roles::{self, Reserved};
use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{Spend, TOKENS, USD};

pub use self::prices::Prices;
pub(crate) use self::request::ModelCall;
use self::usage::{Reading, Usage};
use crate::memory::Buffer;
use crate::upstream::Failure;
use crate::{aws_events, events, headers};

const REPLY_BYTES: usize = 128 << 20;

/// An upload is not read, and neither is a call that only counts tokens, which costs nothing.
pub(crate) fn applies(grant: &Grant, head: &Parts) -> bool {
    const FREE: [&str; 3] = ["/count_tokens", ":countTokens", "/input_tokens"];
    head.method == Method::POST
        && roles::counts_any(grant, &[TOKENS, USD])
        && !headers::media_type_is(&head.headers, "multipart/form-data")
        && !FREE.iter().any(|end| head.uri.path().ends_with(end))
}

fn in_both_units(tokens: u64, usd: f64, spend: fn(Arc<str>, Amount) -> Spend) -> [Spend; 2] {
    let usd = Amount::new(usd).unwrap_or(Amount::whole(u64::MAX));
    [spend(TOKENS.into(), Amount::whole(tokens)), spend(USD.into(), usd)]
}

enum Reply {
    Awaited,
    /// The upstream refused the call, or could not be reached.
    Free,
    Events,
    AwsEvents,
    /// None if there was no room to keep it.
    Whole(Option<Buffer>),
}

/// Follows one call, and settles it when it is dropped, however the call ended.
pub(crate) struct Meter {
    call: ModelCall,
    reserved: Reserved,
    agent: Arc<str>,
    reply: Reply,
    reading: Reading,
    is_finished: bool,
}

impl Meter {
    pub fn new(call: ModelCall, reserved: Reserved, agent: &Arc<str>) -> Self {
        Self {
            call,
            reserved,
            agent: agent.clone(),
            reply: Reply::Awaited,
            reading: Reading::default(),
            is_finished: false,
        }
    }

    pub fn on_sent<T>(&mut self, sent: Result<&Response<T>, &Failure>) {
        sent.iter().for_each(|response| self.reading.take_headers(response.headers()));
        self.reply = match sent {
            Ok(response) if !response.status().is_success() => Reply::Free,
            Ok(response) if headers::is_event_stream(response.headers()) => Reply::Events,
            Ok(response)
                if headers::is_uncompressed(response.headers(), aws_events::MEDIA_TYPE) =>
            {
                Reply::AwsEvents
            }
            Ok(_) => Reply::Whole(Some(Buffer::new(&self.agent, REPLY_BYTES))),
            Err(Failure::Broken(_)) => Reply::Free,
            Err(_) => Reply::Awaited,
        };
    }

    /// Takes whole events, or else any piece of a body. Returns what the caller is to be sent.
    pub fn read(&mut self, data: Bytes) -> Bytes {
        match &mut self.reply {
            Reply::Events => return self.read_events(data),
            Reply::AwsEvents => {
                aws_events::payloads(&data).for_each(|it| self.reading.take_aws(it))
            }
            Reply::Whole(kept) => _ = kept.take_if(|kept| kept.push(&data).is_err()),
            Reply::Awaited | Reply::Free => {}
        }
        data
    }

    fn read_events(&mut self, batch: Bytes) -> Bytes {
        let only_usage =
            Vec::from_iter(events::parse(&batch).map(|event| self.reading.take(&event.data)));
        if !self.call.has_added_usage || !only_usage.contains(&true) {
            return batch;
        }
        // The caller did not ask for that event, and may not expect one with no choices.
        let others = events::parse(&batch)
            .zip(only_usage)
            .filter(|(event, is_ours)| !is_ours && !event.data.is_empty());
        let lines = others.map(|(event, _)| {
            let lines = event
                .data
                .split(|byte| *byte == b'\n')
                .map(|line| [b"data: ", line, b"\n"].concat());
            lines.chain([b"\n".to_vec()]).flatten().collect::<Vec<_>>()
        });
        lines.flatten().collect()
    }

    pub fn finish(mut self: Box<Self>) {
        self.is_finished = true;
        if let Reply::Whole(Some(kept)) = &mut self.reply {
            self.reading.take_whole(&kept.take());
        }
    }

    fn usage(&self) -> Usage {
        let (reserved, Reading { usage, is_final, has_failed, seen, .. }) =
            (self.call.most, &self.reading);
        let is_whole = (self.is_finished || *is_final) && !has_failed;
        let is_stream = matches!(self.reply, Reply::Events | Reply::AwsEvents) || self.call.streams;
        match *usage {
            _ if matches!(self.reply, Reply::Free) => Usage::default(),
            Some(reported) if is_whole => reported,
            None if !self.call.generates || (*has_failed && *seen == 0) => Usage::default(),
            // The model is taken to have stopped where its stream did.
            so_far if is_stream && !is_whole => {
                let so_far = so_far.unwrap_or(Usage { output: 0, ..reserved });
                Usage { output: so_far.output.max(*seen), ..so_far }
            }
            _ => Usage { output: reserved.output.max(*seen), ..reserved },
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let usage = self.usage();
        let usd = self.call.cost(self.reading.model.as_deref(), &usage);
        self.reserved.settle(&in_both_units(usage.tokens(), usd, Spend::exact));
    }
}
