// What a launcher runs on. Launchers are declared once, in this folder, and defined twice: in cpu/
// for one library and in cuda/ for the other. They allocate no device memory and never synchronise.
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace jaxkern {

#ifdef JAXKERN_CUDA
using Executor = CUstream_st*;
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
