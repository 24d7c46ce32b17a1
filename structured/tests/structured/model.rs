//! Random trees of scopes, run on virtual time and compared with a sequential model.
//!
//! Every thread first sleeps for a random time from a wide range, so no two causes coincide and
//! each tree has exactly one right ending.

use std::collections::HashSet;
use std::mem::discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use selvage_runtime::cancel::Reason;
use selvage_runtime::{Cancelled, cancel, testing, time};
use selvage_structured::*;

use crate::support::{ms, panic_with};

#[derive(Debug)]
struct Node {
    id: u64,
    sleep: u64,
    then: Action,
}

#[derive(Debug)]
enum Action {
    Succeed,
    Fail,
    Panic,
    /// A shield with this limit.
    Shield(u64, Box<Node>),
    /// A scope with this timeout.
    Scope(Kind, u64, Vec<Node>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllSucceed,
    Collect,
    FirstSuccess,
    AwaitAll,
    UntilEven,
}

const LONGEST_SLEEP: u64 = 100_000_000;
const NEVER: u64 = 1000 * LONGEST_SLEEP;

fn grow(random: &mut Rng, depth: u32) -> Node {
    use Kind::*;
    let then = match random.u32(..20 + 25 * depth) {
        0 if random.bool() => Action::Panic,
        1..5 => Action::Fail,
        0..20 => Action::Succeed,
        20..32 => {
            let limit = random.u64(1..4 * LONGEST_SLEEP);
            Action::Shield(limit, Box::new(grow(random, depth - 1)))
        }
        _ => {
            let kind = random.choice([AllSucceed, Collect, FirstSuccess, AwaitAll, UntilEven]);
            let timeout = random.bool().then(|| random.u64(1..5 * LONGEST_SLEEP));
            let children = (0..random.u32(..5)).map(|_| grow(random, depth - 1));
            Action::Scope(kind.unwrap(), timeout.unwrap_or(NEVER), children.collect())
        }
    };
    Node {
        id: random.u64(..1 << 32),
        sleep: random.u64(1..LONGEST_SLEEP),
        then,
    }
}

/// How a node ends. A scope's value is the sum of the values that its join gives.
#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Value(u64),
    Error(u64),
    TimedOut,
    NoChildren,
    Cancelled,
    Panic,
}

impl End {
    fn value(self) -> Option<u64> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }
}

/// When a cancellation arrives, and why.
#[derive(Clone, Copy)]
struct Cut(u64, Reason);

/// When and how `node` ends, if it starts at `start` and is cancelled at `cut`.
fn model(node: &Node, start: u64, cut: Cut) -> (u64, End) {
    let now = start + node.sleep;
    let Cut(cut_at, _) = cut;
    if cut_at <= now {
        return (cut_at, End::Cancelled);
    }
    match &node.then {
        Action::Succeed => (now, End::Value(node.id)),
        Action::Fail => (now, End::Error(node.id)),
        Action::Panic => (now, End::Panic),
        Action::Shield(limit, inner) => model(inner, now, Cut(now + limit, Reason::Deadline)),
        Action::Scope(kind, timeout, children) => {
            model_scope(*kind, children, now, now + timeout, cut)
        }
    }
}

fn model_scope(kind: Kind, children: &[Node], now: u64, deadline: u64, outer: Cut) -> (u64, End) {
    let own = deadline < outer.0;
    let cut @ Cut(cut_at, why) = match own {
        true => Cut(deadline, Reason::Deadline),
        false => outer,
    };
    let decides = |end| match (kind, end) {
        (_, End::Panic) => true,
        (Kind::AllSucceed | Kind::Collect, end) => end.value().is_none(),
        (Kind::FirstSuccess, end) => end.value().is_some(),
        (Kind::AwaitAll, _) => false,
        (Kind::UntilEven, end) => end.value().is_some_and(|value| value % 2 == 0),
    };
    let mut ends: Vec<_> = children
        .iter()
        .map(|child| model(child, now, cut))
        .collect();
    let decisive = ends
        .iter()
        .filter(|(at, end)| *at < cut_at && decides(*end));
    let decisive = decisive.min_by_key(|(at, _)| *at).copied();
    if let Some((at, _)) = decisive {
        for (child, end) in children.iter().zip(&mut ends).filter(|(_, end)| end.0 > at) {
            *end = model(child, now, Cut(at, Reason::Explicit));
        }
    }
    let finish = ends.iter().map(|(at, _)| *at).max().unwrap_or(now);
    let sum = End::Value(ends.iter().filter_map(|(_, end)| end.value()).sum());
    let earliest = ends.iter().min_by_key(|(at, _)| *at);
    let end = match (kind, decisive) {
        _ if ends.iter().any(|(_, end)| *end == End::Panic) => End::Panic,
        (Kind::UntilEven, Some(_)) => sum,
        (_, Some((_, end))) => end,
        (Kind::UntilEven, None) if why == Reason::Deadline => sum,
        _ if finish >= cut_at && own => End::TimedOut,
        _ if finish >= cut_at => End::Cancelled,
        (Kind::FirstSuccess, None) => earliest.map_or(End::NoChildren, |(_, end)| *end),
        _ => sum,
    };
    (finish, end)
}

