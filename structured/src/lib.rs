//! Fork/join scopes for Selvage.
