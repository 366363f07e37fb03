//! The calls of an inner loop, which take and give only numbers. They go straight to Node-API,
//! since the wrapper that `#[napi]` makes costs twice as much as a check.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use napi::bindgen_prelude::Function;
use napi::sys::{self, napi_callback_info, napi_env, napi_value};
use napi::{Env, Result};
use napi_derive::napi;

use crate::{action, grant};

/// Gives -1 for `None`. An argument that is no number is read as a handle that nothing has.
fn call<const COUNT: usize>(
    env: napi_env,
    info: napi_callback_info,
    act: impl FnOnce([u32; COUNT]) -> Option<u32>,
) -> napi_value {
    let (mut count, mut values, mut result) = (COUNT, [null_mut(); COUNT], null_mut());
    // SAFETY: Node gave `env` and `info` for this call, and `values` has room for `count`.
    let given = unsafe {
        sys::napi_get_cb_info(
            env,
            info,
            &raw mut count,
            values.as_mut_ptr(),
            null_mut(),
            null_mut(),
        );
        values.map(|value| {
            let mut number = u32::MAX;
            sys::napi_get_value_uint32(env, value, &raw mut number);
            number
        })
    };
    let outcome = act(given).map_or(-1, u32::cast_signed);
    // SAFETY: as above.
    unsafe { sys::napi_create_int32(env, outcome, &raw mut result) };
    result
}

extern "C" fn check(env: napi_env, info: napi_callback_info) -> napi_value {
    call(env, info, |[grant]| grant::with(grant, |it| it.check().is_ok()).ok()?.then_some(0))
}

extern "C" fn begin(env: napi_env, info: napi_callback_info) -> napi_value {
    call(env, info, |[grant, label]| action::begin_plainly(grant, label))
}

extern "C" fn end(env: napi_env, info: napi_callback_info) -> napi_value {
    call(env, info, |[action]| action::end(action).then_some(0))
}

#[napi]
pub fn quick_calls(env: &Env) -> Result<Vec<Function<'_, (), i32>>> {
    Ok(vec![
        env.create_function("check", check)?,
        env.create_function("begin", begin)?,
        env.create_function("end", end)?,
    ])
}
