// Puts a signal's history in front of its chunk, and updates that history in place.
//
// The window's step j becomes the history's step j - advance. So a thread takes a whole chain of
// steps that are `advance` apart, for 16 bytes of each: it loads a step before it replaces it, and
// no other thread touches their places in the state. Memory bounds a large window. A small one
// takes a launch and one load.
#include <functional>

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/history/history.h"
#include "ops/history/packed.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
// A chain of more steps would take several rounds of loads. A second launch then saves the history.
constexpr int kLongestChain = 8;
// A window of this many units fills the GPU even if each thread has several chains. They share the
// Snake's coefficients.
constexpr int kManyUnits = 1 << 19;
// In place, a step that is neither kept nor cleared needs no thread. At least so many threads share
// the clearing of a column, and none has more than so many steps.
constexpr int kLeastClearing = 32, kMostCleared = 128;

struct Chains {
  Divisor<uint64_t> units, groups;  // of a step, and of a row's adjacent chains
  bool saves;                       // whether this launch updates the state
};

// A thread's row, its first column, and its group.
template <class Mover>
struct Item {
  int64_t row, column;
  int group;

  __device__ __forceinline__ explicit Item(const Chains& chains) {
    const auto [line, unit] = chains.units.divide(uint64_t{blockIdx.x} * kThreads + threadIdx.x);
    const auto [quotient, remainder] = chains.groups.divide(line);
    row = quotient, column = unit * Mover::kCount, group = remainder;
  }
};

// A mover says what a thread moves at once, its `Unit`. It loads what it needs when it is made, and
// `ready()` then gives the function that the chunk's units pass through.
template <class Element_, class Unit_>
struct Unchanged {
  using Element = Element_;
  using Unit = Unit_;
  static constexpr int kCount = sizeof(Unit) / sizeof(Element);

  __device__ __forceinline__ Unchanged(const InputSnake&, int64_t) {}
  __device__ __forceinline__ std::identity ready() const { return {}; }
};

template <class T, class Unit>
struct ThroughSnake : Unchanged<T, Unit> {
  using Unchanged<T, Unit>::kCount;

  Vector<float, kCount> alpha, beta;
  bool log_scale;

  __device__ __forceinline__ ThroughSnake(const InputSnake& snake, int64_t column)
      : Unchanged<T, Unit>(snake, column),
        alpha(alpha.load(snake.alpha + column)),
        beta(beta.load(snake.beta + column)),
        log_scale(snake.log_scale) {}

