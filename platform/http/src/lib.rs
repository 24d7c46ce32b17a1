//! HTTP server and client for Selvage.
