//! PostgreSQL, SQLite and a connection pool for Selvage.
