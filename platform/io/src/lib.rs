//! Sockets, TLS, files and processes for Selvage.
