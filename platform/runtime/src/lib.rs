//! Virtual threads for Selvage.
