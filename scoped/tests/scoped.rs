//! Scoped values on one thread. Inheritance and parking are tested in `selvage-structured`.

use std::fmt::Display;
use std::panic::catch_unwind;
use std::sync::Arc;

use selvage_scoped::ScopedValue;

static NUMBER: ScopedValue<u32> = ScopedValue::new();
static NAME: ScopedValue<str> = ScopedValue::new();

#[test]
fn a_binding_lasts_for_one_call() {
    assert!(!NUMBER.is_bound());
    assert_eq!(NUMBER.bind(1, || NUMBER.get()), 1);
    assert!(!NUMBER.is_bound());
}

#[test]
fn a_binding_ends_on_panic_and_drops_its_value() {
    static SHARED: ScopedValue<Arc<()>> = ScopedValue::new();
    let value = Arc::new(());
    NUMBER.bind(1, || {
        let panicked = catch_unwind(|| {
            SHARED.bind(value.clone(), || NUMBER.bind(2, || panic!("planned")));
        });
        assert!(panicked.is_err());
        assert_eq!(NUMBER.get(), 1);
        assert!(!SHARED.is_bound());
    });
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn reading_an_unbound_value_is_a_clear_error() {
    let message = NUMBER.try_get().unwrap_err().to_string();
    assert!(message.contains("ScopedValue<u32>"), "{message}");
    assert!(message.contains(concat!(file!(), ":9:")), "{message}");

    let payload = catch_unwind(|| NUMBER.get()).unwrap_err();
    let panic = payload.downcast_ref::<String>().unwrap();
    assert!(panic.contains(&message), "{panic}");
    assert!(panic.contains("inside `bind`"), "{panic}");
}

#[test]
fn fallbacks_apply_only_when_unbound() {
    let read = || (NUMBER.get_or(9), NAME.with_or("nobody", str::len));
    assert_eq!(read(), (9, 6));
    assert_eq!(NUMBER.bind(1, || NAME.bind_ref("ada", read)), (1, 3));
}

#[test]
fn several_keys_bind_together_and_the_later_value_wins() {
    let name = String::from("ada");
    let bindings = NUMBER.to(1).and(NAME.to_ref(&name)).and(NUMBER.to(2));
    for _ in 0..2 {
        assert_eq!(
            bindings.run(|| (NUMBER.get(), NAME.get())),
            (2, name.clone())
        );
        assert!(!NUMBER.is_bound() && !NAME.is_bound());
    }
}

#[test]
fn an_inner_binding_hides_the_outer_which_then_returns() {
    NUMBER.bind(1, || {
        NUMBER.with(|outer| NUMBER.bind(2, || assert_eq!((*outer, NUMBER.get()), (1, 2))));
        assert_eq!(NUMBER.get(), 1);
    });
}

#[test]
fn slices_and_trait_objects_can_be_bound() {
    static CART: ScopedValue<[u64]> = ScopedValue::new();
    static LABEL: ScopedValue<dyn Display + Sync> = ScopedValue::new();
    let cart = Vec::from([1200, 300]);
    CART.to_ref(&cart).and(LABEL.to_ref(&4.5)).run(|| {
        assert_eq!(CART.with(<[u64]>::as_ptr), cart.as_ptr());
        assert_eq!(CART.get(), cart);
        assert_eq!(LABEL.with(|label| label.to_string()), "4.5");
    });
}

#[test]
fn os_threads_do_not_share_bindings() {
    let seen = NUMBER.bind(1, || std::thread::spawn(|| NUMBER.is_bound()).join());
    assert!(!seen.unwrap());
}

/// Rebinds random keys down to `depth`, with some branches, checking every key on the
/// way down and on the way back.
fn rebind(
    keys: &'static [ScopedValue<u64>],
    model: &[Option<u64>],
    depth: u32,
    random: &mut fastrand::Rng,
) {
    let check = || {
        let seen: Vec<_> = keys.iter().map(|key| key.try_get().ok()).collect();
        assert_eq!(seen, model);
    };
    check();
    if depth == 0 {
        return;
    }
    for _ in 0..1 + u32::from(random.u32(..8) == 0) {
        let [(a, x), (b, y)] = [(); 2].map(|()| (random.usize(..keys.len()), random.u64(..)));
        let mut inner = model.to_vec();
        inner[a] = Some(x);
        if random.bool() {
            keys[a].bind(x, || rebind(keys, &inner, depth - 1, random));
        } else {
            inner[b] = Some(y);
            let both = keys[a].to(x).and(keys[b].to_ref(&y));
            both.run(|| rebind(keys, &inner, depth - 1, random));
        }
        check();
    }
}

fn rebind_from_many_seeds(keys: &'static [ScopedValue<u64>]) {
    for seed in 0..if cfg!(miri) { 1 } else { 100 } {
        let mut random = fastrand::Rng::with_seed(seed);
        rebind(keys, &vec![None; keys.len()], 24, &mut random);
    }
}

#[test]
fn random_rebinding_of_16_keys_24_levels_deep_matches_a_model() {
    static KEYS: [ScopedValue<u64>; 16] = [const { ScopedValue::new() }; 16];
    rebind_from_many_seeds(&KEYS);
}

#[test]
fn keys_that_share_a_bucket_stay_apart() {
    static KEYS: [ScopedValue<u64>; 50] = [const { ScopedValue::new() }; 50];
    rebind_from_many_seeds(&KEYS);
}
