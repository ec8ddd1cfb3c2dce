// Stacking and unstacking, up to 256 parts in a launch. All four kernels are bound by memory.
//
//   move        Parts of one type, in runs that fill whole sectors. A block takes a piece of one.
//   comb        The same for long runs that are not aligned to 4 bytes. A thread keeps to one run.
//   interleave  Parts of one type, in short runs. A block takes a piece of every part through
//               shared memory, so that both sides move 16 bytes for each thread.
//   convert     As `move`, an element at a time, converting and accumulating.
#include <algorithm>

#include "jaxkern/cuda/comb.cuh"
#include "jaxkern/cuda/staging.cuh"
#include "jaxkern/divisor.h"
#include "jaxkern/vector.h"
#include "ops/stack/stack.h"

namespace jaxkern {
namespace {

constexpr int kMaxParts = 256;  // their addresses must fit the 4 KB of kernel parameters
constexpr int kThreads = 256;
constexpr int kShortRunBytes = 64;    // shorter runs go through shared memory
constexpr int kTileBytes = 16 << 10;  // eight such blocks fill a multiprocessor

// One launch's parts. Sizes count the units that its kernel moves.
struct Batch {
  void* stack;  // advanced to the first of these parts, as is `addend`
  const void* addend;
  int64_t size, line;  // of a part, and of one outer index of the stack
  Divisor<uint64_t> run;
  Divisor<uint32_t> parts;
  void* data[kMaxParts];
  DType dtype[kMaxParts];
};

// A thread's share of its block's piece. Neighbouring blocks take the same piece of each part.
template <int kCount>
struct Share {
  unsigned slot;
  int64_t first;

  __device__ explicit Share(const Batch& batch) {
    const auto [piece, part] = batch.parts.divide(blockIdx.x);
    slot = part, first = int64_t{piece} * (kThreads * kCount) + threadIdx.x;
  }

  // Calls `f(i, index in the part, index in the stack)`.
  template <class F>
  __device__ __forceinline__ void for_each(const Batch& batch, F f) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t index = first + i * kThreads;
      const auto [line, column] = batch.run.divide(index);
      if (index < batch.size) f(i, index, line * batch.line + slot * batch.run.value() + column);
    }
  }
};

template <class Unit>
constexpr int kUnitsPerThread = sizeof(Unit) == 16 ? 2 : 4;

template <bool kStacking, class Unit>
__global__ void __launch_bounds__(kThreads) move_kernel(const __grid_constant__ Batch batch) {
  const Share<kUnitsPerThread<Unit>> share(batch);
  Unit *const stack = static_cast<Unit*>(batch.stack), *const part = static_cast<Unit*>(
                                                           batch.data[share.slot]);
  if (!kStacking && !part) return;
  Unit units[kUnitsPerThread<Unit>] = {};
  share.for_each(batch, [&](int i, int64_t index, int64_t place) {
    if (part) units[i] = kStacking ? part[index] : stack[place];
  });
  share.for_each(batch, [&](int i, int64_t index, int64_t place) {
    (kStacking ? stack[place] : part[index]) = units[i];
  });
}

template <bool kStacking, class Unit>
__global__ void __launch_bounds__(kThreads)
    comb_kernel(const __grid_constant__ Batch batch, Divisor<uint64_t> threads) {
  const Share<1> share(batch);
  const auto [line, thread] = threads.divide(share.first);
  const int64_t run = batch.run.value();
  Unit* const part = static_cast<Unit*>(batch.data[share.slot]);
  if (line * run >= batch.size || (!kStacking && !part)) return;
  Unit* const loose = part ? part + line * run : nullptr;
  Unit* const stacked = static_cast<Unit*>(batch.stack) + line * batch.line + share.slot * run;
  Comb(thread, run).copy(kStacking ? stacked : loose, kStacking ? loose : stacked, Unit{});
}

constexpr int kConversionsPerThread = 4;

