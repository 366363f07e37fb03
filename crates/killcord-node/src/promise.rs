//! A promise for a task on the guards' thread. It keeps the process alive until it has settled.

use killcord_guard::roles;
use napi::bindgen_prelude::{Object, ToNapiValue};
use napi::{Env, Result};

/// `finish` runs on JavaScript's thread.
pub fn spawn<'a, T: Send + 'static, R: ToNapiValue + 'static>(
    env: &'a Env,
    task: impl Future<Output = T> + Send + 'static,
    finish: impl FnOnce(Env, T) -> Result<R> + Send + 'static,
) -> Result<Object<'a>> {
    let (deferred, promise) = env.create_deferred()?;
    roles::spawn(async move {
        let outcome = task.await;
        deferred.resolve(move |env| finish(env, outcome));
    })?;
    Ok(promise)
}
