//! A CubeCL runtime on the CPU with wave32 or wave64, and a checker for wave and LDS faults.