  __device__ __forceinline__ auto ready() const {
    SnakeCoefficients<float> k[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) k[i] = make_coefficients(alpha[i], beta[i], log_scale);
    return [k](Unit unit) {
      const auto f = [&](int i, float x) {
        return SnakeActivation<Pass::kForward, T, float>{k[i]}(x, 0);
      };
      if constexpr (kCount == 1) {
        return T(f(0, float(unit)));
      } else {
        float values[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = f(i, bit_cast<Packed<T>>(unit).at(i));
        return bit_cast<Unit>(Packed<T>::of(values));
      }
    };
  }
};

// A thread's unit of that row's first step.
template <class Mover>
__device__ __forceinline__ auto* first_unit(const Matrix& matrix, int64_t row,
                                            const Item<Mover>& item) {
  return reinterpret_cast<typename Mover::Unit*>(
      matrix.at<typename Mover::Element>(row, 0, item.column));
}

// A thread has kChains adjacent chains, and loads kLength steps of each at once.
template <class Mover, int kChains, int kLength>
__global__ void __launch_bounds__(kThreads)
    join_history_kernel(const __grid_constant__ JoinArgs args, const Chains chains) {
  using Unit = typename Mover::Unit;
  const Slot& slot = args.slot;
  const Item<Mover> item(chains);
  if (item.row >= slot.rows) return;
  const Bounds bounds = slot.bounds(item.row);
  const Lease lease = slot.lease(item.row);
  const Mover mover(args.snake, item.column);
  const int64_t pitch = chains.units.value();
  Unit* const state = first_unit(slot.state, lease.row, item);
  Unit* const window = first_unit(args.window, item.row, item);
  const Unit* const chunk = first_unit(args.chunk, item.row, item) - slot.kept * pitch;
  const auto load = [&](int step) { return (step < slot.kept ? state : chunk)[step * pitch]; };

  const int groups = chains.groups.value();
  const int advance = chains.saves ? lease.advance : 0, chained = advance ? slot.kept + advance : 0;
  // In place, only the first chains have steps that come from the state or go to it.
  const int count = args.is_in_place ? min(advance, slot.kept) : advance;
#pragma unroll 1
  for (int first = item.group * kChains; first < count; first += groups * kChains) {
#pragma unroll 1
    for (int64_t start = first; start < chained; start += int64_t{kLength} * advance) {
      const auto for_each_step = [&](auto f) {
#pragma unroll
        for (int i = 0; i < kChains * kLength; ++i) {
          const unsigned step = unsigned(start) + i % kChains + unsigned(i / kChains) * advance;
          if (first + i % kChains < advance && step < chained) f(i, int(step));
        }
      };
      Unit units[kChains * kLength];
      for_each_step([&](int i, int step) { units[i] = load(step); });
      const auto activate = mover.ready();
      for_each_step([&](int i, int step) {
        const bool is_new = step >= slot.kept, is_inside = bounds.has(step);
        const Unit unit = !is_inside ? Unit{} : is_new ? activate(units[i]) : units[i];
        if (!(args.is_in_place && is_new && is_inside)) window[step * pitch] = unit;
        if (step >= advance) state[(step - advance) * pitch] = unit;
      });
    }
  }

  // This thread's share of those steps, none of which goes to the state.
  const auto fill = [&](int begin, int end) {
#pragma unroll 1
    for (int step = begin + item.group; step < end; step += groups) {
      const Unit unit = bounds.has(step) ? load(step) : Unit{};
      window[step * pitch] = bounds.has(step) && step >= slot.kept ? mover.ready()(unit) : unit;
    }
  };
  fill(chained, args.is_in_place ? slot.kept : slot.window());
  if (!args.is_in_place) return;
  fill(slot.kept, min(bounds.begin, slot.window()));
  fill(min(max(bounds.end, slot.kept), slot.window()), slot.window());
}

// Each kept step is a group.
template <class Mover>
__global__ void __launch_bounds__(kThreads)
    save_history_kernel(const __grid_constant__ JoinArgs args, const Chains chains) {
  const Item<Mover> item(chains);
  if (item.row >= args.slot.rows) return;
  const Lease lease = args.slot.lease(item.row);
  if (!lease.advance) return;
  const int64_t pitch = chains.units.value();
  first_unit(args.slot.state, lease.row, item)[item.group * pitch] =
      first_unit(args.window, item.row, item)[(lease.advance + item.group) * pitch];
}

template <class Mover>
void launch_chains(Executor stream, const JoinArgs& args) {
  const Slot& slot = args.slot;
  const bool saves = slot.window() <= kLongestChain * int64_t{slot.advance};
  const int spacing = saves ? slot.advance : slot.window();
  const int clearing = std::max(kLeastClearing, slot.window() / kMostCleared);
  const int count = std::min(spacing, args.is_in_place ? std::max(slot.kept, clearing) : spacing);
  const int64_t units = args.width / Mover::kCount;
  const auto run = [&](auto kernel, int groups) {
    const Chains chains{Divisor<uint64_t>(units), Divisor<uint64_t>(groups), saves};
    launch(kernel, {ceil_div(slot.rows * groups * units, kThreads), kThreads}, stream, args,
           chains);
  };
  if (slot.window() > 2 * spacing) {
    run(join_history_kernel<Mover, 1, kLongestChain>, count);
  } else if (!saves || slot.rows * count * units < kManyUnits) {
    run(join_history_kernel<Mover, 1, 2>, count);
  } else {
    run(join_history_kernel<Mover, 4, 2>, ceil_div(count, 4));
  }
  if (!saves && slot.kept) run(save_history_kernel<Mover>, slot.kept);
}

}  // namespace

void join_history(Executor stream, const JoinArgs& args) {
  const int bytes = size_of(args.dtype);
  const Matrix& state = args.slot.state;
  const bool is_aligned = widest_unit(args.width * bytes, state.batch_stride * bytes, state.data,
                                      args.chunk.data, args.snake.alpha, args.snake.beta) == 16;
  const auto run = [&]<template <class, class> class Mover, class Element>() {
    is_aligned ? launch_chains<Mover<Element, uint4>>(stream, args)
               : launch_chains<Mover<Element, Element>>(stream, args);
  };
  if (args.snake.alpha) {
    dispatch_float(args.dtype, [&]<class T>() { run.template operator()<ThroughSnake, T>(); });
  } else {
    dispatch_bits(bytes, [&]<class Bits>() { run.template operator()<Unchanged, Bits>(); });
  }
}

}  // namespace jaxkern
