// What a launcher runs on. A family declares its launchers once, and defines them twice: in its
// cpu*.cc for one library, and in its other files for CUDA's. They allocate no device memory and
// never synchronise.
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace jaxkern {

#ifdef JAXKERN_CUDA
using Executor = CUstream_st*;

// Whether the library has kernels for Hopper's tensor cores, and the current GPU runs them.
bool runs_sm90();
#else
struct ThreadPool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};
using Executor = const ThreadPool&;
#endif

// A row-major array seen from one of its axes: [outer, length, inner]. A row is the `length`
// elements that share an outer and an inner index.
struct Rows {
  int64_t outer, length, inner;
};

}  // namespace jaxkern
