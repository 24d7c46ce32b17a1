//! Thread dumps.

use selvage_runtime::cancel::Reason;
use selvage_runtime::runtime::Handle;
use selvage_runtime::thread::{self, Builder, ScopeBuilder};
use selvage_runtime::{Runtime, sync, testing, time};

use crate::support::{FOREVER, assert_has, ms, on, until};

#[inline(never)]
fn wait_for_stock(shelf: &sync::Mutex<()>) {
    drop(shelf.lock());
}

#[test]
fn a_dump_shows_scopes_waits_holders_and_stacks_and_folds_twins() {
    testing::run(|| {
        let shelf = sync::Mutex::new(());
        let dump = ScopeBuilder::new().name("order").run(|_| {
            ScopeBuilder::new().name("lines").run(|lines| {
                let _held = shelf.lock();
                let pickers = Builder::new().name_prefix("picker-", 0);
                for _ in 0..100 {
                    pickers.spawn_scoped(lines, || wait_for_stock(&shelf))?;
                }
                time::sleep(ms(250))?;
                anyhow::Ok(Handle::current().dump())
            })
        })?;
        let json = serde_json::to_value(&dump)?;
        let main = &json["groups"][0];
        let (order, lines) = (&main["scopes"][0], &main["scopes"][0]["scopes"][0]);
        assert_eq!(
            [&main["name"], &order["name"], &lines["name"]],
            ["main", "order", "lines"]
        );
        let pickers = &lines["groups"][0];
        assert_eq!(
            (&json["threads"], &pickers["count"]),
            (&101.into(), &100.into())
        );
        assert_eq!(
            [&pickers["state"], &pickers["waits_on"]],
            ["parked", "mutex"]
        );
        assert_eq!([&pickers["holder"], &lines["owner"]], [&main["ids"][0]; 2]);
        assert_eq!([&pickers["waited_ms"], &pickers["carrier"]], [250, 0]);
        let stack = &json["stacks"][pickers["stack"].as_u64().unwrap() as usize];
        assert_has(&stack.to_string(), &["wait_for_stock"]);
        assert_has(
            &dump.to_string(),
            &[
                "100 × \"picker-0\"",
                "scope \"lines\"",
                "at ",
                "wait_for_stock",
            ],
        );
        assert!(dump.to_string().lines().count() < 80, "{dump}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_dump_answers_when_every_carrier_is_stuck() {
    let (reader, writer) = std::io::pipe().unwrap();
    let runtime = Runtime::builder()
        .carriers(2)
        .spare_threads(0)
        .build()
        .unwrap();
    let hog = Builder::new().name("hog").runtime(&runtime.handle());
    let _hogs = [0, 1].map(|_| {
        let reader = reader.try_clone().unwrap();
        hog.spawn(move || rustix::io::read(reader, &mut [0]))
    });
    until(|| {
        runtime
            .handle()
            .stats()
            .carriers
            .iter()
            .all(|carrier| carrier.pinned_for.is_some())
    });
    let dump = runtime.handle().dump().to_string();
    drop(writer);
    assert_has(
        &dump,
        &[
            "carrier 0 is not responding",
            "carrier 1 has been pinned",
            "2 × \"hog\"",
            "running",
        ],
    );
}

#[test]
fn dumps_are_safe_while_threads_come_and_go() {
    fn churn(depth: u32) {
        thread::scope(|scope| (0..depth).for_each(|_| drop(scope.spawn(move || churn(depth - 1)))));
    }
    on(2, || {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while time::sleep(ms(0)).is_ok() {
                        churn(4)
                    }
                })?;
            }
            for _ in 0..20 {
                assert_has(&Handle::current().dump().to_string(), &["\"main\""]);
            }
            scope.cancel(Reason::Explicit);
            Ok(())
        })
    });
}

#[test]
fn a_very_deep_tree_still_dumps() {
    fn nest(depth: u32) {
        match depth {
            0 => drop(time::sleep(FOREVER)),
            _ => thread::scope(|scope| drop(scope.spawn(move || nest(depth - 1)))),
        }
    }
    testing::run(|| {
        thread::spawn(|| nest(20_000));
        time::sleep(ms(1))?;
        assert_eq!(
            serde_json::to_value(Handle::current().dump())?["threads"],
            20_002
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_dump_does_not_walk_a_stack_that_is_nearly_full() {
    #[inline(never)]
    fn sleep_low() {
        let ballast = [0_u8; 50 << 10];
        std::hint::black_box(&ballast);
        time::sleep(FOREVER).unwrap_err();
        std::hint::black_box(&ballast);
    }
    testing::run(|| {
        Builder::new()
            .name("low")
            .stack_size(64 << 10)
            .spawn(sleep_low)?;
        time::sleep(ms(1))?;
        let text = Handle::current().dump().to_string();
        assert!(
            text.contains("\"low\"") && !text.contains("sleep_low"),
            "{text}"
        );
        Ok(())
    })
    .unwrap();
}
