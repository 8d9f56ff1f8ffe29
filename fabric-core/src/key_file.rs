//! The key that one user's processes share, and that is made on first use.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::process::{Uid, geteuid};

use crate::settings::{Kind, Setting};
use crate::{ErrorKind, Fault, Printable, Result, system};

pub(crate) static SETTING: Setting = Setting::new(
    "FI_RFABRIC_KEY_FILE",
    Kind::Text,
    "The file whose key admits callers that know only a host and a port. A group may share it (default: ~/.rfabric-key).",
);

/// The fewest and the most bytes in a key.
const LENS: [usize; 2] = [16, 4096];

/// Where a user's key may be.
#[derive(Clone, Debug)]
pub struct KeyFile {
    /// The user has chosen its one place.
    is_named: bool,
    user: Uid,
    /// The home directory's is passed over if it neither has a key nor can take one.
    places: Vec<PathBuf>,
}

impl KeyFile {
    /// Reads the environment, and no file.
    pub fn locate() -> Self {
        if let Some(path) = SETTING.bytes().map(|path| PathBuf::from(std::ffi::OsString::from_vec(path))) {
            return Self { is_named: true, user: geteuid(), places: vec![std::path::absolute(&path).unwrap_or(path)] };
        }
        let home = std::env::home_dir().filter(|home| home.is_absolute()).map(|home| home.join(".rfabric-key"));
        let of_host = format!("/dev/shm/rfabric-key-{}", geteuid().as_raw());
        Self { is_named: false, user: geteuid(), places: home.into_iter().chain([of_host.into()]).collect() }
    }

    /// Whether the process has become another user since it located the file.
    pub fn is_another_users(&self) -> bool {
        self.user != geteuid()
    }

