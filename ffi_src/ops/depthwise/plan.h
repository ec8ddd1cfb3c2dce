// How a depthwise convolution is cut into tiles.
//
// Steps that are `dilation` apart form a phase, which is a convolution of its own, with no
// dilation. Of its two signals one is slow, and the other is `period` times as fast: x if there is
// a stride, y if there is upsampling. A row is one step of a slice of the channels. A line is one
// row of the slow signal, or `period` rows of the fast one. Tap j joins the slow row i to the fast
// row i * period + j. So a layer and its gradient are the same links, taken in either direction.
//
// A tile owns some lines of one phase of one clip. It numbers its lines and rows from `halo` lines
// before those.
#pragma once

#include "jaxkern/divisor.h"
#include "ops/depthwise/segments.h"

namespace jaxkern::depthwise {

inline constexpr int kRowBytes = 128;  // a word for each lane of a warp, and one line of the cache
inline constexpr int kWarps = 8;
// The rows that a warp filters together. More would load less for each product, but take registers.
inline constexpr int kRun = 8;
inline constexpr int kWarpTaps = DepthwiseArgs::kMostTaps / kWarps;  // whose gradients a warp sums
inline constexpr int kShortTaps = 4;  // the most that short_filter.cuh takes
// Blocks on a multiprocessor. One loads while the others compute. A Snake's sums take registers,
// and so does any layer that is not a `PlainPlan`'s.
constexpr int forward_blocks(bool is_plain) { return is_plain ? 4 : 3; }
constexpr int backward_blocks(bool is_plain, bool has_snake) {
  return is_plain && !has_snake ? 3 : 2;
}

struct Span {
  int first, last;

  JAXKERN_INLINE int size() const { return last - first; }
};

// What a tile keeps of a signal.
struct Buffer {
  Span rows;
  int origin;  // where its row 0 would be, in bytes of shared memory
};

struct Plan {
  int taps, period, dilation;
  int offset;      // the fast row 0 of phase 0 is this many steps before the clip's start
  bool upsamples;  // whether y is the fast signal
  bool reversed;   // whether the weights hold the taps last to first
  bool aligned;    // whether every row starts on 16 bytes

  unsigned pitch;  // the bytes from one row of a phase to the next

  int halo;         // the lines that a window reaches beyond its own
  Span owned;       // the lines of the slow signal
  int shift;        // how much later those of the fast one are, so that both start with the clip
  Span recomputed;  // the lines of z that the backward pass needs, if there is an activation
  int first_line;   // of a phase, that its first tile owns

  Divisor<uint32_t> slices, phases, tiles, by_period;
  int items;  // the tiles of one slice, in all phases and clips

  const TapMask* all_dropped_taps;  // see segments.h

  // In shared memory, after the parameters.
  int stagings, dropped_taps;
  Buffer x, y;
  int shared_bytes;

  // Of the backward pass: the blocks that share a slice's items, and the warps that share the taps.
  int splits;
  bool is_short;  // whether short_filter.cuh takes it
  Divisor<uint32_t> tap_warps;
  int warp_lines;  // that each warp correlates, or sweeps

  bool is_plain() const { return period == 1 && aligned; }

  JAXKERN_INLINE Span rows(Span lines, bool is_fast) const {
    return is_fast ? Span{lines.first * period, lines.last * period} : lines;
  }

  // The lines of the other signal that these are joined to.
  JAXKERN_INLINE Span sources(Span lines, bool is_fast) const {
    return is_fast ? Span{lines.first - halo, lines.last} : Span{lines.first, lines.last + halo};
  }

  JAXKERN_INLINE Span owned_of(bool is_fast) const {
    return is_fast ? Span{owned.first + shift, owned.last + shift} : owned;
  }

  JAXKERN_INLINE int stored(int tap) const { return reversed ? taps - 1 - tap : tap; }
};

// Most layers are like this. Their kernels are compiled with these constants in the members' place,
// because the instructions that they save are what keeps a short filter from memory's speed.
struct PlainPlan : Plan {
  static constexpr int period = 1;
  static constexpr bool upsamples = false, aligned = true;
};

template <class AnyPlan>
inline constexpr bool kIsPlain = std::is_same_v<AnyPlan, PlainPlan>;

// Calls `f(plan)`, with a `PlainPlan` if it is one.
template <class F>
void dispatch_plan(const Plan& plan, F f) {
  plan.is_plain() ? f(PlainPlan{plan}) : f(plan);
}

Plan plan_forward(const DepthwiseArgs&, int multiprocessors);
Plan plan_backward(const DepthwiseCotangentArgs&, int multiprocessors);

}  // namespace jaxkern::depthwise
