//! Stack traces: bare addresses are named here, off the carrier.

use std::ffi::c_void;

/// Names the frames that matter to a user: from the call that blocked down to the thread's closure.
pub(super) fn name(addresses: &[usize]) -> Vec<String> {
    let mut frames = Vec::new();
    for &address in addresses {
        let before = frames.len();
        backtrace::resolve(
            std::ptr::without_provenance_mut::<c_void>(address),
            |symbol| {
                let Some(function) = symbol.name() else {
                    return;
                };
                let place = symbol.filename().zip(symbol.lineno());
                let place = place.map(|(file, line)| (file.display().to_string(), line));
                frames.push((format!("{function:#}"), place));
            },
        );
        if frames.len() == before {
            frames.push((format!("{address:#x}"), None));
        }
    }
    frames
        .into_iter()
        .take_while(|(function, _)| !function.ends_with("virtual_thread_main"))
        .filter(|(function, place)| {
            !is_plumbing(function, place.as_ref().map_or("", |place| &place.0))
        })
        .map(|(function, place)| match place {
            Some((file, line)) => format!("{function} ({}:{line})", shorten(&file)),
            None => function,
        })
        .collect()
}

/// With line tables only, an inlined function has a bare name, so its file is tested too.
fn is_plumbing(function: &str, file: &str) -> bool {
    const FUNCTIONS: [&str; 11] = [
        "backtrace::",
        "core::ops::function::",
        "core::panic::",
        "std::panic",
        "__rust_try",
        "alloc::boxed::Box<F,A> as core::ops::function::",
        "tracing::span::",
        "selvage_runtime::core::",
        "selvage_runtime::lowlevel::snapshot::",
        "selvage_runtime::lowlevel::unwind::",
        "selvage_runtime::lowlevel::wait::",
    ];
    const FILES: [&str; 10] = [
        "/src/backtrace/",
        "/core/src/ops/function.rs",
        "/core/src/panic/",
        "/std/src/panic",
        "/src/span.rs",
        "/alloc/src/boxed.rs",
        "runtime/src/core/",
        "runtime/src/lowlevel/snapshot.rs",
        "runtime/src/lowlevel/unwind.rs",
        "runtime/src/lowlevel/wait.rs",
    ];
    let function = function.trim_start_matches('<');
    FUNCTIONS.iter().any(|prefix| function.starts_with(prefix))
        || FILES.iter().any(|part| file.contains(part))
}

/// The last three parts of a path tell files apart without naming the build machine.
fn shorten(path: &str) -> &str {
    path.rmatch_indices('/')
        .nth(2)
        .map_or(path, |(at, _)| &path[at + 1..])
}