    /// The key, which is made if there is none, and its place.
    pub fn load(&self) -> Result<(&Path, Vec<u8>)> {
        self.at_first_place(|path| match self.read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // Of all who get here at once, one makes the link, and the file is whole by then. A network file
                // system may call a link that it has made a failure, so only reading tells.
                let linked = self.write_beside(path, &generate().map_err(io::Error::other)?, |draft, target| {
                    fs::hard_link(draft, target)
                });
                self.read(path).or_else(|error| linked.and(Err(error)))
            }
            outcome => outcome,
        })
    }

    /// Replaces the key, and gives its place.
    pub fn install(&self, key: &[u8]) -> Result<&Path> {
        let key = checked(key).map_err(|error| Fault::new(ErrorKind::Invalid, format!("the new key {error}")))?;
        let publish = |draft: &Path, target: &Path| {
            if let Some(former) = fs::metadata(target).ok().filter(|_| self.is_named) {
                // A group that shares it goes on doing so.
                chown(draft, None, Some(former.gid()))?;
                fs::set_permissions(draft, Permissions::from_mode(former.mode() & 0o660 | 0o400))?;
            }
            fs::rename(draft, target)
        };
        Ok(self.at_first_place(|path| self.write_beside(path, &key, publish))?.0)
    }

    /// Anyone can put a link or a pipe in a directory that all share.
    fn is_exposed(&self, path: &Path) -> bool {
        !self.is_named && self.places.last().is_some_and(|last| last == path)
    }

    fn at_first_place<T>(&self, work: impl Fn(&Path) -> io::Result<T>) -> Result<(&Path, T)> {
        let mut places = self.places.iter().peekable();
        while let Some(path) = places.next() {
            let shown = path.to_string_lossy();
            match work(path) {
                Ok(value) => return Ok((path, value)),
                // Peers expect this key, so another would only hide what is wrong with it.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    let fault =
                        Fault::new(ErrorKind::AccessDenied, format!("the key file {} {error}", Printable(&shown)));
                    return Err(fault.remedy("replace it with `rfabric key --new`").into());
                }
                Err(_) if places.peek().is_some() && !is_own(path) => {}
                Err(error) => {
                    let fault = Fault::system(format!("cannot use the key file {}", Printable(&shown)), error);
                    return Err(fault.remedy(format!("name another with {}", SETTING.name)).into());
                }
            }
        }
        unreachable!("the last place ends the search")
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let flags = libc::O_NONBLOCK | if self.is_exposed(path) { libc::O_NOFOLLOW } else { 0 };
        let file =
            File::from(system::above_stdio(OpenOptions::new().read(true).custom_flags(flags).open(path)?.into()));
        let (found, mut bytes) = (file.metadata()?, Vec::new());
        if !self.is_named && found.uid() != geteuid().as_raw() {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        if found.mode() & if self.is_named { 0o007 } else { 0o077 } != 0 {
            return Err(invalid(format!("is open to other users, with mode {:o}", found.mode() & 0o777)));
        }
        file.take(2 * LENS[1] as u64).read_to_end(&mut bytes)?;
        checked(&bytes)
    }

    /// Writes a draft next to where `path` leads, has `publish` put it there, and removes what is left.
    fn write_beside(
        &self,
        path: &Path,
        key: &[u8],
        publish: impl FnOnce(&Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        // Under sudo, HOME may be another user's.
        if !self.is_named && !self.is_exposed(path) && !path.parent().is_some_and(is_own) {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        let target = fs::canonicalize(path).ok().filter(|_| !self.is_exposed(path)).unwrap_or_else(|| path.into());
        let draft = target.with_file_name(format!(".rfabric-key-{:016x}", system::nonce()));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        let written = file.write_all(&[key, b"\n"].concat()).and_then(|()| file.sync_all());
        drop(file);
        let outcome = written.and_then(|()| publish(&draft, &target));
        _ = fs::remove_file(&draft);
        outcome
    }
}

/// A new key: 256 random bits, in hexadecimal.
pub fn generate() -> Result<Vec<u8>> {
    let word = |_| Ok(format!("{:016x}", system::random()?));
    Ok((0..4).map(word).collect::<Result<String>>()?.into_bytes())
}

fn checked(text: &[u8]) -> io::Result<Vec<u8>> {
    let ([fewest, most], key) = (LENS, text.trim_ascii());
    match (fewest..=most).contains(&key.len()) {
        true => Ok(key.to_vec()),
        false => Err(invalid(format!("does not have {fewest} to {most} bytes"))),
    }
}

fn is_own(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.uid() == geteuid().as_raw())
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn in_directory(name: &str, test: impl FnOnce(KeyFile)) {
        let directory = std::env::temp_dir().join(format!("rfabric {name} {}", std::process::id()));
        fs::create_dir(&directory).unwrap();
        test(KeyFile {
            is_named: false,
            user: geteuid(),
            places: ["home", "host"].map(|name| directory.join(name)).into(),
        });
        fs::remove_dir_all(directory).unwrap();
    }

    #[test]
    fn all_who_make_it_at_once_get_the_same_and_leave_nothing_else() {
        in_directory("crowd", |file| {
            let start = std::sync::Barrier::new(200);
            let load = || (start.wait(), file.load().unwrap().1).1;
            let keys = std::thread::scope(|scope| [(); 200].map(|()| scope.spawn(load)).map(|it| it.join().unwrap()));
            assert_eq!(HashSet::from(keys).len(), 1);
            assert_eq!(file.places[0].parent().unwrap().read_dir().unwrap().count(), 1);
        });
    }

    #[test]
    fn one_that_is_exposed_or_short_is_refused_by_name_and_can_be_replaced() {
        in_directory("faults", |file| {
            for (text, mode, says) in [("long enough to be a key", 0o640, "mode 640"), ("short\n", 0o600, "16 to 4096")]
            {
                fs::write(&file.places[0], text).unwrap();
                fs::set_permissions(&file.places[0], Permissions::from_mode(mode)).unwrap();
                let error = file.load().unwrap_err().to_string();
                assert!(error.contains(says) && error.contains("home") && !error.contains("enough"), "{error}");
                file.install(b"  as people type it, with spaces \r\n").unwrap();
                assert_eq!(file.load().unwrap().1, b"as people type it, with spaces");
            }
        });
    }

    #[test]
    fn a_new_key_keeps_the_link_to_it_and_its_groups_rights() {
        in_directory("link", |KeyFile { user, places, .. }| {
            let file = KeyFile { is_named: true, user, places: places[..1].into() };
            fs::write(&places[1], "the key of the whole group").unwrap();
            fs::set_permissions(&places[1], Permissions::from_mode(0o640)).unwrap();
            std::os::unix::fs::symlink(&places[1], &places[0]).unwrap();
            file.install(b"the next key of the group").unwrap();
            assert_eq!(fs::read(&places[1]).unwrap(), b"the next key of the group\n");
            assert_eq!(places[1].metadata().unwrap().mode() & 0o777, 0o640);
        });
    }
}
