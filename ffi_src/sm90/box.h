// The sizes that Hopper's copy engine, TMA, and its tensor cores agree on.
#pragma once

#include <cstdint>

namespace jaxkern::sm90 {

// Operands move in boxes of 64 lines, each of the 128 bytes that TMA swizzles.
inline constexpr int kBox = 64, kLineBytes = 128, kBoxBytes = kBox * kLineBytes;

// The caches hold lines of that size too, and fetch them in sectors.
inline constexpr int kSectorBytes = 32;

// One instruction sums over a slice: this many bytes of a K-major line, or 16 MN-major lines.
inline constexpr int kSliceBytes = 32;

// The swizzle moves chunks, and a descriptor counts in them.
inline constexpr int kChunkBytes = 16;

// What to add to a descriptor's start and to its `leading_bytes`, in one instruction.
struct DescriptorOffset {
  uint32_t bits;

  static constexpr DescriptorOffset of(int bytes, int leading_bytes) {
    return {uint32_t(bytes / kChunkBytes | leading_bytes / kChunkBytes << 16)};
  }
};

template <class T>
inline constexpr int kLineElements = kLineBytes / sizeof(T);

struct alignas(1024) Box {  // the swizzle repeats every 1024 bytes
  char bytes[kBoxBytes];
};

// The threads that run one wgmma together, on a box's worth of rows.
inline constexpr int kWarpgroup = 128, kWarpgroupWarps = 4;

inline constexpr int kMostBoxLines = 256;  // in one copy, along any axis

inline constexpr int kSharedBytes = 227 << 10;  // the most that a block may have

}  // namespace jaxkern::sm90
