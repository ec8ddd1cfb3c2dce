// What Python learns about a library. jaxkern/_core/manifest.py declares the same layouts.
#pragma once

#include "jaxkern/call.h"

namespace jaxkern {

struct TargetEntry {
  const char* name;
  int version;
  Handler handler;
};

// What the library can run on one GPU.
struct Support {
  char obstacle[512];  // why none of its kernels can run there, and the fix; or empty
  bool sm90;           // whether those for Hopper's tensor cores can
};

struct Manifest {
  int64_t ffi_major, ffi_minor;
  const char* description;
  int64_t target_count;
  const TargetEntry* targets;
  bool has_sm90;
  void (*probe)(int ordinal, Support*);  // null for the CPU
};

// Fills in the fields after `targets`. Each platform defines it.
void describe_platform(Manifest&);

}  // namespace jaxkern
