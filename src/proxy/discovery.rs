//! Asks an upstream about itself.
