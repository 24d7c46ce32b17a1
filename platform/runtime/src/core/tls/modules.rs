//! The loaded modules that have thread-locals, as the calling thread sees them.

use std::ffi::{c_int, c_void};
use std::ops::Range;

pub(crate) struct Module {
    pub(super) id: usize,
    /// Where the calling thread's values are. It starts at 0 if they have not been made.
    pub(crate) values: Range<usize>,
    /// The initial values. Those past its end start as zeros.
    pub(super) image: Range<usize>,
}

pub(crate) fn list() -> Vec<Module> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with that many headers, and `list` is ours.
        let (info, headers, list) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (&*info, headers, &mut *list.cast::<Vec<Module>>())
        };
        let locals = headers.iter().find(|header| header.p_type == libc::PT_TLS);
        list.extend(locals.map(|header| {
            let values = info.dlpi_tls_data.expose_provenance();
            let image = (info.dlpi_addr + header.p_vaddr) as usize;
            Module {
                id: info.dlpi_tls_modid,
                values: values..values + header.p_memsz as usize,
                image: image..image + header.p_filesz as usize,
            }
        }));
        0
    }
    let mut list = Vec::new();
    // SAFETY: `add` takes this kind of list.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut list).cast()) };
    list
}
