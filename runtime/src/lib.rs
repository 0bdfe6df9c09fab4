//! What Decant's programs share.
