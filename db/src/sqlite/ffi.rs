//! The thin binding to SQLite's C API, and the crate's only unsafe code.
//!
//! Invariants:
//!
//! 1. `db` is an open connection until the `Handle` is dropped.
//! 2. Each pointer in `slots` is null or a live statement of that connection. None leaves this
//!    file, and all are finalized before the connection closes.
//! 3. A `Handle` is not `Sync`, and a `Statement` borrows it mutably. So one thread at a time uses
//!    the connection, which is all that `SQLITE_OPEN_NOMUTEX` asks.
//! 4. `hooks` lives until the connection has closed, and is only ever shared. SQLite calls back on
//!    the thread that called it, and a panic in a callback aborts rather than unwinds through C.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use libsqlite3_sys as c;
use selvage_runtime::cancel;

/// How many of SQLite's instructions run between looks at the thread's cancellation.
const INSTRUCTIONS_PER_CHECK: c_int = 1000;

pub(super) struct Handle {
    db: NonNull<c::sqlite3>,
    hooks: NonNull<Hooks>,
    slots: Vec<*mut c::sqlite3_stmt>,
}

// SAFETY: a connection may change threads between calls (invariant 3), and `Hooks` is `Send`.
unsafe impl Send for Handle {}

#[derive(Default)]
struct Hooks {
    interruptible: Cell<bool>,
    /// Where the authorizer's reports go, while a statement is being prepared.
    actions: RefCell<Option<Vec<Action>>>,
    deny: Cell<bool>,
}

/// A prepared statement's place in its `Handle`.
pub(super) struct Slot(usize);

pub(super) struct Statement<'h> {
    handle: &'h mut Handle,
    raw: NonNull<c::sqlite3_stmt>,
}

/// Something other than reading that a statement will do, as `sqlite3_set_authorizer` reports it.
pub(super) struct Action {
    pub(super) code: c_int,
    pub(super) subject: Option<String>,
    pub(super) argument: Option<String>,
    pub(super) database: Option<String>,
}

pub(super) struct Failure {
    /// The extended result code.
    pub(super) code: c_int,
    /// The system's error behind an I/O failure.
    pub(super) errno: c_int,
    pub(super) message: String,
}

pub(super) enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(&'a [u8]),
    Blob(&'a [u8]),
}

/// Whether the thread's cancellation stops a step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interrupt {
    OnCancel,
    Never,
}

impl Handle {
    pub(super) fn open(path: &CStr, flags: c_int) -> Result<Self, Failure> {
        // SAFETY: it reads a constant.
        let has_threads = unsafe { c::sqlite3_threadsafe() } != 0;
        assert!(has_threads, "SQLite was built without threads");
        let flags = flags | c::SQLITE_OPEN_NOMUTEX | c::SQLITE_OPEN_PRIVATECACHE;
        let mut db = ptr::null_mut();
        // SAFETY: the path ends with a NUL, and a null VFS is the default one.
        let code = unsafe { c::sqlite3_open_v2(path.as_ptr(), &mut db, flags, ptr::null()) };
        // A connection that failed to open must be closed too.
        let handle = Self {
            db: NonNull::new(db).ok_or_else(out_of_memory)?,
            hooks: NonNull::from(Box::leak(Box::default())),
            slots: Vec::new(),
        };
        handle.check(code)?;
        let hooks = handle.hooks.as_ptr().cast();
        // SAFETY: invariants 1 and 4.
        unsafe {
            c::sqlite3_extended_result_codes(db, 1);
            c::sqlite3_progress_handler(db, INSTRUCTIONS_PER_CHECK, Some(on_progress), hooks);
            handle.check(c::sqlite3_set_authorizer(db, Some(on_action), hooks))?;
        }
        Ok(handle)
    }

