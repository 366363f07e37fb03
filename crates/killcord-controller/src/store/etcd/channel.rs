//! Messages between controllers: each is a new value of one key, which they all watch.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::layout::Layout;
use super::messages::{Range, Txn, put};
use crate::store::Channel;

const KEY: &str = "activity";

impl Channel for Layout {
    fn send(&self, message: Vec<u8>) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = self.cluster.txn(Txn::of([put(self.key(KEY), message)])).await })
    }

    fn listen<'a>(&'a self, hear: &'a (dyn Fn(&[u8]) + Sync)) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut preferred = self.cluster.preferred();
            loop {
                let member = *preferred.borrow_and_update();
                let watching = async {
                    let key = Range { key: self.key(KEY), ..Range::default() };
                    let mut changes = self.cluster.watch(member, key).await.ok()?;
                    while let Some(change) = changes.message().await.ok()?.filter(|it| !it.canceled)
                    {
                        change.events.iter().for_each(|event| hear(&event.kv.value));
                    }
                    Some(())
                };
                tokio::select! {
                    _ = watching => sleep(Duration::from_millis(500)).await,
                    _ = preferred.changed() => {}
                }
            }
        })
    }
}
