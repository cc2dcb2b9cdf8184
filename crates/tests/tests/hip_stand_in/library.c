// The start of each stand-in library. `rocm.rs` adds one EXPORT for each function.
//
// The functions themselves are in the test program, so that a test can read the driver's state. That
// program puts the address of its look-up function in the environment.

#include <stdlib.h>

// HIP's functions take up to 11 integers or pointers, each in a 64-bit register or stack slot. So one
// signature passes on the arguments of all of them, and a function ignores those that it lacks.
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k
typedef long Function(PARAMETERS);
typedef Function *Find(const char *name);

#define EXPORT(name)                                                   \
  long name(PARAMETERS) {                                              \
    Find *find = (Find *)strtoull(getenv("HIP_STAND_IN_FIND"), 0, 16); \
    return find(#name)(a, b, c, d, e, f, g, h, i, j, k);               \
  }
