//! Scopes in thread dumps.

use anyhow::Result;
use selvage_runtime::runtime::Handle;
use selvage_runtime::sync::{self, Semaphore};
use selvage_runtime::{thread, time};
use selvage_structured::*;
use serde_json::Value;

use crate::support::*;

/// The first object in `tree` whose name is `name`.
fn named<'a>(tree: &'a Value, name: &str) -> Option<&'a Value> {
    match tree {
        _ if tree["name"] == name => Some(tree),
        Value::Array(items) => items.iter().find_map(|item| named(item, name)),
        Value::Object(fields) => fields.values().find_map(|field| named(field, name)),
        _ => None,
    }
}

#[inline(never)]
fn wait_for_the_bank(semaphore: &Semaphore) -> Result<()> {
    Ok(semaphore.acquire().map(drop)?)
}

/// Dumps two scopes nested on this thread, once their children have been parked for 30 ms.
fn dump_nested_scopes() -> Result<Value> {
    let (bank, (arrive, arrived)) = (Semaphore::new(0), sync::unbounded());
    Builder::new().name("checkout").run(|outer| {
        outer.fork_named("charge", || {
            arrive.send(())?;
            wait_for_the_bank(&bank)
        });
        let dump = Builder::new().name("approvals").run(|inner| {
            inner.fork_named("fraud", || {
                arrive.send(())?;
                succeed(HOUR, ())
            });
            arrived.recv()?;
            arrived.recv()?;
            time::sleep(ms(30))?;
            let dump = serde_json::to_value(Handle::current().dump())?;
            inner.cancel();
            inner.join().unwrap_err();
            Ok(dump)
        })?;
        bank.add_permits(1);
        outer.join()?;
        Ok(dump)
    })
}

#[test]
fn scopes_appear_as_a_tree_and_two_nested_on_one_thread_are_parent_and_child() {
    on_carriers(1, || {
        let dump = dump_nested_scopes()?;
        let outer = named(&dump, "checkout").unwrap();
        let inner = &outer["scopes"][0];
        assert_eq!(inner["name"], "approvals", "{dump:#}");
        for (scope, member) in [(outer, "charge"), (inner, "fraud")] {
            assert_eq!(scope["owner"], thread::current().id().as_u64(), "{dump:#}");
            assert_eq!(scope["groups"].as_array().unwrap().len(), 1, "{dump:#}");
            assert_eq!(scope["groups"][0]["name"], member, "{dump:#}");
        }
        Ok(())
    });
}

#[test]
fn each_thread_shows_its_state_what_it_waits_on_for_how_long_and_its_stack() {
    on_carriers(1, || {
        let dump = dump_nested_scopes()?;
        let charge = named(&dump, "charge").unwrap();
        assert_eq!(charge["state"], "parked");
        assert_eq!(charge["waits_on"], "semaphore");
        assert!(charge["waited_ms"].as_u64().unwrap() >= 10, "{charge}");
        let spawned_at = charge["spawned_at"].as_str().unwrap();
        assert!(spawned_at.contains(file!()), "{charge}");
        let stack = &dump["stacks"][usize::try_from(charge["stack"].as_u64().unwrap())?];
        assert!(stack.to_string().contains("wait_for_the_bank"), "{stack:#}");
        Ok(())
    });
}
