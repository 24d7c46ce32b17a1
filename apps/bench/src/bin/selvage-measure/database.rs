//! The PostgreSQL driver and the pool.

use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::cancel::Reason;
use selvage::db::{ErrorKind, Pool};
use selvage::runtime::Handle;
use selvage::{thread, time};
use selvage_bench::figures::{memory_kib, percentile};

const SESSIONS: &str = "SELECT count(*) FROM pg_stat_activity \
                        WHERE datname = current_database() AND application_name = 'measured'";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The PostgreSQL server.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
    /// Does a twentieth of the work.
    #[arg(long)]
    quick: bool,
    /// What to measure.
    #[arg(default_values = ["stream", "share", "cancel"])]
    parts: Vec<Part>,
}

#[derive(Clone, clap::ValueEnum)]
enum Part {
    Stream,
    Share,
    Cancel,
}

pub(super) fn measure(options: &Options) -> Result<()> {
    let divisor = if options.quick { 20 } else { 1 };
    let builder = Pool::builder().acquire_timeout(Duration::from_secs(120));
    let observer = builder.clone().connect(&options.database_url)?;
    let builder = builder.setup_sql("SET application_name = measured");
    let pool = builder.connect(&options.database_url)?;
    options.parts.iter().try_for_each(|part| match part {
        Part::Stream => stream(&pool, 10_000_000 / divisor),
        Part::Share => share(&pool, &observer, 10_000 / divisor),
        Part::Cancel => cancel(&pool, &observer),
    })
}

/// Many threads each run ten statements on ten connections.
fn share(pool: &Pool, observer: &Pool, threads: u32) -> Result<()> {
    let (started, pinned) = (time::now(), Handle::current().stats().pinned);
    let done = pool.stats().acquired + u64::from(threads * 10);
    let mut most_sessions = 0;
    selvage::scope(|scope| {
        for id in 0..i64::from(threads) {
            scope.fork(move || {
                for _ in 0..10 {
                    ensure!(pool.fetch_one::<i64>("SELECT $1::int8", (id,))? == id);
                }
                Ok(())
            });
        }
        while pool.stats().acquired < done && time::sleep(Duration::from_millis(20)).is_ok() {
            most_sessions = observer.fetch_one::<u32>(SESSIONS, ())?.max(most_sessions);
        }
        scope.join()?;
        Ok(())
    })?;
    let rate = f64::from(threads * 10) / (time::now() - started).as_secs_f64();
    let pinned = Handle::current().stats().pinned - pinned;
    println!(
        "share: {threads} threads ran {rate:.0} statements/s; the server saw at most \
         {most_sessions} sessions; carriers were pinned {pinned} times"
    );
    ensure!(most_sessions <= 10);
    Ok(())
}

/// The time from cancelling a scope until the server no longer runs its `pg_sleep(60)`.
fn cancel(pool: &Pool, observer: &Pool) -> Result<()> {
    let sql = format!("{SESSIONS} AND wait_event = 'PgSleep'");
    let until_sleeping = |count: i64| -> Result<()> {
        let give_up = time::after(Duration::from_secs(30));
        while observer.fetch_one::<i64>(&sql, ())? != count {
            ensure!(
                time::now() < give_up,
                "the server never had {count} sleepers"
            );
            time::sleep(Duration::from_millis(1))?;
        }
        Ok(())
    };
    let mut times = Vec::new();
    for _ in 0..20 {
        let mut result = Ok(0);
        let cancelled_at = thread::scope(|scope| {
            scope.spawn(|| result = pool.execute("SELECT pg_sleep(60)", ()))?;
            until_sleeping(1)?;
            scope.cancel(Reason::Explicit);
            anyhow::Ok(time::now())
        })?;
        until_sleeping(0)?;
        times.push(time::now() - cancelled_at);
        ensure!(result.is_err_and(|error| error.kind() == ErrorKind::Cancelled));
    }
    let [median, worst] = [50, 100].map(|percent| percentile(&mut times, percent));
    println!(
        "cancel: stopped on the server after {median:.1?} (median of 20), {worst:.1?} (worst)"
    );
    Ok(())
}

/// Resident memory while `count` rows go by.
fn stream(pool: &Pool, count: u32) -> Result<()> {
    let resident = || memory_kib("self", &["RssAnon:"]);
    let (started, before) = (time::now(), resident()?);
    let (mut rows, mut peak) = (0_u32, before);
    let sql = "SELECT generate_series(1, $1::int4), 'a line of an order'";
    for row in pool.acquire()?.stream::<(u32, String)>(sql, (count,))? {
        rows += 1;
        ensure!(row?.0 == rows);
        if rows.is_multiple_of(100_000) {
            peak = peak.max(resident()?);
        }
    }
    let (elapsed, growth) = (time::now() - started, peak - before);
    println!("stream: {rows} rows in {elapsed:.1?}; resident memory grew by {growth} KiB");
    ensure!(rows == count && growth < 4096);
    Ok(())
}
