//! An order service built on Selvage.