    /// Prepares the first statement of `sql`, if there is one, and moves `sql` past it. It fills
    /// `actions` even if it fails.
    pub(super) fn prepare(
        &mut self,
        sql: &mut &CStr,
        actions: &mut Vec<Action>,
    ) -> Result<Option<Slot>, Failure> {
        let (db, start) = (self.db.as_ptr(), sql.as_ptr());
        let (mut raw, mut tail) = (ptr::null_mut(), start);
        self.hooks().actions.replace(Some(Vec::new()));
        // SAFETY: invariant 1, and the text ends with a NUL.
        let code = unsafe { c::sqlite3_prepare_v2(db, start, -1, &mut raw, &mut tail) };
        *actions = self.hooks().actions.take().unwrap_or_default();
        self.check(code)?;
        if raw.is_null() {
            return Ok(None);
        }
        let free = self.slots.iter().position(|slot| slot.is_null());
        let index = free.unwrap_or_else(|| {
            self.slots.push(ptr::null_mut());
            self.slots.len() - 1
        });
        self.slots[index] = raw;
        *sql = &sql[tail.addr() - start.addr()..];
        Ok(Some(Slot(index)))
    }

    /// Whether `sql` has only blanks and comments. Merely preparing a PRAGMA can apply it, so the
    /// authorizer refuses everything meanwhile.
    pub(super) fn is_blank(&mut self, mut sql: &CStr) -> bool {
        self.hooks().deny.set(true);
        let prepared = self.prepare(&mut sql, &mut Vec::new());
        self.hooks().deny.set(false);
        match prepared {
            Ok(Some(slot)) => {
                self.finalize(slot);
                false
            }
            prepared => prepared.is_ok(),
        }
    }

    pub(super) fn statement(&mut self, slot: &Slot) -> Statement<'_> {
        let raw = NonNull::new(self.slots[slot.0]).expect("the slot is this handle's");
        Statement { handle: self, raw }
    }

    pub(super) fn finalize(&mut self, slot: Slot) {
        let raw = std::mem::replace(&mut self.slots[slot.0], ptr::null_mut());
        // SAFETY: invariant 2. Finalizing null does nothing.
        unsafe { c::sqlite3_finalize(raw) };
    }

    /// Runs statements to their end, whatever becomes of the thread, and ignores their rows.
    pub(super) fn execute(&mut self, sql: &CStr) -> Result<(), Failure> {
        let (db, sql) = (self.db.as_ptr(), sql.as_ptr());
        // SAFETY: invariant 1. The callback and the place for a message may be null.
        self.check(unsafe { c::sqlite3_exec(db, sql, None, ptr::null_mut(), ptr::null_mut()) })
    }

    pub(super) fn in_transaction(&self) -> bool {
        // SAFETY: invariant 1.
        unsafe { c::sqlite3_get_autocommit(self.db.as_ptr()) == 0 }
    }

    /// How many rows the latest INSERT, UPDATE or DELETE changed.
    pub(super) fn changes(&self) -> u64 {
        // SAFETY: invariant 1.
        unsafe { c::sqlite3_changes64(self.db.as_ptr()) as u64 }
    }

    /// Writes the open transaction's pages out, without committing them.
    pub(super) fn flush(&mut self) -> Result<(), Failure> {
        // SAFETY: invariant 1.
        match unsafe { c::sqlite3_db_cacheflush(self.db.as_ptr()) } {
            c::SQLITE_OK => Ok(()),
            // This call leaves no message on the connection.
            code => Err(Failure::from_code(code)),
        }
    }

    /// Replaces this connection's database `name` with a copy of another's.
    pub(super) fn copy_from(&mut self, source: &mut Self, name: &CStr) -> Result<(), Failure> {
        let (db, name) = (self.db.as_ptr(), name.as_ptr());
        // SAFETY: invariants 1 and 3 hold for both, and the backup ends within this block.
        let code = unsafe {
            let backup = c::sqlite3_backup_init(db, name, source.db.as_ptr(), name);
            if backup.is_null() {
                return Err(self.failure(c::sqlite3_extended_errcode(db)));
            }
            let code = c::sqlite3_backup_step(backup, -1);
            c::sqlite3_backup_finish(backup);
            code
        };
        match code {
            c::SQLITE_DONE => Ok(()),
            code => Err(Failure::from_code(code)),
        }
    }

    fn hooks(&self) -> &Hooks {
        // SAFETY: invariant 4.
        unsafe { self.hooks.as_ref() }
    }

    fn check(&self, code: c_int) -> Result<(), Failure> {
        match code {
            c::SQLITE_OK => Ok(()),
            code => Err(self.failure(code)),
        }
    }

    fn failure(&self, code: c_int) -> Failure {
        let db = self.db.as_ptr();
        // SAFETY: invariant 1. The message is copied before another call can replace it.
        let (errno, message) =
            unsafe { (c::sqlite3_system_errno(db), text(c::sqlite3_errmsg(db))) };
        Failure {
            code,
            errno,
            message: message.unwrap_or_default(),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: invariants 2 and 4. With no statement left, closing cannot be refused.
        unsafe {
            for &raw in &self.slots {
                c::sqlite3_finalize(raw);
            }
            c::sqlite3_close(self.db.as_ptr());
            drop(Box::from_raw(self.hooks.as_ptr()));
        }
    }
}

