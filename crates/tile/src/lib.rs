//! Tile windows and LDS primitives for CubeCL kernels, right on wave32 and wave64.
