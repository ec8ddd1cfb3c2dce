// What jaxkern's Python and a library must agree on.
#pragma once

// The library's name, for its error messages. `jaxkern_add_library` defines it.
#ifndef JAXKERN_LIBRARY
#define JAXKERN_LIBRARY "jaxkern"
#endif

namespace jaxkern {

// A library holds its own copy of all that these headers declare. So this changes only with the
// manifest's layout, or with the order of a call's buffers and the attributes that Python adds.
// jaxkern/_core/manifest.py has the same number, and refuses a library with another.
inline constexpr int kAbiVersion = 4;

}  // namespace jaxkern