/// How often each token that was ever made has been dropped.
#[derive(Debug, Default)]
struct Drops(Mutex<Vec<u32>>);

#[derive(Debug)]
struct Token {
    number: u64,
    serial: usize,
    drops: Arc<Drops>,
}

impl Token {
    fn new(number: u64, drops: &Arc<Drops>) -> Self {
        let mut counts = drops.0.lock().unwrap();
        counts.push(0);
        Self {
            number,
            serial: counts.len() - 1,
            drops: drops.clone(),
        }
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.drops.0.lock().unwrap()[self.serial] += 1;
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("planned")]
    Planned(Token),
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error(transparent)]
    Scope(#[from] ScopeError),
}

fn execute(node: &Node, drops: &Arc<Drops>) -> Result<Token, Error> {
    time::sleep(ms(node.sleep))?;
    let token = Token::new(node.id, drops);
    match &node.then {
        Action::Succeed => Ok(token),
        Action::Fail => Err(Error::Planned(token)),
        Action::Panic => panic_with(0),
        Action::Shield(limit, inner) => cancel::shield(ms(*limit), || execute(inner, drops)),
        Action::Scope(kind, timeout, children) => {
            let alive = Arc::new(());
            let children = children.iter().map(|child| {
                let captured = (alive.clone(), Token::new(0, drops));
                move || {
                    let _captured = captured;
                    execute(child, drops)
                }
            });
            let builder = Builder::new().error().timeout(ms(*timeout));
            let values = catch_unwind(AssertUnwindSafe(|| execute_scope(*kind, builder, children)));
            assert_eq!(Arc::strong_count(&alive), 1, "a child outlived its scope");
            let values = values.unwrap_or_else(|panic| resume_unwind(panic))?;
            let sum = values.iter().map(|value| value.number).sum();
            Ok(Token::new(sum, drops))
        }
    }
}

fn execute_scope(
    kind: Kind,
    builder: Builder<Error>,
    children: impl Iterator<Item = impl FnOnce() -> Result<Token, Error> + Send>,
) -> Result<Vec<Token>, Error> {
    macro_rules! under {
        ($policy:expr) => {
            builder.run_with($policy, |scope| {
                children.for_each(|child| scope.fork(child));
                scope.join()
            })?
        };
    }
    let even = |result: &Result<Token, Error>| result.as_ref().is_ok_and(|t| t.number % 2 == 0);
    Ok(match kind {
        Kind::AllSucceed => builder.run(|scope| {
            let forks: Vec<_> = children.map(|child| scope.fork(child)).collect();
            let joined = scope.join()?;
            Ok(forks.into_iter().map(|fork| joined.take(fork)).collect())
        })?,
        Kind::Collect => under!(Collect),
        Kind::FirstSuccess => vec![under!(FirstSuccess)],
        Kind::AwaitAll => under!(AwaitAll).into_iter().flatten().collect(),
        Kind::UntilEven => under!(Until::new(even))
            .into_iter()
            .filter_map(Outcome::ok)
            .collect(),
    })
}

fn observe(tree: &Node, drops: &Arc<Drops>) -> (u64, End) {
    let start = time::now();
    let end = match catch_unwind(AssertUnwindSafe(|| execute(tree, drops))) {
        Ok(Ok(token)) => End::Value(token.number),
        Ok(Err(Error::Planned(token))) => End::Error(token.number),
        Ok(Err(Error::Scope(ScopeError::TimedOut))) => End::TimedOut,
        Ok(Err(Error::Scope(ScopeError::NoChildren))) => End::NoChildren,
        Ok(Err(Error::Cancelled(_) | Error::Scope(ScopeError::Cancelled(_)))) => End::Cancelled,
        Ok(Err(other)) => panic!("{other:?}"),
        Err(panic) if panic.is::<u32>() => End::Panic,
        Err(panic) => resume_unwind(panic),
    };
    ((time::now() - start).as_millis().try_into().unwrap(), end)
}

#[test]
fn random_scope_trees_match_the_model_outlive_no_scope_and_drop_everything_once() {
    let mut endings = HashSet::new();
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let check = || {
            for round in 0..20 {
                let (tree, drops) = (grow(&mut random, 4), Arc::default());
                let expected = model(&tree, 0, Cut(u64::MAX, Reason::Explicit));
                let observed = observe(&tree, &drops);
                assert_eq!(observed, expected, "seed {seed}, round {round}: {tree:?}");
                let counts = drops.0.lock().unwrap();
                assert!(counts.iter().all(|&n| n == 1), "seed {seed}: {counts:?}");
                endings.insert(discriminant(&expected.1));
            }
            Ok(())
        };
        testing::run_seeded(seed, check).unwrap();
    }
    assert_eq!(endings.len(), 6, "the trees reach every kind of ending");
}
