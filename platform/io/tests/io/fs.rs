use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use selvage_io::fs::{self, File, Permissions};
use selvage_runtime::{Runtime, thread, time};

use crate::*;

fn in_directory(body: impl Fn(&Path) -> Result + Sync) -> Result {
    on_both_kinds_of_thread(|| body(tempfile::tempdir()?.path()))
}

#[test]
fn whole_files_round_trip_at_awkward_sizes() -> Result {
    in_directory(|directory| {
        let path = directory.join("file");
        for length in [9 << 20, 0, 1, 16 << 10, (16 << 10) + 1] {
            fs::write(&path, noise(length))?;
            assert!(fs::read(&path)? == noise(length) && std::fs::read(&path)? == noise(length));
        }
        assert_fails(fs::read_to_string(&path), InvalidData);
        // This one claims to be empty.
        assert!(fs::read_to_string("/proc/self/status")?.contains("Threads:"));
        Ok(())
    })
}

#[test]
fn the_position_and_positioned_calls_are_independent() -> Result {
    in_directory(|directory| {
        let mut file = File::create_new(directory.join("file"))?;
        file.write_all(b"hello world")?;
        file.write_all_at(b"W", 6)?;
        file.try_clone()?.write_all(b"!")?;
        assert_eq!(file.seek(SeekFrom::End(-6))?, 6);
        assert_eq!(file.seek(SeekFrom::Current(1))?, 7);
        let mut word = [0; 5];
        file.read_exact_at(&mut word, 6)?;
        assert_eq!(&word, b"World");
        assert_eq!(io::read_to_string(&file)?, "orld!");
        assert_fails(file.read_exact_at(&mut word, 10), UnexpectedEof);
        assert_fails(file.read_at(&mut word, u64::MAX), InvalidInput);
        assert_fails(file.seek(SeekFrom::Current(-100)), InvalidInput);

        file.set_len(5)?;
        file.sync_data()?;
        file.write_all_at(b"far", 5 << 30)?;
        file.sync_all()?;
        assert_eq!(file.metadata()?.len(), (5 << 30) + 3);
        Ok(())
    })
}

#[test]
fn threads_that_share_a_position_never_overwrite_each_other() -> Result {
    let file = &File::from_std(tempfile::tempfile()?);
    Runtime::builder().carriers(2).build()?.run(|| {
        thread::scope(|scope| {
            (0..16).try_for_each(|id| {
                let write = move || (0..50).for_each(|_| (&*file).write_all(&[id; 64]).unwrap());
                let spread = thread::Builder::new().spread();
                spread.spawn_scoped(scope, write).map(drop)
            })
        })?;
        assert_eq!(file.metadata()?.len(), 16 * 50 * 64);
        Ok(())
    })
}

#[test]
fn every_combination_of_options_acts_as_in_std() -> Result {
    in_directory(|directory| {
        let (ours, theirs) = (directory.join("ours"), directory.join("theirs"));
        for bits in 0..128 {
            let on = |bit: u32| bits >> bit & 1 == 1;
            macro_rules! outcome {
                ($file:ty, $path:expr) => {{
                    std::fs::write($path, "old")?;
                    if on(6) {
                        std::fs::remove_file($path)?;
                    }
                    let mut options = <$file>::options();
                    options.read(on(0)).write(on(1)).append(on(2)).mode(0o640);
                    options.truncate(on(3)).create(on(4)).create_new(on(5));
                    let opened = options.open($path).map_err(|error| error.kind());
                    let used =
                        opened.map(|mut file| (file.write(b"n").ok(), file.read(&mut [0]).ok()));
                    (
                        used,
                        std::fs::read($path).ok(),
                        $path.metadata().map(|file| file.mode()).ok(),
                    )
                }};
            }
            let expected = outcome!(std::fs::File, &theirs);
            assert_eq!(outcome!(File, &ours), expected, "{bits:07b}");
        }
        Ok(())
    })
}

#[test]
fn metadata_agrees_with_std() -> Result {
    in_directory(|directory| {
        let (path, link) = (directory.join("file"), directory.join("link"));
        fs::write(&path, "four")?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        std::fs::File::open(&path)?
            .set_modified(SystemTime::UNIX_EPOCH - Duration::from_millis(1500))?;
        fs::symlink(&path, &link)?;
        fs::hard_link(&path, directory.join("twin"))?;
        let (ours, theirs) = (fs::metadata(&link)?, std::fs::metadata(&link)?);
        assert!(ours.is_file() && fs::symlink_metadata(&link)?.is_symlink());
        assert_eq!((ours.len(), ours.nlink()), (4, 2));
        assert_eq!(ours.permissions().mode() & 0o777, 0o600);
        assert_eq!((ours.dev(), ours.ino()), (theirs.dev(), theirs.ino()));
        assert_eq!((ours.uid(), ours.gid()), (theirs.uid(), theirs.gid()));
        assert_eq!(ours.modified()?, theirs.modified()?);
        assert_eq!(ours.accessed()?, theirs.accessed()?);
        assert_eq!(ours.created().ok(), theirs.created().ok());
        assert_eq!(fs::read_link(&link)?, path);
        assert_eq!(fs::canonicalize(&link)?, path.canonicalize()?);
        Ok(())
    })
}

