//! Finding and running PostgreSQL's programs.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The directory that holds `program`: on `PATH`, by `pg_config`, or where Debian puts it.
pub(crate) fn directory_of(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let configured = std::iter::once_with(|| output(Command::new("pg_config").arg("--bindir")));
    let mut debian: Vec<(u32, PathBuf)> = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    debian.sort();
    env::split_paths(&path)
        .chain(configured.flatten().map(PathBuf::from))
        .chain(debian.into_iter().rev().map(|(_, root)| root.join("bin")))
        .chain([PathBuf::from("/usr/sbin")])
        .find(|directory| directory.join(program).is_file())
        .unwrap_or_else(|| {
            panic!(
                "these tests need `{program}`, which is not on PATH, in `pg_config --bindir`, in \
                 /usr/lib/postgresql/*/bin or in /usr/sbin. Install it, or run `scripts/test`"
            )
        })
}

/// Runs `sql` through `psql`, and so through libpq. It returns the rows, or why it failed.
///
/// ```
/// let database = selvage_testkit::Database::new();
/// assert_eq!(selvage_testkit::psql(database.url(), "SELECT 1, 2").as_deref(), Ok("1|2"));
/// ```
pub fn psql(url: &str, sql: &str) -> Result<String, String> {
    let mut psql = Command::new(directory_of("psql").join("psql"));
    output(psql.args(["-XAtqw", "-v", "ON_ERROR_STOP=1", "-d", url, "-c", sql]))
}

/// What `command` prints, or why it failed. Arguments are left out, as they may hold a password.
pub(crate) fn output(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    match command.output() {
        Ok(done) if done.status.success() => {
            Ok(String::from_utf8_lossy(&done.stdout).trim().into())
        }
        Ok(done) => Err(format!(
            "{program}: {}",
            String::from_utf8_lossy(&done.stderr)
        )),
        Err(error) => Err(format!("{program}: {error}")),
    }
}
