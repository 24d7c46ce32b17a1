//! Misuse that must not compile. Each program has a twin that differs in one line and runs, so
//! that line is the reason. `.ci/steps/compile-errors` also holds rustdoc to the error codes.

macro_rules! rejected {
    ($name:ident: $code:literal, $before:literal, $bad:literal, $good:literal, $after:literal) => {
        #[doc = concat!("```compile_fail,", $code, rejected!(@program $before, $bad, $after))]
        #[doc = concat!("```", rejected!(@program $before, $good, $after))]
        mod $name {}
    };
    (@program $before:literal, $line:literal, $after:literal) => {
        concat!(
            "\nuse {selvage_scoped::ScopedValue, selvage_structured::*};\n",
            $before,
            "\n",
            $line,
            "\n",
            $after,
            "\nanyhow::Ok(())\n```"
        )
    };
}

rejected!(forking_from_a_child: "E0277",
    "scope(|s| {",
    "s.fork(|| { s.fork(|| Ok(())); Ok(()) });",
    "s.fork(|| Ok(()));",
    "s.join()?; Ok(()) })?;"
);

rejected!(forking_from_a_child_under_a_policy: "E0277",
    "scope_with(Collect, |s| {",
    "s.fork(|| { s.fork(|| Ok(())); Ok(()) });",
    "s.fork(|| Ok(()));",
    "s.join() })?;"
);

rejected!(joining_from_another_thread: "E0277",
    "scope(|s| { let join = move || s.join().is_ok();",
    "std::thread::scope(|os| { os.spawn(join); });",
    "std::thread::scope(|_| { join(); });",
    "Ok(()) })?;"
);

rejected!(joining_from_another_thread_under_a_policy: "E0277",
    "scope_with(Collect, |s| { s.fork(|| Ok(())); let join = move || s.join().is_ok();",
    "std::thread::scope(|os| { os.spawn(join); });",
    "std::thread::scope(|_| { join(); });",
    "Ok(()) })?;"
);

rejected!(forking_after_join: "E0382",
    "scope(|s| {",
    "s.join()?; s.fork(|| Ok(()));",
    "s.fork(|| Ok(())); s.join()?;",
    "Ok(()) })?;"
);

rejected!(forking_after_join_under_a_policy: "E0382",
    "scope_with(Collect, |s| {",
    "s.join()?; s.fork(|| Ok(()));",
    "s.fork(|| Ok(())); s.join()?;",
    "Ok(()) })?;"
);

rejected!(joining_twice: "E0382",
    "scope(|s| {",
    "s.join()?; s.join()?;",
    "s.join()?;",
    "Ok(()) })?;"
);

rejected!(reading_a_value_before_join: "E0277",
    "scope(|s| { let child = s.fork(|| Ok(1_u8));",
    "let value: u8 = child.join()?;",
    "let value: u8 = s.join()?.take(child);",
    "Ok(value) })?;"
);

rejected!(reading_a_value_with_another_scopes_join: "E0521",
    "scope(|outer| { let child = outer.fork(|| Ok(1));",
    "let value = scope(|inner| Ok(inner.join()?.take(child)))?; outer.join()?;",
    "let value = outer.join()?.take(child);",
    "Ok(value) })?;"
);

rejected!(a_handle_escaping: "E0521",
    "let mut kept = None; scope(|s| { let child = s.fork(|| Ok(1)); let joined = s.join()?;",
    "kept = Some(child);",
    "kept = Some(joined.take(child));",
    "Ok(()) })?;"
);

rejected!(a_scope_escaping: "E0521",
    "let mut kept = None; scope(|s| {",
    "kept = Some(s);",
    "kept = Some(s.is_cancelled());",
    "Ok(()) })?;"
);

rejected!(a_borrow_of_a_scoped_value_escaping: "E0521",
    "static KEY: ScopedValue<u8> = ScopedValue::new(); let mut kept = None;",
    "KEY.bind(1, || KEY.with(|value| kept = Some(value)));",
    "KEY.bind(1, || KEY.with(|value| kept = Some(*value)));",
    ""
);

rejected!(a_child_borrowing_what_dies_before_the_scope: "E0373",
    "scope(|s| { let local = String::new();",
    "s.fork(|| Ok(local.len()));",
    "s.fork(move || Ok(local.len()));",
    "s.join()?; Ok(()) })?;"
);

rejected!(a_child_capturing_a_value_that_is_not_send: "E0277",
    "",
    "let shared = std::rc::Rc::new(1);",
    "let shared = std::sync::Arc::new(1);",
    "scope(|s| { s.fork(move || Ok(*shared)); s.join()?; Ok(()) })?;"
);

rejected!(binding_a_value_that_is_not_sync: "E0277",
    "",
    "type Count = std::cell::Cell<u8>;",
    "type Count = std::sync::atomic::AtomicU8;",
    "static KEY: ScopedValue<Count> = ScopedValue::new(); KEY.bind(Count::new(0), || ());"
);

rejected!(setting_a_scoped_value: "E0594",
    "static KEY: ScopedValue<u8> = ScopedValue::new();",
    "KEY.bind(1, || KEY.with(|value| *value = 2));",
    "KEY.bind(1, || KEY.with(|value| *value == 2));",
    ""
);

rejected!(a_key_in_a_const_which_would_be_a_new_key_at_each_use: "E0716",
    "",
    "const KEY: ScopedValue<u8> = ScopedValue::new();",
    "static KEY: ScopedValue<u8> = ScopedValue::new();",
    "KEY.bind(1, || ());"
);
