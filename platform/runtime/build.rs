//! Stops a build for another system before the compiler can bury the reason in other errors.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        println!("cargo::error=Selvage runs on Linux only: it is built on io_uring and epoll");
    }
}
