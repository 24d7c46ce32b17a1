//! Binding and reading another crate's type as one of ours.

/// Gives `$theirs` the SQL types of `$ours`, by two conversions that may fail.
macro_rules! adapts {
    ($theirs:ty as $ours:ty: $from:expr, $to:expr) => {
        impl Element for $theirs {}

        impl Type<Db> for $theirs {
            fn type_info() -> TypeInfo {
                <$ours as Type<Db>>::type_info()
            }

            fn compatible(ty: &TypeInfo) -> bool {
                <$ours as Type<Db>>::compatible(ty)
            }
        }

        impl Encode<'_, Db> for $theirs {
            fn encode_by_ref(&self, to: &mut crate::Arguments) -> Result<IsNull, BoxDynError> {
                Encode::<Db>::encode(($from)(*self)?, to)
            }
        }

        impl Decode<'_, Db> for $theirs {
            fn decode(value: ValueRef<'_>) -> Result<Self, BoxDynError> {
                ($to)(<$ours as Decode<Db>>::decode(value)?)
            }
        }

        impl sqlx_core::from_row::FromRow<'_, crate::Row> for $theirs {
            fn from_row(row: &crate::Row) -> sqlx_core::Result<Self> {
                row.only()
            }
        }
    };
}
pub(super) use adapts;

pub(super) mod instant {
    use crate::Arguments;
    use crate::driver::arguments::Argument;
    use crate::types::*;

    /// An instant over the whole range of a `DateTime`.
    pub(in crate::types) struct Utc(pub(in crate::types) DateTime);

    impl Type<Db> for Utc {
        fn type_info() -> TypeInfo {
            <Timestamp as Type<Db>>::type_info()
        }

        fn compatible(ty: &TypeInfo) -> bool {
            <Timestamp as Type<Db>>::compatible(ty)
        }
    }

    impl Encode<'_, Db> for Utc {
        fn encode_by_ref(&self, arguments: &mut Arguments) -> Result<IsNull, BoxDynError> {
            arguments.values.push(Argument::Timestamp(self.0));
            Ok(IsNull::No)
        }
    }

    impl Decode<'_, Db> for Utc {
        fn decode(value: ValueRef<'_>) -> Result<Self, BoxDynError> {
            times::civil(value).map(Self)
        }
    }
}
