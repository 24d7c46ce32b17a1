//! A seccomp filter like a container's: it refuses io_uring and allows everything else.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

/// Makes `io_uring_setup` fail with `errno` for this OS thread and all that it starts.
pub(crate) fn refuse_io_uring(errno: i32) -> std::io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(
            BPF_JMP | BPF_JEQ | BPF_K,
            1,
            libc::SYS_io_uring_setup as u32,
        ),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the program is valid for the call, and the kernel copies it.
    let installed = unsafe {
        libc::prctl(
            libc::PR_SET_NO_NEW_PRIVS,
            1_usize,
            0_usize,
            0_usize,
            0_usize,
        ) == 0
            && libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER as usize,
                &raw const program,
            ) == 0
    };
    installed
        .then_some(())
        .ok_or_else(std::io::Error::last_os_error)
}