impl Statement<'_> {
    pub(super) fn is_read_only(&self) -> bool {
        // SAFETY: invariant 2.
        unsafe { c::sqlite3_stmt_readonly(self.raw.as_ptr()) != 0 }
    }

    pub(super) fn is_explain(&self) -> bool {
        // SAFETY: invariant 2.
        unsafe { c::sqlite3_stmt_isexplain(self.raw.as_ptr()) != 0 }
    }

    /// The placeholders as they were written, in the order that `bind` counts them.
    pub(super) fn parameter_names(&self) -> impl Iterator<Item = String> {
        // SAFETY: invariant 2.
        let count = unsafe { c::sqlite3_bind_parameter_count(self.raw.as_ptr()) };
        (1..=count).map(|number| {
            // SAFETY: invariant 2. The name is null or lives as long as the statement.
            let name = unsafe { text(c::sqlite3_bind_parameter_name(self.raw.as_ptr(), number)) };
            name.unwrap_or_else(|| "?".into())
        })
    }

    pub(super) fn bind(&mut self, index: usize, value: Value) -> Result<(), Failure> {
        let (raw, number) = (self.raw.as_ptr(), index as c_int + 1);
        let copy = c::SQLITE_TRANSIENT();
        // SAFETY: invariant 2. SQLite checks the number, and copies the bytes before it returns.
        self.handle.check(unsafe {
            match value {
                Value::Null => c::sqlite3_bind_null(raw, number),
                Value::Integer(value) => c::sqlite3_bind_int64(raw, number, value),
                Value::Real(value) => c::sqlite3_bind_double(raw, number, value),
                Value::Text(bytes) => {
                    let (start, length) = (bytes.as_ptr().cast(), bytes.len() as u64);
                    c::sqlite3_bind_text64(raw, number, start, length, copy, c::SQLITE_UTF8 as u8)
                }
                Value::Blob(bytes) => {
                    let (start, length) = (bytes.as_ptr().cast(), bytes.len() as u64);
                    c::sqlite3_bind_blob64(raw, number, start, length, copy)
                }
            }
        })
    }

    /// Runs up to the next row, and says whether there is one.
    pub(super) fn step(&mut self, interrupt: Interrupt) -> Result<bool, Failure> {
        let interruptible = &self.handle.hooks().interruptible;
        interruptible.set(interrupt == Interrupt::OnCancel);
        // SAFETY: invariants 2 and 3.
        let code = unsafe { c::sqlite3_step(self.raw.as_ptr()) };
        interruptible.set(false);
        match code {
            c::SQLITE_ROW => Ok(true),
            c::SQLITE_DONE => Ok(false),
            code => Err(self.handle.failure(code)),
        }
    }

    /// Stops the statement and lets go of its locks and arguments.
    pub(super) fn reset(&mut self) {
        // SAFETY: invariants 2 and 3. The result only repeats that of the last step.
        unsafe {
            c::sqlite3_reset(self.raw.as_ptr());
            c::sqlite3_clear_bindings(self.raw.as_ptr());
        }
    }

    pub(super) fn column_names(&self) -> impl Iterator<Item = String> {
        // SAFETY: invariant 2.
        let count = unsafe { c::sqlite3_column_count(self.raw.as_ptr()) };
        (0..count).map(|index| {
            // SAFETY: invariant 2. The name is null or valid until the next call, and is copied.
            unsafe { text(c::sqlite3_column_name(self.raw.as_ptr(), index)) }.unwrap_or_default()
        })
    }

    /// A column of the current row. Without such a row or column, SQLite gives null.
    pub(super) fn value(&mut self, index: usize) -> Result<Value<'_>, Failure> {
        let (raw, index) = (self.raw.as_ptr(), index as c_int);
        // SAFETY: invariant 2. The bytes stay put until the statement is next used, which the
        // borrow prevents. Their length is asked for second, as SQLite requires.
        unsafe {
            let bytes = |start: *const u8| match c::sqlite3_column_bytes(raw, index) {
                0 => Ok(&[][..]),
                _ if start.is_null() => Err(out_of_memory()),
                length => Ok(std::slice::from_raw_parts(start, length as usize)),
            };
            Ok(match c::sqlite3_column_type(raw, index) {
                c::SQLITE_INTEGER => Value::Integer(c::sqlite3_column_int64(raw, index)),
                c::SQLITE_FLOAT => Value::Real(c::sqlite3_column_double(raw, index)),
                c::SQLITE_TEXT => match c::sqlite3_column_text(raw, index) {
                    start if start.is_null() => return Err(out_of_memory()),
                    start => Value::Text(bytes(start)?),
                },
                c::SQLITE_BLOB => Value::Blob(bytes(c::sqlite3_column_blob(raw, index).cast())?),
                _ => Value::Null,
            })
        }
    }
}

