//! Where a password comes from: the pool's callback, the URL or `PGPASSWORD`, or the password file.

use std::io;
use std::path::Path;

use selvage_io::fs;
use selvage_runtime::cancel;

use super::config::{Config, Host};
use crate::settings::Settings;

/// Looks afresh for each connection, so that a new password takes effect.
pub(super) fn find(config: &Config, settings: &Settings, host: &Host) -> io::Result<String> {
    if let Some(callback) = &settings.password {
        return callback(&host.name, host.port).or_else(|error| {
            cancel::check()?;
            let message = format!("the password callback failed: {error:#}");
            Err(io::Error::other(message))
        });
    }
    if let Some(password) = &config.password {
        return Ok(password.clone());
    }
    let name = match host.is_default_socket() {
        true => "localhost",
        false => &host.name,
    };
    let port = host.port.to_string();
    let wanted = [name, &port, &config.database, &config.user];
    let text = config.password_file.as_deref().map(read).transpose()?;
    text.and_then(|text| look_up(&text, wanted)).ok_or_else(|| {
        io::Error::other("the server wants a password: set it in the URL, PGPASSWORD or .pgpass")
    })
}

/// A file that does not exist is an empty one.
fn read(path: &Path) -> io::Result<String> {
    let text = fs::metadata(path).and_then(|metadata| {
        if metadata.mode() & 0o077 != 0 {
            return Err(io::Error::other(
                "others have access to it; chmod it to 600",
            ));
        }
        fs::read_to_string(path)
    });
    match text {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) if cancel::check().is_ok() => Err(io::Error::other(format!(
            "the server wants a password, and {} cannot be used: {error}",
            path.display()
        ))),
        text => text,
    }
}

/// The password on the first line that matches the host, port, database and user.
fn look_up(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines
        .filter(|line| !line.starts_with('#'))
        .find_map(|mut line| {
            for wanted in wanted {
                let (field, rest) = first_field(line);
                if field != wanted && !line.starts_with("*:") {
                    return None;
                }
                line = rest?;
            }
            Some(first_field(line).0)
        })
}

/// The text up to a colon, with its backslashes taken out, and what follows that colon.
fn first_field(line: &str) -> (String, Option<&str>) {
    let (mut field, mut rest) = (String::new(), line.chars());
    while let Some(character) = rest.next() {
        match character {
            ':' => return (field, Some(rest.as_str())),
            '\\' => field.push(rest.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_line_that_matches_wins() {
        let file = "\u{feff}# *:*:*:*:comment\r\n\r\n\
                    db:5432:shop\r\n\
                    db:5432:shop:ada:a\\:b\\\\c:ignored\r\n\
                    \\:\\:1:*:*:ada:six\n\
                    \\*:*:*:ada:star\n\
                    *:*:*:bo:any\\\n\
                    db:5432:shop:bo:later";
        for (host, user, password) in [
            ("db", "ada", Some("a:b\\c")),
            ("::1", "ada", Some("six")),
            ("*", "ada", Some("star")),
            ("db", "bo", Some("any\\")),
            ("other", "ada", None),
            ("db", "Ada", None),
        ] {
            let found = super::look_up(file, [host, "5432", "shop", user]);
            assert_eq!(found.as_deref(), password, "{host} {user}");
        }
    }
}
