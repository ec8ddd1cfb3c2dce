// Scratch memory, which is one more result of the call.
//
// Python alone computes its size, because that may be symbolic in an exported program. A launcher
// takes the pieces that it needs, and fits its plan to what is there.
#pragma once

#include <algorithm>

#include "jaxkern/error.h"
#include "jaxkern/portable.h"

namespace jaxkern {

class Workspace {
 public:
  Workspace() = default;
  Workspace(void* data, int64_t bytes) : data_(static_cast<char*>(data)), bytes_(bytes) {}

  bool exists() const { return data_; }

  // The most that `take` could give.
  template <class T>
  int64_t room() const {
    return (bytes_ - taken_) / sizeof(T);
  }

  template <class T>
  T* take(int64_t count) {
    require(count <= room<T>(), "the workspace is too small");
    T* const piece = reinterpret_cast<T*>(data_ + taken_);
    taken_ = std::min<int64_t>(taken_ + round_up(count * sizeof(T), kAlignment), bytes_);
    return piece;
  }

 private:
  static constexpr int kAlignment = 128;  // a line of a GPU's cache

  char* data_ = nullptr;
  int64_t bytes_ = 0, taken_ = 0;
};

}  // namespace jaxkern
