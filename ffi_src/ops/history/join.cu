// Puts a signal's history in front of its chunk, and updates that history in place.
//
// The window's step j becomes the history's step j - advance. So a thread takes a chain of steps
// that are `advance` apart: it has read each place in the state before it writes there, and no
// other thread touches that place. It has a few adjacent chains, for 16 bytes of each step. Memory
// bounds a large window, and the launch a small one.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/history/history.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
constexpr int kChains = 4;  // of a thread, for loads in flight
// A chain's steps wait for each other. Past so many, a second launch saves the history instead.
constexpr int kLongestChain = 8;
// In place, a step that is neither kept nor cleared needs no thread. So many share the clearing.
constexpr int kClearingChains = 32;

struct Chains {
  int spacing, launched;  // between the steps of one chain, and how many have a thread
  bool saves;
};

struct Unchanged {
  __device__ __forceinline__ Unchanged(const JoinArgs&, int64_t) {}

  template <class Unit>
  __device__ __forceinline__ void operator()(Unit&) const {}
};

template <class T, int kCount>
struct Snakes {
  SnakeActivation<Pass::kForward, T, float> of[kCount];

  __device__ __forceinline__ Snakes(const JoinArgs& args, int64_t column) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) of[i].k = args.snake.coefficients(column + i);
  }

  __device__ __forceinline__ void operator()(Vector<T, kCount>& unit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) unit[i] = T(of[i](float(unit[i]), 0));
  }
};

// A thread's row, its first column, and which of a row's `groups` of steps it has.
template <int kCount>
struct Item {
  int64_t row, column;
  int group;

  __device__ __forceinline__ Item(const JoinArgs& args, int groups) {
    const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    const uint64_t units = args.width / kCount, line = index / units;
    row = line / groups, group = line - row * groups, column = (index - line * units) * kCount;
  }
};

template <class T, int kCount, class Activate>
__global__ void __launch_bounds__(kThreads) join_history_kernel(JoinArgs args, Chains chains) {
  using Unit = Vector<T, kCount>;
  const Slot& slot = args.slot;
  const int groups = ceil_div(chains.launched, kChains);
  const auto [row, column, group] = Item<kCount>(args, groups);
  if (row >= slot.rows) return;
  const Bounds bounds = slot.bounds(row);
  Activate activate(args, column);

  for (int first = group * kChains; first < chains.spacing; first += groups * kChains) {
    const int count = min(kChains, chains.spacing - first);
    for (int start = first; start < slot.window(); start += chains.spacing) {
      Unit units[kChains] = {};
#pragma unroll
      for (int i = 0, step = start; i < kChains; ++i, ++step) {
        if (i >= count || step >= slot.window()) break;
        units[i] = Unit::load(step < slot.kept ? slot.state.at<T>(row, step, column)
                                               : args.chunk.at<T>(row, step - slot.kept, column));
      }
#pragma unroll
      for (int i = 0, step = start; i < kChains; ++i, ++step) {
        if (i >= count || step >= slot.window()) break;
        if (step >= slot.kept) activate(units[i]);
        if (!bounds.has(step)) units[i] = {};
        if (!args.is_in_place || step < slot.kept || !bounds.has(step))
          units[i].store(args.window.at<T>(row, step, column));
        const int place = step - slot.advance;
        if (chains.saves && 0 <= place && place < slot.kept)
          units[i].store(slot.state.at<T>(row, place, column));
      }
    }
    if (args.is_in_place && bounds.begin <= slot.kept && bounds.end >= slot.window()) return;
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) save_history_kernel(JoinArgs args) {
  const Slot& slot = args.slot;
  const auto [row, column, step] = Item<kCount>(args, slot.kept);
  if (row >= slot.rows) return;
  Vector<T, kCount>::load(args.window.at<T>(row, slot.advance + step, column))
      .store(slot.state.at<T>(row, step, column));
}

template <class T, int kCount, class Activate>
void launch_chains(Executor stream, const JoinArgs& args) {
  const Slot& slot = args.slot;
  const bool saves = slot.window() <= kLongestChain * int64_t{slot.advance};
  const int spacing = saves ? slot.advance : slot.window();
  const int needed = args.is_in_place ? std::max(slot.kept, kClearingChains) : spacing;
  const Chains chains{spacing, std::min(spacing, needed), saves};
  const auto grid = [&](int groups) {
    return Grid{ceil_div(slot.rows * groups * (args.width / kCount), kThreads), kThreads};
  };
  launch(join_history_kernel<T, kCount, Activate>, grid(ceil_div(chains.launched, kChains)), stream,
         args, chains);
  if (!saves) launch(save_history_kernel<T, kCount>, grid(slot.kept), stream, args);
}

}  // namespace

void join_history(Executor stream, const JoinArgs& args) {
  const int bytes = size_of(args.dtype);
  const Matrix& state = args.slot.state;
  const bool is_aligned = widest_unit(args.width * bytes, state.batch_stride * bytes, state.data,
                                      args.chunk.data, args.window.data) == 16;
  const auto run = [&]<class T, bool kHasSnake>() {
    const auto with = [&]<int kCount>() {
      using Activate = std::conditional_t<kHasSnake, Snakes<T, kCount>, Unchanged>;
      launch_chains<T, kCount, Activate>(stream, args);
    };
    is_aligned ? with.template operator()<16 / sizeof(T)>() : with.template operator()<1>();
  };
  if (args.snake.alpha) {
    dispatch_float(args.dtype, [&]<class T>() { run.template operator()<T, true>(); });
  } else {
    dispatch_bits(bytes, [&]<class T>() { run.template operator()<T, false>(); });
  }
}

}  // namespace jaxkern