impl Failure {
    fn from_code(code: c_int) -> Self {
        Self {
            code,
            errno: 0,
            // SAFETY: every code has a static description.
            message: unsafe { text(c::sqlite3_errstr(code)) }.unwrap_or_default(),
        }
    }
}

fn out_of_memory() -> Failure {
    Failure::from_code(c::SQLITE_NOMEM)
}

/// # Safety
///
/// `pointer` is null or points to text that ends with a NUL.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

unsafe extern "C" fn on_progress(hooks: *mut c_void) -> c_int {
    // SAFETY: invariant 4.
    let hooks = unsafe { &*hooks.cast::<Hooks>() };
    c_int::from(hooks.interruptible.get() && cancel::check().is_err())
}

unsafe extern "C" fn on_action(
    hooks: *mut c_void,
    code: c_int,
    subject: *const c_char,
    argument: *const c_char,
    database: *const c_char,
    _trigger: *const c_char,
) -> c_int {
    // SAFETY: invariant 4.
    let hooks = unsafe { &*hooks.cast::<Hooks>() };
    if hooks.deny.get() {
        return c::SQLITE_DENY;
    }
    let reads = matches!(
        code,
        c::SQLITE_READ | c::SQLITE_SELECT | c::SQLITE_FUNCTION | c::SQLITE_RECURSIVE
    );
    if !reads && let Some(actions) = &mut *hooks.actions.borrow_mut() {
        // SAFETY: SQLite passes null or text that lasts for this call.
        let [subject, argument, database] =
            [subject, argument, database].map(|p| unsafe { text(p) });
        actions.push(Action {
            code,
            subject,
            argument,
            database,
        });
    }
    c::SQLITE_OK
}
