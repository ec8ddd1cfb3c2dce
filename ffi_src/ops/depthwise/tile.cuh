// Where a tile lies in its signals, and how it reaches shared memory.
#pragma once

#include "ops/depthwise/row.cuh"

namespace jaxkern::depthwise {

// Starts a copy to shared memory, or of zeros, for which it does not read `from`.
__device__ __forceinline__ void copy_async(uint4& to, const void* from, bool is_zeros) {
  const unsigned address = __cvta_generic_to_shared(&to), bytes = is_zeros ? 0 : sizeof(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_async(uint64_t& to, const void* from, bool is_zeros) {
  const unsigned address = __cvta_generic_to_shared(&to), bytes = is_zeros ? 0 : sizeof(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(from), "r"(bytes)
               : "memory");
}

// For the copies of all the block's threads.
__device__ __forceinline__ void wait_for_tile() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

__device__ __forceinline__ void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// The rows up to that step, when they start at step 0.
__device__ __forceinline__ int count_rows(const Plan& plan, int steps) {
  return plan.phases.divide(max(steps + plan.dilation - 1, 0)).quotient;
}

// How this thread moves its chunk of a row, of which only some channels may exist.
template <class T>
struct ChunkAccess {
  int channel, channels;  // the first, and those from there on
  bool aligned;

  ChunkAccess() = default;

  __device__ __forceinline__ ChunkAccess(const DepthwiseArgs& args, const auto& plan, int slice)
      : channel(slice * kSliceChannels<T> + chunk_column() * Chunk<T>::kSize),
        channels(int(args.inputs) - channel),
        aligned(plan.aligned) {}

  __device__ __forceinline__ uint4 load(const T* from) const {
    if (aligned) return *reinterpret_cast<const uint4*>(from);
    Vector<T> elements{};
    for_each_element<Chunk<T>>([&](int i) {
      if (i < channels) elements[i] = from[i];
    });
    return bit_cast<uint4>(elements);
  }

  __device__ __forceinline__ void store(T* to, uint4 chunk) const {
    if (aligned) return void(*reinterpret_cast<uint4*>(to) = chunk);
    const auto elements = bit_cast<Vector<T>>(chunk);
    for_each_element<Chunk<T>>([&](int i) {
      if (i < channels) to[i] = elements[i];
    });
  }
};

// This thread's chunks of a tile, in any array that has the shape of x, or else of y.
template <class T>
struct Column {
  ChunkAccess<T> access;
  int first_step;  // of row 0
  int begin;       // the row at which the clip starts
  // The rows from there to its length, and to its end. None if the chunk has no channels.
  unsigned kept, count;
  int64_t origin;  // of row 0, in bytes
  unsigned pitch;

  __device__ __forceinline__ bool has(int row) const { return unsigned(row - begin) < count; }
  __device__ __forceinline__ bool keeps(int row) const { return unsigned(row - begin) < kept; }

  __device__ __forceinline__ T* at(const Matrix& array, int row) const {
    return reinterpret_cast<T*>(static_cast<char*>(array.data) + origin +
                                uint64_t{unsigned(row)} * pitch);
  }

  // Zeros outside the clip's length.
  __device__ __forceinline__ uint4 load(const Matrix& array, int row) const {
    return keeps(row) ? access.load(at(array, row)) : uint4{};
  }

  // Zeros after the clip's length, and nothing outside the clip.
  __device__ __forceinline__ void store(const Matrix& array, int row, uint4 chunk) const {
    if (has(row)) access.store(at(array, row), keeps(row) ? chunk : uint4{});
  }

  // Into the L2 cache. The whole block calls this.
  __device__ __forceinline__ void prefetch(const Matrix& array, Span rows) const {
#pragma unroll 1
    for (int row = rows.first + threadIdx.x / kRowChunks; row < rows.last; row += kBlockRows) {
      if (keeps(row)) prefetch_line(at(array, row));
    }
  }

  // Starts to load those rows into a buffer. The whole block calls this.
  __device__ __forceinline__ void copy(Row<T>* to, const Matrix& array, Span rows) const {
    const int first = rows.first + threadIdx.x / kRowChunks;
    const char* from = reinterpret_cast<const char*>(at(array, first));
#pragma unroll 1
    for (int row = first; row < rows.last;
         row += kBlockRows, from += uint64_t{kBlockRows} * pitch) {
      access.aligned ? copy_async(chunk_of(to[row]), from, !keeps(row))
                     : void(chunk_of(to[row]) = load(array, row));
    }
  }
};

template <class T>
struct Tile {
  int entry;
  Column<T> x, y;

  __device__ __forceinline__ Tile(const DepthwiseArgs& args, const auto& plan, int slice,
                                  int item) {
    const auto [rest, phase] = plan.phases.divide(item);
    const auto [clip, index] = plan.tiles.divide(rest);
    const int line = plan.first_line + int(index) * plan.owned.size() - plan.halo;
    const int slow_step = line * plan.dilation + int(phase);
    const ChunkAccess<T> access(args, plan, slice);
    entry = clip;
    const auto column = [&](int steps, const int32_t* lengths, bool is_fast) -> Column<T> {
      const int step = is_fast ? slow_step * plan.period - plan.offset : slow_step;
      const int begin = count_rows(plan, -step);
      const auto rows_within = [&](int length) -> unsigned {
        return access.channels > 0 ? count_rows(plan, length - step) - begin : 0;
      };
      const unsigned count = rows_within(steps);
      const int64_t origin = (int64_t{entry} * steps + step) * int(args.inputs) + access.channel;
      return {access,    step,
              begin,     lengths ? rows_within(min(max(lengths[entry], 0), steps)) : count,
              count,     origin * int{sizeof(T)},
              plan.pitch};
    };
    x = column(args.x_steps, args.in.lengths, !plan.upsamples);
    y = column(args.y_steps, args.out.lengths, plan.upsamples);
  }
};

// A block's shared memory, as the plan lays it out. Finished sums are staged as `Staged`.
template <class T, class Staged>
struct Shared {
  Row<T, float>* weights;   // a row for each tap, then those of `ParameterRow`
  Row<T, Staged>* staging;  // this warp's kRun rows
  Row<T>*x, *y;
  TapMask* dropped_taps;  // for the rows of y
  Row<T, float>* parameters;

  __device__ __forceinline__ explicit Shared(const Plan& plan) {
    extern __shared__ __align__(kRowBytes) char memory[];
    weights = reinterpret_cast<Row<T, float>*>(memory), parameters = weights + plan.taps;
    staging = reinterpret_cast<Row<T, Staged>*>(memory + plan.stagings) + warp() * kRun;
    x = reinterpret_cast<Row<T>*>(memory + plan.x.origin);
    y = reinterpret_cast<Row<T>*>(memory + plan.y.origin);
    dropped_taps = reinterpret_cast<TapMask*>(memory + plan.dropped_taps);
  }

  // Those of channels past the last are zeros. A Snake's rows hold alpha and the inverse of beta.
  __device__ __forceinline__ void load_parameters(const DepthwiseArgs& args, const auto& plan,
                                                  int slice) const {
    const ChunkAccess<T> access(args, plan, slice);
    const T* const first = static_cast<const T*>(args.weights.data) + access.channel;
#pragma unroll 1
    for (int tap = threadIdx.x / kRowChunks; tap < plan.taps; tap += kBlockRows) {
      const T* const from = first + plan.stored(tap) * int(args.inputs);
      write_chunk(weights[tap], unpack<T>(access.channels > 0 ? access.load(from) : uint4{}));
    }

    const int column = kThreads - 1 - threadIdx.x, channel = slice * kSliceChannels<T> + column;
    if (column >= kSliceChannels<T>) return;
    float bias = 0;
    SnakeCoefficients<float> snake{};
    if (channel < args.inputs) {
      if (const Matrix& from = args.out.bias[0]; from.data) {
        bias = args.out.float_bias ? *from.at<float>(0, 0, channel)
                                   : float(*from.at<T>(0, 0, channel));
      }
      if (args.in.snake.alpha) snake = args.in.snake.coefficients(channel);
    }
    parameters[kBiasRow].elements[column] = bias;
    parameters[kAlphaRow].elements[column] = snake.alpha;
    parameters[kBetaRow].elements[column] = snake.inverse_beta;
  }

  // The whole block calls this. A row outside the clip drops no tap.
  __device__ __forceinline__ void load_dropped_taps(const DepthwiseArgs& args, const Plan& plan,
                                                    const Tile<T>& tile, Span rows) const {
    if (!plan.all_dropped_taps) return;
    const TapMask* const from = plan.all_dropped_taps + tile.entry * args.y_steps;
#pragma unroll 1
    for (int row = rows.first + threadIdx.x; row < rows.last; row += kThreads) {
      const int step = tile.y.first_step + row * plan.dilation;
      copy_async(dropped_taps[row], from + step, step < 0 || step >= args.y_steps);
    }
  }

  // Whether any of those rows of y drops a tap. The whole warp calls this.
  __device__ __forceinline__ bool drops_any(const Plan& plan, Span rows) const {
    if (!plan.all_dropped_taps) return false;
    TapMask any = 0;
#pragma unroll 1
    for (int row = rows.first + lane(); row < rows.last; row += kWarp) any |= dropped_taps[row];
    return __any_sync(kWholeWarp, any != 0);
  }

  // The whole block calls this.
  __device__ __forceinline__ void activate_x(const Prologue& in, const Plan& plan,
                                             const Column<T>& column) const {
    if (!in.activation && !in.snake.alpha) return;
    const auto map = [&](auto f) {
#pragma unroll 1
      for (int row = plan.x.rows.first + threadIdx.x / kRowChunks; row < plan.x.rows.last;
           row += kBlockRows) {
        if (column.keeps(row)) map_chunk(x[row], f);
      }
    };
    if (in.snake.alpha) {
      const Chunk<T> alpha = read_chunk(parameters[kAlphaRow]),
                     inverse = read_chunk(parameters[kBetaRow]);
      map([&](int i, float u) {
        return SnakeActivation<Pass::kForward, T, float>{{alpha[i], inverse[i]}}(u, 0);
      });
    }
    dispatch_activation(in.activation,
                        [&](auto f) { map([&](int, float u) { return f(u).value; }); });
    __syncthreads();
  }
};

}  // namespace jaxkern::depthwise
