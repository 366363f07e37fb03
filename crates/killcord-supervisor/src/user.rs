//! `--user`: the account that the child runs as.

use std::ffi::CString;
use std::path::PathBuf;

use nix::unistd::{Gid, Uid, User, getgrouplist, setgid, setgroups, setuid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Account {
    pub name: String,
    pub home: PathBuf,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl Account {
    /// Takes a name, or a number that need not be in the user database.
    pub fn find(typed: &str) -> Result<Self, String> {
        let typed = typed.trim();
        if !Uid::effective().is_root() {
            return Err("--user needs `killcord run` to be started as root".into());
        }
        let number = typed.parse::<u32>().ok();
        let user = number.map_or_else(|| User::from_name(typed), |uid| User::from_uid(uid.into()));
        let account = match (
            user.map_err(|error| format!("cannot look up the user {typed:?}: {error}"))?,
            number,
        ) {
            (Some(user), _) => {
                let name = CString::new(user.name.as_str()).map_err(|error| error.to_string())?;
                let groups = getgrouplist(&name, user.gid).map_err(|error| error.to_string())?;
                let groups = groups.into_iter().map(Gid::as_raw).collect();
                Self {
                    name: user.name,
                    home: user.dir,
                    uid: user.uid.as_raw(),
                    gid: user.gid.as_raw(),
                    groups,
                }
            }
            (None, Some(uid)) => {
                Self { name: typed.into(), home: "/".into(), uid, gid: uid, groups: vec![] }
            }
            (None, None) => return Err(format!("there is no user named {typed:?}")),
        };
        match account.uid {
            0 => {
                Err("--user must name another user than root, who could signal the supervisor"
                    .into())
            }
            _ => Ok(account),
        }
    }

    pub fn become_it(&self) -> nix::Result<()> {
        setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        setgid(self.gid.into())?;
        setuid(self.uid.into())
    }
}