#[test]
fn names_come_and_go() -> Result {
    in_directory(|directory| {
        let (tree, file) = (directory.join("a"), directory.join("file"));
        assert_fails(fs::create_dir(tree.join("b")), NotFound);
        fs::create_dir_all(tree.join("b"))?;
        fs::write(&file, "data")?;
        assert_eq!(fs::copy(&file, tree.join("copy"))?, 4);
        fs::rename(&file, tree.join("b/moved"))?;
        assert!(!fs::exists(&file)? && fs::exists(tree.join("b/moved"))?);
        assert_fails(fs::remove_dir(tree.join("b")), DirectoryNotEmpty);
        assert_fails(fs::read(&tree), IsADirectory);
        fs::remove_file(tree.join("b/moved"))?;
        fs::remove_dir(tree.join("b"))?;
        fs::remove_dir_all(&tree)?;
        assert_fails(fs::read_dir(&tree), NotFound);
        assert_fails(File::open("nul\0byte"), InvalidInput);
        Ok(())
    })
}

#[test]
fn a_listing_longer_than_one_batch_is_complete() -> Result {
    in_directory(|directory| {
        let paths = Vec::from_iter((0..600).map(|n| directory.join(format!("{n:03}"))));
        paths.iter().try_for_each(|p| std::fs::write(p, "x"))?;
        let mut entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        assert!(entries.iter().map(fs::DirEntry::path).eq(paths));
        assert!(entries[0].file_type()?.is_file() && entries[599].metadata()?.len() == 1);
        Ok(())
    })
}

#[test]
fn a_cancelled_call_changes_nothing() -> Result {
    in_directory(|directory| {
        let path = directory.join("file");
        assert_cancels(|| File::create(&path));
        let mut file = File::create_new(&path)?;
        assert_cancels(|| file.write_all(b"lost"));
        assert_cancels(|| fs::remove_file(&path));
        assert_cancels(|| fs::rename(&path, directory.join("other")));
        assert_eq!(fs::read(&path)?, b"");
        Ok(())
    })
}

#[test]
fn a_cancelled_write_or_copy_changes_all_of_the_file_or_none() -> Result {
    /// Cancels its thread when the contents are asked for, which is after the file is opened.
    struct Cancelling<'a>(&'a Token);
    impl AsRef<[u8]> for Cancelling<'_> {
        fn as_ref(&self) -> &[u8] {
            self.0.cancel(Reason::Explicit);
            b"new"
        }
    }
    in_directory(|directory| {
        let (path, source) = (directory.join("file"), directory.join("source"));
        let assert_whole = |succeeded| {
            let expected = if succeeded { "new" } else { "old" };
            assert_eq!(std::fs::read_to_string(&path)?, expected);
            std::fs::write(&path, "old")
        };
        std::fs::write(&source, "new")?;
        std::fs::write(&path, "old")?;
        let token = Token::new();
        assert_whole(token.run(|| fs::write(&path, Cancelling(&token))).is_ok())?;
        for limit in (0..100).map(|step| Duration::from_micros(step * 5)) {
            assert_whole(cancel::with_timeout(limit, || fs::write(&path, "new")).is_ok())?;
            assert_whole(cancel::with_timeout(limit, || fs::copy(&source, &path)).is_ok())?;
        }
        Ok(())
    })
}

#[test]
fn a_listing_whose_cancellation_is_skipped_is_incomplete() -> Result {
    in_directory(|directory| {
        (0..300).try_for_each(|n| std::fs::write(directory.join(n.to_string()), ""))?;
        let entries = fs::read_dir(directory)?;
        let count = || cancel::complete(|| anyhow::Ok(entries.flatten().count()));
        assert!(while_cancelled(count).is_err());
        Ok(())
    })
}

#[test]
fn a_named_pipe_waits_for_its_writer_without_pinning() -> Result {
    on_one_carrier(|| {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU)?;
        thread::scope(|scope| {
            let reader = scope.spawn(|| fs::read_to_string(&path))?;
            time::sleep(BRIEF)?;
            fs::write(&path, "late")?;
            assert_eq!(reader.join()??, "late");
            anyhow::Ok(())
        })?;

        let both = File::options().read(true).write(true).open(&path)?;
        thread::scope(|scope| {
            let reader = scope.spawn(|| (&both).read(&mut [0; 8]))?;
            time::sleep(BRIEF)?;
            (&both).write_all(b"self")?;
            assert_eq!(reader.join()??, 4);
            Ok(())
        })
    })
}
