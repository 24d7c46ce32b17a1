//! Child processes and pipes.
//!
//! ```
//! # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
//! use selvage::process::{Command, Stdio};
//! use std::io::Write;
//!
//! let output = selvage::run(|| {
//!     let mut sort = Command::new("sort").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
//!     sort.stdin.take().unwrap().write_all(b"pear\napple\n")?;
//!     Ok(sort.wait_with_output()?)
//! })?;
//! assert_eq!(output.stdout, b"apple\npear\n");
//! # anyhow::Ok(())
//! ```

mod child;
mod command;
mod pipe;

pub use child::Child;
pub use command::Command;
pub use pipe::{PipeReader, PipeWriter, pipe};
#[doc(no_inline)]
pub use std::process::{ExitStatus, Output, Stdio};
