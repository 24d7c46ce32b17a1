//! Popular crates, unmodified, on virtual threads. `docs/crates.md` lists them.
//!
//! The tests need `redis-server` on the path and a PostgreSQL server in `DATABASE_URL`, and fail
//! without them. `.ci/steps/stock-crates` provides both.

mod allocators;
mod async_crates;
mod clients;
mod computing;
mod context;
mod locks;
mod support;

#[global_allocator]
static ALLOCATOR: stock_crates::ChosenAllocator = stock_crates::ChosenAllocator;
