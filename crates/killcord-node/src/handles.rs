//! What JavaScript holds, by number. A wrapped object would cost more to unwrap than a check takes.

use std::cell::RefCell;

use napi::Result;
use slab::Slab;

use crate::errors;

pub struct Handles<T>(RefCell<Slab<T>>);

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(RefCell::new(Slab::new()))
    }

    pub fn add(&self, value: T) -> u32 {
        self.0.borrow_mut().insert(value) as u32
    }

    #[inline]
    pub fn with<R>(&self, handle: u32, act: impl FnOnce(&mut T) -> R) -> Result<R> {
        let mut all = self.0.borrow_mut();
        all.get_mut(handle as usize).map(act).ok_or_else(|| errors::invalid("it has been released"))
    }

    pub fn remove(&self, handle: u32) -> Option<T> {
        self.0.borrow_mut().try_remove(handle as usize)
    }

    pub fn clear(&self) {
        drop(self.0.take());
    }
}