template <bool kStacking, class T>
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ Batch batch) {
  const Share<kConversionsPerThread> share(batch);
  T* const stack = static_cast<T*>(batch.stack);
  const T* const addend = kStacking ? static_cast<const T*>(batch.addend) : stack;
  void* const part = batch.data[share.slot];

  T stacked[kConversionsPerThread] = {};
  if (addend)
    share.for_each(batch, [&](int i, int64_t, int64_t place) { stacked[i] = addend[place]; });
  Widened<T> values[kConversionsPerThread] = {};
  if (part) {
    dispatch_named(batch.dtype[share.slot], [&]<class Part>() {
      Part* const elements = static_cast<Part*>(part);
      share.for_each(batch, [&](int i, int64_t index, int64_t) {
        if constexpr (kStacking) {
          values[i] = convert<Widened<T>>(elements[index]);
        } else if constexpr (kUnstacks<Part>) {
          elements[index] = convert<Part>(stacked[i]);
        }
      });
    });
  }
  if constexpr (kStacking) {
    share.for_each(batch, [&](int i, int64_t, int64_t place) {
      stack[place] = addend ? accumulate(stacked[i], values[i]) : T(values[i]);
    });
  }
}

// A tile is `lines` outer indices of all parts. In shared memory each part's piece is contiguous.
struct Interleaving {
  int lines, pitch;                      // `pitch` is in units, from one part's piece to the next
  Divisor<uint32_t> run, line, vectors;  // units in a run and in a line; vectors in a piece
};

// Needs every address aligned to 16 bytes, and a whole number of vectors in every piece.
template <bool kStacking, class Unit>
__global__ void __launch_bounds__(kThreads)
    interleave_kernel(const __grid_constant__ Batch batch,
                      const __grid_constant__ Interleaving tile) {
  using Units = Vector<Unit>;
  extern __shared__ uint4 shared[];
  Unit* const pieces = reinterpret_cast<Unit*>(shared);
  const int run = tile.run.value(), parts = batch.parts.value();
  const int64_t first = int64_t{blockIdx.x} * tile.lines * run;
  const int size = std::min<int64_t>(batch.size - first, tile.lines * run);

  const auto move_parts = [&] {
    for (unsigned i = threadIdx.x; i < tile.vectors.value() * parts; i += kThreads) {
      const auto [slot, vector] = tile.vectors.divide(i);
      const int at = vector * Units::kSize;
      if (at >= size) continue;
      Unit *const piece = pieces + slot * tile.pitch + at, *const part =
                                                               static_cast<Unit*>(batch.data[slot]);
      if (!part) {
        if (kStacking) Units{}.store(piece);
      } else if (kStacking) {
        __pipeline_memcpy_async(piece, part + first + at, sizeof(Units));
      } else {
        Units::load(piece).store(part + first + at);
      }
    }
  };
  const auto move_stack = [&] {
    Unit* const stack = static_cast<Unit*>(batch.stack) + first * parts;
#pragma unroll 2
    for (int at = threadIdx.x * Units::kSize; at < size * parts; at += kThreads * Units::kSize) {
      Units units = kStacking ? Units{} : Units::load(stack + at);
#pragma unroll
      for (int i = 0; i < Units::kSize; ++i) {
        const auto [line, rest] = tile.line.divide(at + i);
        const auto [slot, column] = tile.run.divide(rest);
        Unit& unit = pieces[slot * tile.pitch + line * run + column];
        kStacking ? units[i] = unit : unit = units[i];
      }
      if (kStacking) units.store(stack + at);
    }
  };

  kStacking ? move_parts() : move_stack();
  wait_for_staging();
  kStacking ? move_stack() : move_parts();
}

