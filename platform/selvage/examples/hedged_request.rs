//! A hedged request: ask another replica whenever the earlier ones are slow, and take the first
//! answer. A replica whose turn has not come is never asked.

use std::time::Duration;

use anyhow::Result;
use selvage::structured::{FirstSuccess, scope_with};
use selvage::time;

const HEDGE_AFTER: Duration = Duration::from_millis(50);

struct Replica {
    name: &'static str,
    latency: Duration,
}

impl Replica {
    fn get(&self, key: &str) -> Result<String> {
        println!("asking {}", self.name);
        time::sleep(self.latency).inspect_err(|_| println!("{} was cancelled", self.name))?;
        Ok(format!("{key} from {}", self.name))
    }
}

fn hedged_get(replicas: &[Replica], key: &str) -> Result<String> {
    scope_with(FirstSuccess, |scope| {
        for (turn, replica) in (0..).zip(replicas) {
            scope.fork_named(replica.name, move || {
                time::sleep(HEDGE_AFTER * turn)?;
                replica.get(key)
            });
        }
        scope.join()
    })
}

fn main() -> Result<()> {
    let replicas = [("east", 60_000), ("west", 10), ("north", 10)].map(|(name, millis)| Replica {
        name,
        latency: Duration::from_millis(millis),
    });
    println!("{}", selvage::run(|| hedged_get(&replicas, "basket 7"))?);
    Ok(())
}
