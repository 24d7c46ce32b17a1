//! Has clap read a command line, with a flag for each key of the schema.

use std::collections::BTreeSet;

use clap::{
    Arg, Command,
    error::{ContextKind, ErrorKind},
};

use super::{
    Error,
    schema::{Schema, Shape, flag_name, normalise, variable_name},
};

/// Each flag's name and value, in order. Given `--help`, it prints the flags and exits the process.
pub(super) fn parse(
    service: &str,
    schema: Schema,
    args: &[String],
) -> Result<Vec<(String, String)>, Error> {
    let keys = schema.leaves(&[]).into_iter();
    let listed = keys
        .filter(|path| schema.shape(path) != Shape::Map)
        .map(|path| flag_name(&path.join(".")));
    let listed: Vec<_> = ["--config".to_owned()].into_iter().chain(listed).collect();
    // Other spellings and the keys of maps cannot be listed, so clap is told of those that were typed.
    let typed = args.iter().filter_map(|arg| arg.split('=').next());
    let mut seen = BTreeSet::from(["help", ""]);
    let names = listed.iter().map(String::as_str).chain(typed);
    let flags = names
        .filter_map(|flag| flag.strip_prefix("--"))
        .filter(|name| !name.starts_with('-') && seen.insert(name))
        .map(|name| flag(schema, name, args).help(variable_name(service, name)));
    let flags: Vec<_> = flags.collect();
    let command = Command::new(service.to_owned())
        .about(format!("Flags beat variables, which beat {service}.toml."))
        .no_binary_name(true)
        .args_override_self(true)
        .args(flags);

    // clap's own messages quote the argument at fault, which may be a secret.
    let read = |args| command.clone().try_get_matches_from(args);
    let matches = read(args).map_err(|error| match error.get(ContextKind::InvalidArg) {
        _ if error.kind() == ErrorKind::DisplayHelp => error.exit(),
        Some(flag) if error.kind() == ErrorKind::InvalidValue => Error::within(
            flag.to_string().split(' ').next().unwrap_or_default(),
            "needs a value",
        ),
        _ => {
            let fails = |n: &usize| read(&args[..*n]).is_err_and(|e| e.kind() == error.kind());
            let position = (1..args.len()).find(fails).unwrap_or(args.len());
            let problem = "expected --key VALUE or --key=VALUE; see --help";
            Error::within(&format!("argument {position}"), problem)
        }
    })?;
    let value = |name: &str| Some((name.to_owned(), matches.get_one::<String>(name)?.clone()));
    Ok(matches.ids().filter_map(|id| value(id.as_str())).collect())
}

fn flag(schema: Schema, name: &str, args: &[String]) -> Arg {
    // A value may start with one hyphen. Two start the next flag.
    let lacks_value = |pair: &[String]| pair[0] == format!("--{name}") && pair[1].starts_with("--");
    let flag = Arg::new(name.to_owned())
        .long(name.to_owned())
        .allow_hyphen_values(!args.windows(2).any(lacks_value));
    let path = schema.resolve(&[], &normalise(name));
    match path.map(|path| schema.shape(&path)) {
        _ if name == "config" => flag.value_name("FILE"),
        // An unknown flag is refused later, with a hint.
        Some(Shape::Bool) | None => flag
            .value_name("true|false")
            .num_args(0..=1)
            .default_missing_value("true"),
        Some(Shape::Enum(names)) => flag.value_name(names.join("|")),
        Some(Shape::Integer | Shape::Number) => flag.value_name("NUMBER"),
        Some(Shape::List) => flag.value_name("A,B,..."),
        Some(_) => flag.value_name("VALUE"),
    }
}
