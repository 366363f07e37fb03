use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use super::eventually;

/// A file to which a worker adds a byte for each effect.
#[derive(Clone)]
pub struct Effects(pub PathBuf);

impl Effects {
    pub fn new(path: PathBuf) -> Self {
        File::create(&path).unwrap().set_permissions(PermissionsExt::from_mode(0o666)).unwrap();
        Self(path)
    }

    /// A shell command that makes one effect.
    pub fn once(&self) -> String {
        format!("echo >> {}", self.0.display())
    }

    /// A shell command that makes effects for a minute or so.
    pub fn busy(&self) -> String {
        format!("i=0; while [ $((i += 1)) -le 3000 ]; do {}; sleep 0.02; done", self.once())
    }

    pub fn make(&self) {
        File::options().append(true).open(&self.0).unwrap().write_all(b"\n").unwrap();
    }

    pub fn count(&self) -> u64 {
        fs::metadata(&self.0).unwrap().len()
    }

    #[track_caller]
    pub fn assert_growing(&self) {
        let before = self.count();
        eventually(&format!("an effect in {}", self.0.display()), || self.count() > before);
    }

    /// Watches for long enough that a live worker would make many. Returns the count.
    #[track_caller]
    pub fn assert_still(&self) -> u64 {
        let before = self.count();
        std::thread::sleep(Duration::from_millis(400));
        assert_eq!(self.count(), before, "effects went on in {}", self.0.display());
        before
    }
}
