//! Reads the three sources: the file, the environment and the flags.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fmt::{self, Write as _},
    fs::File,
    io::{self, Read, Write as _},
    path::{Path, PathBuf},
};

use config::{FileFormat, Format};
use serde::de::DeserializeOwned;

use super::{
    Error, Settings,
    layers::{Layers, Origin, dotted},
    schema::{Schema, Shape, plain},
};

const MAX_FILE: u64 = 1 << 20;
/// New tables of the shell's go under `selvage`, where they cannot clash with an application's keys.
const RESERVED: [&str; 2] = ["config", "selvage"];

/// Gathers [`Settings`]. Flags beat `NAME_*` variables, which beat `name.toml`, which beats the defaults.
///
/// The [module's page](super) has an example.
#[must_use]
pub struct Loader {
    name: String,
    file: Option<PathBuf>,
    env: Option<Vec<(OsString, OsString)>>,
    flags: Vec<(String, String)>,
    args: Vec<String>,
}

impl Loader {
    /// A loader for the service `name`: `shop` reads `shop.toml`, if it exists, and `SHOP_*`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            file: None,
            env: None,
            flags: Vec::new(),
            args: Vec::new(),
        }
    }

    /// Reads this file, which must exist, in place of `name.toml` or the one that `NAME_CONFIG` names.
    /// `None` changes nothing.
    pub fn file(mut self, path: Option<impl Into<PathBuf>>) -> Self {
        self.file = path.map(Into::into).or(self.file);
        self
    }

    /// Sets a dotted key from a flag that the program has parsed. `None` changes nothing.
    pub fn flag(mut self, key: &str, value: Option<impl ToString>) -> Self {
        self.flags
            .extend(value.map(|value| (key.to_owned(), value.to_string())));
        self
    }

    /// Takes flags from a command line, less the program's name: `--any-key VALUE`, `--any-key=VALUE` and
    /// `--config FILE`. Given `--help`, [`load`](Self::load) lists the keys and exits the process.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Reads these variables in place of the process's own.
    pub fn env(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        self.env = Some(
            variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        );
        self
    }

    /// Reads every source. `A` holds the application's keys; use `()` if it has none.
    ///
    /// It blocks while it reads files, so call it before starting a runtime.
    pub fn load<A: DeserializeOwned>(mut self) -> Result<Settings<A>, Error> {
        let schema = Schema::of::<A>();
        if let Some(key) = schema
            .app_keys()
            .iter()
            .find(|key| RESERVED.contains(*key) || Schema::shell_keys().contains(key))
        {
            return Err(Error::at(
                *key,
                std::any::type_name::<A>(),
                "the service shell uses that name; choose another",
            ));
        }
        self.parse_args(&schema)?;
        let mut variables = self.variables()?;
        let named = variables.remove(&format!("{}CONFIG", self.prefix()));

        let mut layers = Layers::new(&schema);
        self.add_file(&mut layers, self.file.clone().or(named.map(PathBuf::from)))?;
        self.add_variables(&mut layers, &schema, variables)?;
        for (name, value) in &self.flags {
            let origin = flag_name(name);
            let path = schema
                .resolve(&[], &plain(name))
                .ok_or_else(|| unknown(&schema, name, &origin, flag_name))?;
            layers.set(&path, value.as_str().into(), &Origin::Plain(origin))?;
        }
        let (shell, app) = layers.finish(&self.prefix())?;
        Ok(Settings::from_parts(self.name, app, shell))
    }

    fn prefix(&self) -> String {
        format!("{}_", plain(&self.name).to_uppercase())
    }

    fn variable_name(&self, key: &str) -> String {
        self.prefix() + &plain(key).to_uppercase()
    }

    fn parse_args(&mut self, schema: &Schema) -> Result<(), Error> {
        let mut args = std::mem::take(&mut self.args)
            .into_iter()
            .enumerate()
            .peekable();
        while let Some((index, arg)) = args.next() {
            if arg == "--help" || arg == "-h" {
                // A reader that has gone, such as `head`, wants no more.
                let _ = io::stdout().write_all(self.help(schema).as_bytes());
                std::process::exit(0);
            }
            let Some(flag) = arg.strip_prefix("--") else {
                return Err(Error::within(
                    &format!("argument {}", index + 1),
                    "expected --key VALUE; see --help",
                ));
            };
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None => (
                    flag,
                    args.next_if(|(_, next)| !next.starts_with("--"))
                        .map(|(_, next)| next),
                ),
            };
            let is_switch = || {
                schema
                    .resolve(&[], &plain(name))
                    .map(|path| schema.shape(&path) == Shape::Bool)
            };
            match value {
                Some(path) if name == "config" => self.file = Some(path.into()),
                Some(value) => self.flags.push((name.to_owned(), value)),
                None if name == "config" || is_switch() == Some(false) => {
                    return Err(Error::within(&flag_name(name), "needs a value"));
                }
                None => self.flags.push((name.to_owned(), "true".to_owned())),
            }
        }
        Ok(())
    }

    fn help(&self, schema: &Schema) -> String {
        let name = &self.name;
        let mut text = format!(
            "Usage: {name} [--key VALUE]...\n\nFlags beat variables, which beat {name}.toml.\n\n"
        );
        for path in [vec!["config".to_owned()]]
            .into_iter()
            .chain(schema.leaves(&[]))
        {
            let key = dotted(&path);
            let value = match schema.shape(&path) {
                _ if key == "config" => "FILE".to_owned(),
                Shape::Choice(names) => names.join("|"),
                Shape::Integer | Shape::Number => "NUMBER".to_owned(),
                Shape::Bool => "[true|false]".to_owned(),
                Shape::List => "A,B,...".to_owned(),
                Shape::Map => continue,
                _ => "VALUE".to_owned(),
            };
            let _ = writeln!(
                text,
                "  {:<42} {}",
                format!("{} {value}", flag_name(&key)),
                self.variable_name(&key)
            );
        }
        text
    }

    /// This service's variables. An empty one counts as unset, as compose files and shells leave them.
    fn variables(&mut self) -> Result<BTreeMap<String, String>, Error> {
        let prefix = self.prefix();
        let all = self
            .env
            .take()
            .unwrap_or_else(|| std::env::vars_os().collect());
        all.into_iter()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
            .filter(|(name, value)| name.starts_with(&prefix) && !value.is_empty())
            .map(|(name, value)| match value.into_string() {
                Ok(value) => Ok((name, value)),
                Err(_) => Err(Error::within(&name, "the value is not UTF-8")),
            })
            .collect()
    }

    fn add_file(&self, layers: &mut Layers, chosen: Option<PathBuf>) -> Result<(), Error> {
        let optional = chosen.is_none();
        let path = chosen.unwrap_or_else(|| format!("{}.toml", self.name).into());
        let origin = path.display().to_string();
        let text = match read(&path) {
            Err(error) if optional && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            text => {
                text.map_err(|error| Error::within(&origin, format!("cannot be read: {error}")))?
            }
        };
        let table = FileFormat::Toml.parse(None, &text).map_err(|error| {
            // The parser's report quotes the line at fault, which may hold a secret: keep only what frames it.
            let report = error.to_string();
            let framing = |line: &&str| {
                !line
                    .trim_start_matches([' ', '0', '1', '2', '3', '4', '5', '6', '7', '8', '9'])
                    .starts_with('|')
            };
            Error::within(
                &origin,
                report
                    .lines()
                    .filter(framing)
                    .collect::<Vec<_>>()
                    .join(": "),
            )
        })?;
        layers.set(&[], table.into(), &Origin::Plain(origin))
    }

    fn add_variables(
        &self,
        layers: &mut Layers,
        schema: &Schema,
        variables: BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let mut setters = BTreeMap::new();
        for (variable, value) in variables {
            let name = plain(&variable[self.prefix().len()..]);
            let direct = schema.resolve(&[], &name);
            if is_service_link(&name, &value) && (direct.is_none() || value.starts_with("tcp://")) {
                continue;
            }
            // A declared key that ends in `_file` is itself; in a map, the ending always asks for a file.
            let declared = direct
                .as_ref()
                .is_some_and(|path| !schema.is_open(&path[..path.len() - 1]));
            let indirect = name
                .strip_suffix("_file")
                .filter(|_| !declared)
                .and_then(|name| schema.resolve(&[], name));
            let (path, value, origin) = match (indirect, direct) {
                (Some(path), _) => {
                    let value = read_secret(&value)
                        .map_err(|problem| Error::at(dotted(&path), &variable, problem))?;
                    (path, value, Origin::Secret(variable.clone()))
                }
                (None, Some(path)) => (path, value, Origin::Plain(variable.clone())),
                (None, None) => {
                    return Err(unknown(schema, &name, &variable, |key| {
                        self.variable_name(key)
                    }));
                }
            };
            if let Some(other) = setters.insert(path.clone(), variable.clone()) {
                return Err(Error::at(
                    dotted(&path),
                    &variable,
                    format!("{other} sets it too; keep one"),
                ));
            }
            layers.set(&path, value.into(), &origin)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Flags and variables may hold secrets.
        f.debug_struct("Loader")
            .field("name", &self.name)
            .field("file", &self.file)
            .finish_non_exhaustive()
    }
}

