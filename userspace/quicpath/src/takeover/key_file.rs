//! The key file: a line with the format's version, and a line with the secret in hexadecimal.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    thread,
};

use hex::FromHex;

use super::keys::Secret;
use crate::{
    error::{Error, is_disk_trouble, write_remedy},
    fallback::{FallbackKind, Fallbacks},
    host::sys,
};

const TITLE: &str = "quicpath-keys";
const VERSION: &str = "1";
const MAX_LEN: u64 = 4096;

/// A cause and its remedy.
type Refusal = (&'static str, &'static str);

const DAMAGED: Refusal = (
    "is damaged: line 2 is not the 64 digits of a secret",
    "restore it, or delete it to get new keys",
);
const TOO_NEW: Refusal = (
    "is from a later release, by its line 1",
    "use that release, or delete it to get new keys",
);
const FOREIGN: Refusal = (
    "is not UTF-8 text with quicpath-keys in line 1",
    "name a file that does not exist yet, and it is made",
);

/// The key file's secret. A missing file is made with `fresh`, which serves even if the disk fails.
pub(crate) fn read_or_create(
    path: &Path,
    fresh: Secret,
    fallbacks: &Fallbacks,
) -> Result<Secret, Error> {
    if let Some(stored) = read(path)? {
        return Ok(stored);
    }
    // On a thread of its own, to leave the caller's signal mask alone.
    let created = thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, || {
            sys::block_write_signals();
            create(path, fresh)
        })?;
        writer.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    });
    match created {
        Ok(()) => Ok(fresh),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            read(path)?.ok_or_else(|| unwritable(path, &cause))
        }
        Err(cause) if is_disk_trouble(&cause) => {
            let reason = unwritable(path, &cause);
            let consequence = "the keys will not outlast this server";
            fallbacks.note(FallbackKind::KeyFile, consequence, reason);
            Ok(fresh)
        }
        Err(cause) => Err(unwritable(path, &cause)),
    }
}

pub(crate) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::unavailable(
        format!("cannot write the key file {path:?}: {cause}"),
        write_remedy(cause),
    )
}

/// The file's secret, or `None` if there is no file.
pub(crate) fn read(path: &Path) -> Result<Option<Secret>, Error> {
    let refuse = |cause: String, remedy: &str| {
        Error::unavailable(format!("the key file {path:?} {cause}"), remedy)
    };
    let (mode, bytes) = match read_with_mode(path) {
        Ok(found) => found,
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
            return Ok(None);
        }
        Err(error) => {
            return Err(refuse(
                format!("cannot be read: {error}"),
                "check its path and permissions",
            ));
        }
    };
    if mode & 0o077 != 0 {
        return Err(refuse(
            "is open to other users".into(),
            "run `chmod 600` on it",
        ));
    }
    (parse(&bytes).map(Some)).map_err(|(cause, remedy)| refuse(cause.into(), remedy))
}

fn read_with_mode(path: &Path) -> io::Result<(u32, Vec<u8>)> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    (&file).take(MAX_LEN).read_to_end(&mut bytes)?;
    Ok((file.metadata()?.mode(), bytes))
}

/// The file appears whole or not at all, with mode 0600.
fn create(path: &Path, secret: Secret) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    // tempfile's own ways to open and write would hide the errno behind the temporary name.
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let file = tempfile::Builder::new().make_in(folder, |name| options.open(name))?;
    writeln!(
        file.as_file(),
        "{TITLE} {VERSION}\n{}",
        hex::encode(secret.0)
    )?;
    file.as_file().sync_all()?;
    file.persist_noclobber(&path)?;
    File::open(folder)?.sync_all()
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Secret, Refusal> {
    let text = String::from_utf8_lossy(bytes);
    let words: Vec<_> = text
        .trim_start_matches('\u{feff}')
        .split_whitespace()
        .collect();
    match words[..] {
        [TITLE, VERSION, secret] => <_>::from_hex(secret).map(Secret).map_err(|_| DAMAGED),
        [] | [TITLE] | [TITLE, VERSION, ..] => Err(DAMAGED),
        [TITLE, ..] => Err(TOO_NEW),
        _ => Err(FOREIGN),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn a_file_is_made_once_and_for_its_owner_alone() {
        let read_or_create =
            |path, fresh| super::read_or_create(path, fresh, &Fallbacks::default());
        let folder = tempfile::tempdir().unwrap();
        let (path, first) = (folder.path().join("keys"), Secret::random());
        assert!(read_or_create(&path, first).unwrap() == first);
        assert!(read_or_create(&path, Secret::random()).unwrap() == first);
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
        assert!(
            read_or_create(&path, first)
                .err()
                .unwrap()
                .to_string()
                .contains("chmod 600")
        );
    }

    #[test]
    fn version_one_opens_however_it_was_saved_and_others_are_named() {
        let secret = "ab".repeat(32);
        for text in [
            format!("quicpath-keys 1\n{secret}\n"),
            format!("\u{feff}quicpath-keys 1\r\n{secret}"),
        ] {
            assert!(parse(text.as_bytes()) == Ok(Secret([0xab; 32])));
        }
        for (text, refusal) in [
            ("quicpath-keys 1\nabab", DAMAGED),
            ("quicpath-keys 2\n", TOO_NEW),
            ("", DAMAGED),
            ("keys", FOREIGN),
        ] {
            assert!(parse(text.as_bytes()) == Err(refusal));
        }
    }
}
