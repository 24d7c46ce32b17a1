//! What glibc says about its threads. From 2.34 it exports these functions, and the offsets that
//! it keeps for debuggers.

use std::ffi::CStr;
use std::mem::transmute;

use super::read;

pub(super) struct Glibc {
    /// Gives a thread pointer its table of modules, and every module its initial values.
    pub(super) allocate: unsafe extern "C" fn(usize) -> usize,
    pub(super) deallocate: unsafe extern "C" fn(usize, bool),
    /// Runs the destructors of the calling thread's Rust and C++ thread-locals.
    pub(super) call_destructors: unsafe extern "C" fn(),
    pub(super) malloc: unsafe extern "C" fn(usize) -> usize,
    pub(super) free: unsafe extern "C" fn(usize),
    pub(super) h_errno: unsafe extern "C" fn() -> *mut libc::c_int,
    /// The room for thread-locals. On x86-64 it includes the record.
    pub(super) static_size: usize,
    pub(super) alignment: usize,
    pub(super) record: Record,
    /// The destructor of each `pthread_key_t`.
    pub(super) key_destructors: Column,
    /// Each key's value, from the start of one of a record's chunks.
    pub(super) key_values: Column,
    /// When each module was loaded, by its id: 0 or 1 at start-up, and more through `dlopen`.
    pub(super) generations: Column,
    pub(super) module_ids: usize,
    /// Where a thread's restartable-sequences area is, from its thread pointer.
    pub(super) rseq: Option<isize>,
}

/// The size of `struct pthread`, and offsets into it.
pub(super) struct Record {
    pub(super) size: usize,
    pub(super) tid: usize,
    pub(super) list: usize,
    /// Pointers to chunks of keys' values. A flag follows, which is set once any has a value.
    pub(super) chunks: usize,
}

/// One field of each element of an array.
#[derive(Clone, Copy)]
pub(super) struct Column {
    first: usize,
    stride: usize,
}

impl Column {
    pub(super) fn at(self, index: usize) -> usize {
        self.first + index * self.stride
    }
}

impl Glibc {
    pub(super) fn find() -> Result<Self, String> {
        let (mut static_size, mut alignment) = (0, 0);
        // SAFETY: each symbol is used as glibc declares it. `_thread_db_sizeof_*` is one number,
        // and a field's description is three: its size in bits, its count and its offset.
        unsafe {
            let size = |name| symbol(name).map(|at| read::<u32>(at) as usize);
            let offset = |name| symbol(name).map(|at| read::<[u32; 3]>(at)[2] as usize);
            let column = |start: usize, field, element| {
                Ok::<_, String>(Column {
                    first: start + offset(field)?,
                    stride: size(element)?,
                })
            };
            let record = Record {
                size: size(c"_thread_db_sizeof_pthread")?,
                tid: offset(c"_thread_db_pthread_tid")?,
                list: offset(c"_thread_db_pthread_list")?,
                chunks: offset(c"_thread_db_pthread_specific")?,
            };
            type StaticInfo = unsafe extern "C" fn(&mut usize, &mut usize);
            function::<StaticInfo>(c"_dl_get_tls_static_info")?(&mut static_size, &mut alignment);
            let modules: usize = read(
                symbol(c"_rtld_global")?
                    + offset(c"_thread_db_rtld_global__dl_tls_dtv_slotinfo_list")?,
            );
            Ok(Self {
                allocate: function(c"_dl_allocate_tls")?,
                deallocate: function(c"_dl_deallocate_tls")?,
                call_destructors: function(c"__call_tls_dtors")?,
                malloc: function(c"__libc_malloc")?,
                free: function(c"__libc_free")?,
                h_errno: function(c"__h_errno_location")?,
                static_size,
                alignment,
                record,
                key_destructors: column(
                    symbol(c"__pthread_keys")?,
                    c"_thread_db_pthread_key_struct_destr",
                    c"_thread_db_sizeof_pthread_key_struct",
                )?,
                key_values: column(
                    0,
                    c"_thread_db_pthread_key_data_data",
                    c"_thread_db_sizeof_pthread_key_data",
                )?,
                generations: column(
                    modules + offset(c"_thread_db_dtv_slotinfo_list_slotinfo")?,
                    c"_thread_db_dtv_slotinfo_gen",
                    c"_thread_db_sizeof_dtv_slotinfo",
                )?,
                module_ids: read(modules + offset(c"_thread_db_dtv_slotinfo_list_len")?),
                rseq: symbol(c"__rseq_offset").ok().map(|at| read(at)),
            })
        }
    }
}

/// # Safety
///
/// `F` is the function's type.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F, String> {
    // SAFETY: by the caller's promise.
    symbol(name).map(|address| unsafe { *transmute::<&usize, &F>(&address) })
}

/// Looks in glibc itself, since an allocator may define some of the same names.
pub(super) fn symbol(name: &CStr) -> Result<usize, String> {
    // SAFETY: the names end in NUL, and nothing is loaded.
    let address = unsafe {
        let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY);
        (!glibc.is_null()).then(|| libc::dlsym(glibc, name.as_ptr()))
    };
    let address = address.filter(|address| !address.is_null());
    address
        .map(|address| address.expose_provenance())
        .ok_or_else(|| {
            format!("the C library is not a shared glibc of 2.34 or later: it has no {name:?}")
        })
}
