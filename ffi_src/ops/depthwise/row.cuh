// The two ways in which a warp holds rows of a tile.
//
// To filter, each lane has one word of every row, so its weights serve them all. To move rows or
// activate them, each lane has a chunk of 16 bytes, and the warp takes four rows at a time.
#pragma once

#include "jaxkern/cuda/halves.cuh"
#include "jaxkern/cuda/launch.cuh"
#include "ops/depthwise/plan.h"

namespace jaxkern::depthwise {

inline constexpr int kThreads = kWarps * kWarp, kRowChunks = kRowBytes / sizeof(uint4);
inline constexpr int kWarpRows = kWarp / kRowChunks, kBlockRows = kWarps * kWarpRows;  // of chunks

template <class T>
inline constexpr int kSliceChannels = kRowBytes / sizeof(T);

// A word and a chunk of T, as floats.
template <class T>
using Word = Vector<float, sizeof(uint32_t) / sizeof(T)>;
template <class T>
using Chunk = Vector<float, sizeof(uint4) / sizeof(T)>;

// One row in shared memory, of elements U.
template <class T, class U = T>
struct alignas(16) Row {
  U elements[kSliceChannels<T>];
};

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
// By way of a shuffle, so that the compiler knows that it is the same in all lanes.
__device__ __forceinline__ int warp() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0); }
__device__ __forceinline__ int chunk_column() { return threadIdx.x % kRowChunks; }

template <class T>
__device__ __forceinline__ Word<T> unpack(uint32_t bits) {
  if constexpr (sizeof(T) == sizeof(bits)) {
    return bit_cast<Word<T>>(bits);
  } else {
    return bit_cast<Word<T>>(Halves<T>::unpack(bits));
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack(Word<T> word) {
  if constexpr (Word<T>::kSize == 1) {
    return bit_cast<uint32_t>(word);
  } else {
    return Halves<T>::pack(word[0], word[1]);
  }
}

template <class T>
__device__ __forceinline__ Chunk<T> unpack(uint4 bits) {
  return bit_cast<Chunk<T>>(Vector<Word<T>, 4>{
      {unpack<T>(bits.x), unpack<T>(bits.y), unpack<T>(bits.z), unpack<T>(bits.w)}});
}

template <class T>
__device__ __forceinline__ uint4 pack(const Chunk<T>& chunk) {
  const auto words = bit_cast<Vector<Word<T>, 4>>(chunk);
  return {pack<T>(words[0]), pack<T>(words[1]), pack<T>(words[2]), pack<T>(words[3])};
}

// This thread's word or chunk of a row.
template <class T, class U>
__device__ __forceinline__ Word<T> read_word(const Row<T, U>& row) {
  if constexpr (std::is_same_v<U, float>) {
    return reinterpret_cast<const Word<T>*>(&row)[lane()];
  } else {
    return unpack<T>(reinterpret_cast<const uint32_t*>(&row)[lane()]);
  }
}

template <class T, class U>
__device__ __forceinline__ void write_word(Row<T, U>& row, Word<T> word, int column = lane()) {
  if constexpr (std::is_same_v<U, float>) {
    reinterpret_cast<Word<T>*>(&row)[column] = word;
  } else {
    reinterpret_cast<uint32_t*>(&row)[column] = pack<T>(word);
  }
}

template <class T>
__device__ __forceinline__ uint4& chunk_of(Row<T>& row) {
  return reinterpret_cast<uint4*>(&row)[chunk_column()];
}

template <class T, class U>
__device__ __forceinline__ Chunk<T> read_chunk(const Row<T, U>& row) {
  if constexpr (std::is_same_v<U, float>) {
    return reinterpret_cast<const Chunk<T>*>(&row)[chunk_column()];
  } else {
    return unpack<T>(reinterpret_cast<const uint4*>(&row)[chunk_column()]);
  }
}

template <class T, class U>
__device__ __forceinline__ void write_chunk(Row<T, U>& row, const Chunk<T>& chunk) {
  if constexpr (std::is_same_v<U, float>) {
    reinterpret_cast<Chunk<T>*>(&row)[chunk_column()] = chunk;
  } else {
    chunk_of(row) = pack<T>(chunk);
  }
}

// Calls `f(i)` for each index of a word or a chunk.
template <class Floats, class F>
__device__ __forceinline__ void for_each_element(F f) {
#pragma unroll
  for (int i = 0; i < Floats::kSize; ++i) f(i);
}

// Replaces each element of this thread's chunk with `f(i, element)`.
template <class T, class U, class F>
__device__ __forceinline__ void map_chunk(Row<T, U>& row, F f) {
  Chunk<T> chunk = read_chunk(row);
  for_each_element<Chunk<T>>([&](int i) { chunk[i] = f(i, chunk[i]); });
  write_chunk(row, chunk);
}

}  // namespace jaxkern::depthwise