// Parts from `first` on, in units of `unit` bytes.
Batch make_batch(const StackArgs& args, int64_t first, int unit) {
  const int64_t run_bytes = args.rows.inner * size_of(args.dtype), run = run_bytes / unit;
  Batch batch{};
  batch.stack = static_cast<char*>(args.stack) + first * run_bytes;
  if (args.addend) batch.addend = static_cast<const char*>(args.addend) + first * run_bytes;
  batch.size = args.rows.outer * run, batch.line = args.rows.length * run;
  batch.run = Divisor<uint64_t>(run);
  batch.parts = Divisor<uint32_t>(std::min<int64_t>(args.rows.length - first, kMaxParts));
  for (unsigned slot = 0; slot < batch.parts.value(); ++slot) {
    batch.data[slot] = args.parts[first + slot].data;
    batch.dtype[slot] = args.parts[first + slot].dtype;
  }
  return batch;
}

// `threads` is the number that each part takes.
template <class... Extras>
void launch_batches(cudaStream_t stream, const StackArgs& args, void (*kernel)(Batch, Extras...),
                    int unit, int64_t threads, Extras... extras) {
  for (int64_t first = 0; first < args.rows.length; first += kMaxParts) {
    const Batch batch = make_batch(args, first, unit);
    launch(kernel, {ceil_div(threads, kThreads) * batch.parts.value(), kThreads}, stream, batch,
           extras...);
  }
}

template <bool kStacking, class Unit>
void interleave(cudaStream_t stream, const StackArgs& args) {
  constexpr int kVector = Vector<Unit>::kSize;
  const Batch batch = make_batch(args, 0, sizeof(Unit));
  const int run = batch.run.value(), line = batch.line;
  // Pieces are whole sectors, and an odd number of vectors apart, to spread them over the banks.
  const int lines =
      std::max<int>(kTileBytes / sizeof(Unit) / line / (2 * kVector), 1) * 2 * kVector;
  const Interleaving tile{lines, lines * run + kVector, Divisor<uint32_t>(run),
                          Divisor<uint32_t>(line), Divisor<uint32_t>(lines * run / kVector)};
  const Grid grid{ceil_div(args.rows.outer, lines), kThreads,
                  args.rows.length * tile.pitch * sizeof(Unit)};
  launch(interleave_kernel<kStacking, Unit>, grid, stream, batch, tile);
}

template <bool kStacking>
void restack(cudaStream_t stream, const StackArgs& args) {
  if (args.parts.empty()) return;
  if (!args.moves_bits_only()) {
    return dispatch_named(args.dtype, [&]<class T>() {
      if constexpr (kStacking || kUnstacks<T>) {
        launch_batches(stream, args, convert_kernel<kStacking, T>, sizeof(T),
                       ceil_div(args.rows.outer * args.rows.inner, kConversionsPerThread));
      }
    });
  }

  int alignment = widest_unit(args.stack);
  for (const StackPart& part : args.parts) alignment = widest_unit(alignment, part.data);
  const int64_t run_bytes = args.rows.inner * size_of(args.dtype);
  dispatch_unit(widest_unit(alignment, run_bytes), [&]<class Unit>() {
    // The least tile has a sector's worth of lines, and must fit any GPU's shared memory.
    const bool fits =
        args.rows.length <= kMaxParts && args.rows.length * run_bytes / sizeof(Unit) <= 1024;
    if (run_bytes < kShortRunBytes && fits &&
        widest_unit(alignment, args.rows.outer * run_bytes) == 16) {
      return interleave<kStacking, Unit>(stream, args);
    }
    const int64_t run = run_bytes / sizeof(Unit);
    if constexpr (sizeof(Unit) < 4) {
      if (Comb::suits(run)) {
        const Divisor<uint64_t> threads(Comb::threads_for(run));
        return launch_batches(stream, args, comb_kernel<kStacking, Unit>, sizeof(Unit),
                              args.rows.outer * threads.value(), threads);
      }
    }
    launch_batches(stream, args, move_kernel<kStacking, Unit>, sizeof(Unit),
                   ceil_div(args.rows.outer * run, kUnitsPerThread<Unit>));
  });
}

}  // namespace

void stack(Executor stream, const StackArgs& args) { restack<true>(stream, args); }

void unstack(Executor stream, const StackArgs& args) { restack<false>(stream, args); }

}  // namespace jaxkern