fn flag_name(key: &str) -> String {
    format!("--{}", plain(key).replace('_', "-"))
}

fn unknown(schema: &Schema, name: &str, origin: &str, spell: impl Fn(&str) -> String) -> Error {
    let hint = schema
        .nearest(name)
        .map(|near| format!("; did you mean {}?", spell(&dotted(&near))));
    Error::at(
        plain(name),
        origin,
        format!("no such setting{}", hint.unwrap_or_default()),
    )
}

/// Kubernetes describes each Service to every pod in variables such as `SHOP_SERVICE_HOST`,
/// `SHOP_PORT=tcp://...` and `SHOP_DB_PORT_5432_TCP_ADDR`, which share our prefix but are not settings.
fn is_service_link(name: &str, value: &str) -> bool {
    let words: Vec<&str> = name.split('_').collect();
    let is_protocol = |word: &str| matches!(word, "tcp" | "udp" | "sctp");
    words
        .windows(2)
        .any(|pair| matches!(pair, ["service", "host" | "port"]))
        || words
            .windows(3)
            .any(|w| w[0] == "port" && w[1].parse::<u16>().is_ok() && is_protocol(w[2]))
        || words.last() == Some(&"port")
            && value
                .split_once("://")
                .is_some_and(|(scheme, _)| is_protocol(scheme))
}

/// The problem leaves the path out: it may be the secret itself, given to the wrong variable.
fn read_secret(path: &str) -> Result<String, String> {
    let text = read(Path::new(path))
        .map_err(|error| format!("the file it names cannot be read: {error}"))?;
    match text.trim_end_matches(['\r', '\n']) {
        "" => Err("the file it names is empty".to_owned()),
        secret => Ok(secret.to_owned()),
    }
}

fn read(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?.take(MAX_FILE + 1);
    let text = io::read_to_string(&mut file);
    if file.limit() == 0 {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(text?.trim_start_matches('\u{feff}').to_owned())
}
