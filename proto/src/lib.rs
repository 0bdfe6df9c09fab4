//! Decant's gRPC API.
