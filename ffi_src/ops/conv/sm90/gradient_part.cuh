// One block's share of the weights' gradient, and where its results belong.
#pragma once

#include "ops/conv/sm90/gradient_plan.h"
#include "ops/conv/sm90/signal.cuh"
#include "sm90/ring.cuh"
#include "sm90/roles.cuh"

namespace jaxkern::sm90 {

struct GradientParameters {
  SignalMap x, y_cotangent;
  GradientPlan plan;
  int outputs;
  int inputs, group_outputs;  // of a group of channels
  Activation input_activation;
  Matrix weights;
  bool float_result;
  float *bias, *partial_sums, *carries;  // the last two hold a tile for each part, and each block
};

// The ring's stages follow it. Each has the cotangent's boxes, then the windows.
struct alignas(1024) GradientHeader {
  union {
    struct {  // for 16 bits: the left operands of the bias's slot, and of any after it
      uint32_t ones[kSliceLines * kLineBytes / 4], zeros[kSliceLines * kLineBytes / 4];
    };
    float bias_totals[kWarp][kWarp];  // for float32: by the cotangent's copy, then by output
  };
  RingBarriers<kMostGradientStages> barriers;
  cutlass::arch::ClusterBarrier activated[kMostGradientStages];
};
static_assert(sizeof(GradientHeader) == kGradientHeaderBytes);

using ChunkRing = Ring<char, kMostGradientStages>;

// Up to 64 rows of results.
struct Destination {
  void* data;
  int rows, columns;
  bool is_float;

  __device__ __forceinline__ Destination of_lane(int lane) const {
    const auto read = [&](auto value) { return __shfl_sync(kWholeWarp, value, lane); };
    return {reinterpret_cast<void*>(read(reinterpret_cast<uint64_t>(data))), read(rows), columns,
            bool(read(int{is_float}))};
  }
};

// One tile, and the chunks of it that one block sums.
template <class Tile>
struct Part {
  static constexpr int kSlots = kConsumers * Tile::kBoxes, kSums = Tile::kRows * Tile::kColumns;
  int turn, column, first_slot, first_chunk, last_chunk;

  __device__ __forceinline__ Part(const GradientPlan& plan, int index) {
    const bool is_split = index >= plan.whole;
    const int tile = is_split ? plan.whole + (index - plan.whole) % plan.rest : index;
    const int piece = is_split ? (index - plan.whole) / plan.rest : 0;
    const int pieces = is_split ? plan.splits : 1, each = plan.chunks / pieces;
    first_slot = tile % plan.down * kSlots;
    column = tile / plan.down % plan.across * Tile::kColumns;
    turn = tile / plan.down / plan.across;
    first_chunk = piece * each + min(piece, plan.chunks % pieces);
    last_chunk = first_chunk + each + (piece < plan.chunks % pieces);
  }

  // The place in the workspace of the sums of part `index`, or null if it is a whole tile.
  __device__ __forceinline__ static float* partial_sums(const GradientParameters& p, int index) {
    const bool is_split = index >= p.plan.whole && p.plan.splits > 1;
    return is_split ? p.partial_sums + (index - p.plan.whole) * kSums : nullptr;
  }

  // In bytes from the start of a stage: the window of the tile's slot number `index`, and the line
  // in it where that slot's tap starts.
  __device__ __forceinline__ int2 locate_slot(const GradientPlan& plan, int index) const {
    const int slot = first_slot + index, size = plan.taps.group_size;
    return {plan.cotangent_bytes + (slot / size - first_slot / size) * plan.window_bytes,
            slot % size * plan.taps.dilation * plan.clips * kLineBytes};
  }

  // The windows of the signal that the tile's slots read.
  __device__ __forceinline__ int first_window(const GradientPlan& plan) const {
    return first_slot / plan.taps.group_size;
  }
  __device__ __forceinline__ int count_windows(const GradientPlan& plan) const {
    return ceil_div(min(first_slot + kSlots, plan.slots), plan.taps.group_size) -
           first_window(plan);
  }

  __device__ __forceinline__ bool has_bias(const GradientParameters& p) const {
    return p.bias && first_slot + kSlots > p.plan.slots;
  }

  // Where the finished sums of the tile's slot number `index` belong.
  template <class T>
  __device__ __forceinline__ Destination destination(const GradientParameters& p, int index) const {
    const Taps& taps = p.plan.taps;
    const int slot = first_slot + index, columns = min(p.outputs - column, Tile::kColumns);
    if (slot >= p.plan.slots) {
      const bool is_bias = slot == p.plan.slots && p.bias;
      return {p.bias + taps.y_phase(turn) * p.outputs + column, is_bias, columns, true};
    }
    const int window = slot / taps.group_size, tap = slot % taps.group_size;
    const TapGroup group = taps.group(turn, window / p.plan.input_boxes);
    const int input = window % p.plan.input_boxes * kBox, k = taps.stored(group, tap);
    void* const data = p.float_result ? static_cast<void*>(p.weights.at<float>(k, input, column))
                                      : p.weights.at<T>(k, input, column);
    return {data, tap < group.count ? min(p.inputs - input, kBox) : 0, columns, p.float_result};
  }
};

}  // namespace jaxkern::sm90
