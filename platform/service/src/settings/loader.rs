//! Reads the three sources: the file, the environment and the flags.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use config::{FileFormat, Format};
use serde::de::DeserializeOwned;

use super::{
    Error, Settings, flags,
    layers::Layers,
    schema::{Schema, dotted, flag_name, normalise, variable_name},
};

const MAX_FILE: u64 = 1 << 20;
/// New tables of the shell's go under `selvage`, where they cannot clash with an application's keys.
const RESERVED: [&str; 2] = ["config", "selvage"];

/// Gathers [`Settings`]. Flags beat `NAME_*` variables, which beat `name.toml`, which beats the defaults.
///
/// The [module's page](super) has an example, and describes the corner cases.
// Flags and variables may hold secrets.
#[derive(derive_more::Debug)]
#[debug("Loader {{ name: {name:?}, file: {file:?}, .. }}")]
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
    ///
    /// A value that starts with `--` needs the form with `=`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Reads these variables in place of the process's own.
    pub fn env(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let pairs = variables.into_iter();
        self.env = Some(pairs.map(|(a, b)| (a.into(), b.into())).collect());
        self
    }

    /// Reads every source. `A` holds the application's keys; use `()` if it has none.
    ///
    /// It blocks while it reads files, so call it before starting a runtime.
    pub fn load<A: DeserializeOwned>(mut self) -> Result<Settings<A>, Error> {
        let schema = Schema::of::<A>();
        let taken = |key: &&&str| RESERVED.contains(key) || Schema::shell_keys().contains(key);
        if let Some(key) = schema.app_keys().iter().find(taken) {
            let problem = "the service shell uses that name; choose another";
            return Err(Error::at(*key, std::any::type_name::<A>(), problem));
        }
        for (name, value) in flags::parse(&self.name, schema, &self.args)? {
            match &*name {
                "config" => self.file = Some(value.into()),
                _ => self.flags.push((name, value)),
            }
        }
        let mut variables = self.variables()?;
        let named = variables.remove(&variable_name(&self.name, "config"));

        let mut layers = Layers::new(schema);
        self.add_file(&mut layers, self.file.clone().or(named.map(PathBuf::from)))?;
        self.add_variables(&mut layers, schema, variables)?;
        for (name, value) in self.flags {
            let path = schema.resolve(&[], &normalise(&name));
            let path = path.ok_or_else(|| unknown(schema, &name, &flag_name(&name), flag_name))?;
            layers.set(&path, value.into(), &flag_name(&name))?;
        }
        let (shell, app) = layers.finish(&self.name)?;
        Ok(Settings::from_parts(self.name, app, shell))
    }

    /// This service's variables. An empty one counts as unset, as compose files and shells leave them.
    fn variables(&mut self) -> Result<BTreeMap<String, String>, Error> {
        let prefix = variable_name(&self.name, "");
        let given = self.env.take();
        (given.unwrap_or_else(|| std::env::vars_os().collect()))
            .into_iter()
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
            Ok(text) => text,
            Err(error) if optional && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(Error::within(&origin, format!("cannot be read: {error}"))),
        };
        let table = FileFormat::Toml.parse(None, &text).map_err(|error| {
            // The parser's report quotes the line at fault, which may hold a secret: keep only what frames it.
            let margin = |c: char| c == ' ' || c.is_ascii_digit();
            let framing = |line: &&str| !line.trim_start_matches(margin).starts_with('|');
            let report = Vec::from_iter(error.to_string().lines().filter(framing)).join(": ");
            Error::within(&origin, report)
        })?;
        layers.set(&[], table.into(), &origin)
    }

    fn add_variables(
        &self,
        layers: &mut Layers,
        schema: Schema,
        variables: BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let spell = |key: &str| variable_name(&self.name, key);
        let mut setters = BTreeMap::new();
        for (name, mut value) in variables {
            let key = normalise(&name[spell("").len()..]);
            let direct = schema.resolve(&[], &key);
            if is_service_link(&key, &value) && (direct.is_none() || value.starts_with("tcp://")) {
                continue;
            }
            // A declared key that ends in `_file` is itself; in a map, the ending always asks for a file.
            let declared = |path: &[String]| !schema.is_open(&path[..path.len() - 1]);
            let indirect = key
                .strip_suffix("_file")
                .filter(|_| !direct.as_deref().is_some_and(declared))
                .and_then(|key| schema.resolve(&[], key));
            let is_secret = indirect.is_some();
            let path = (indirect.or(direct)).ok_or_else(|| unknown(schema, &key, &name, spell))?;
            let fault = |problem| Error::at(dotted(&path), &name, problem);
            if is_secret {
                value = read_secret(&value).map_err(fault)?;
                layers.secret_origins.push(name.clone());
            }
            if let Some(other) = setters.insert(path.clone(), name.clone()) {
                return Err(fault(format!("{other} sets it too; keep one")));
            }
            layers.set(&path, value.into(), &name)?;
        }
        Ok(())
    }
}

fn unknown(schema: Schema, key: &str, origin: &str, spell: impl Fn(&str) -> String) -> Error {
    let problem = match schema.nearest(key) {
        Some(near) => format!("no such setting; did you mean {}?", spell(&near)),
        None => "no such setting".to_owned(),
    };
    Error::at(normalise(key), origin, problem)
}

/// Kubernetes describes each Service to every pod in variables such as `SHOP_SERVICE_HOST`,
/// `SHOP_PORT=tcp://...` and `SHOP_DB_PORT_5432_TCP_ADDR`, which share our prefix but are not settings.
fn is_service_link(name: &str, value: &str) -> bool {
    let words: Vec<&str> = name.split('_').collect();
    (0..words.len()).any(|start| match words[start..] {
        ["service", "host" | "port", ..] => true,
        ["port", number, "tcp" | "udp" | "sctp", ..] => number.parse::<u16>().is_ok(),
        ["port"] => matches!(value.split_once("://"), Some(("tcp" | "udp" | "sctp", _))),
        _ => false,
    })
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
