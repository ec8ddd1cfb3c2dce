// Sliding-window attention for a few new steps, on a ring of keys and values that it updates in
// place.
//
// A block has one head of one row's keys. Its threads form teams, each wide enough to load a key
// in one instruction. A team takes every so many steps of the window, and keeps a running softmax
// of its own for a few queries. The teams' results are added in a fixed order. Reading the ring
// bounds it, as long as a head has few queries: it uses no tensor cores.
#include <bit>
#include <cfloat>
#include <numbers>

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/attention/attention.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 4;  // steps that a team loads before it uses the first

// The softmax's weights are 2^(score - largest), and `total` is their sum.
template <int kCount>
struct RunningSoftmax {
  float largest = -FLT_MAX, total = 0;
  float sums[kCount] = {};  // of the weighted values, for one thread's part of a head

  __device__ __forceinline__ void add(const float (&scores)[kInFlight],
                                      const float (&values)[kInFlight][kCount]) {
    const float before = largest;
#pragma unroll
    for (float score : scores) largest = fmaxf(largest, score);
    const float decay = exp2f(before - largest);
    total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const float weight = exp2f(scores[n] - largest);
      total += weight;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = mad(weight, values[n][i], sums[i]);
    }
  }
};

template <class T>
struct Head {
  using Unit = Vector<T>;
  using Softmax = RunningSoftmax<Unit::kSize>;

  const RingAttentionArgs& args;
  int64_t row;
  int head, sharing;  // of the keys, and how many heads of queries it has
  int oldest;
  int lanes, team, lane;  // a team's threads, and this thread's place

  __device__ __forceinline__ Head(const RingAttentionArgs& args, int lanes)
      : args(args),
        row(blockIdx.x / args.key_heads),
        head(blockIdx.x % args.key_heads),
        sharing(args.heads / args.key_heads),
        oldest(args.slot.read_clock(row, 2)),
        lanes(lanes),
        team(threadIdx.x / lanes),
        lane(threadIdx.x % lanes) {}

  __device__ __forceinline__ int teams() const { return kThreads / lanes; }
  __device__ __forceinline__ int column() const { return lane * Unit::kSize; }
  __device__ __forceinline__ bool has_column() const { return column() < args.depth; }

  // Queries count by step, and then by head.
  __device__ __forceinline__ T* query(const Matrix& matrix, int index) const {
    return matrix.at<T>(row, index / sharing, (head * sharing + index % sharing) * args.depth);
  }

  // `kind` is 0 for a key, and 1 for a value.
  __device__ __forceinline__ T* in_ring(int step, int kind) const {
    return args.slot.state.at<T>(row, args.place(oldest, step),
                                 (kind * args.key_heads + head) * args.depth + column());
  }
  __device__ __forceinline__ T* in_chunk(int step, int kind) const {
    return (kind ? args.v : args.k).template at<T>(row, step, head * args.depth + column());
  }
  __device__ __forceinline__ Unit load(int step, int kind) const {
    const int kept = args.slot.kept;
    return Unit::load(step < kept ? in_ring(step, kind) : in_chunk(step - kept, kind));
  }

  // This team's part, for `count` queries from `first` on.
  template <int kQueries>
  __device__ __forceinline__ void attend(int first, int count, Softmax (&softmax)[kQueries]) const {
    float queries[kQueries][Unit::kSize];
    int starts[kQueries];  // of the steps that each sees
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const int index = first + min(q, count - 1);
      const Unit unit = has_column() ? Unit::load(query(args.q, index) + column()) : Unit{};
#pragma unroll
      for (int i = 0; i < Unit::kSize; ++i)
        queries[q][i] = float(unit[i]) * (args.scale * std::numbers::log2e_v<float>);
      starts[q] = index / sharing;
    }
    const Bounds bounds = args.slot.bounds(row);
    const int end = min(starts[kQueries - 1] + args.slot.kept + 1, bounds.end);
#pragma unroll 1
    for (int start = max(starts[0], bounds.begin); start < end; start += kInFlight * teams()) {
      Unit loaded[kInFlight][2] = {};
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int step = start + n * teams() + team;
        if (step < end && has_column()) loaded[n][0] = load(step, 0), loaded[n][1] = load(step, 1);
      }
      float scores[kQueries][kInFlight] = {}, values[kInFlight][Unit::kSize];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
#pragma unroll
        for (int i = 0; i < Unit::kSize; ++i) {
          values[n][i] = float(loaded[n][1][i]);
#pragma unroll
          for (int q = 0; q < kQueries; ++q)
            scores[q][n] = mad(queries[q][i], float(loaded[n][0][i]), scores[q][n]);
        }
      }
#pragma unroll 1
      for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
        for (int i = 0; i < kQueries * kInFlight; ++i) {
          float& score = scores[i / kInFlight][i % kInFlight];
          score += __shfl_xor_sync(kWholeWarp, score, bit);
        }
      }
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const int step = start + n * teams() + team;
          if (step >= end || unsigned(step - starts[q]) > args.slot.kept) scores[q][n] = -INFINITY;
        }
        softmax[q].add(scores[q], values);
      }
    }
  }

  // A query that sees no step, as after its stream's end, gives zeros.
  template <int kQueries>
  __device__ __forceinline__ void store(int first, int count,
                                        const Softmax (&parts)[kQueries][kThreads]) const {
    for (int index = threadIdx.x; index < count * args.depth; index += kThreads) {
      const int q = index / args.depth, element = index % args.depth;
      const Softmax* const own = parts[q] + element / Unit::kSize;
      float largest = -FLT_MAX, total = 0, sum = 0;
      for (int at = 0; at < kThreads; at += lanes) largest = fmaxf(largest, own[at].largest);
#pragma unroll 4
      for (int at = 0; at < kThreads; at += lanes) {
        const float decay = exp2f(own[at].largest - largest);
        total = mad(decay, own[at].total, total);
        sum = mad(decay, own[at].sums[element % Unit::kSize], sum);
      }
      query(args.y, first + q)[element] = T(total == 0 ? 0 : __fdividef(sum, total));
    }
  }

  // The chunk's steps take the places of the oldest.
  __device__ __forceinline__ void update_ring() const {
    const Slot& slot = args.slot;
    for (int step = max(slot.advance - slot.kept, 0) + team; step < slot.advance && has_column();
         step += teams()) {
      const Unit key = Unit::load(in_chunk(step, 0)), value = Unit::load(in_chunk(step, 1));
      key.store(in_ring(step, 0)), value.store(in_ring(step, 1));
    }
  }
};

template <class T, int kQueries>
__global__ void __launch_bounds__(kThreads)
    ring_attention_kernel(const __grid_constant__ RingAttentionArgs args, int lanes) {
  using Parts = typename Head<T>::Softmax[kQueries][kThreads];
  __shared__ float storage[sizeof(Parts) / sizeof(float)];
  Parts& parts = reinterpret_cast<Parts&>(storage);
  const Head<T> head(args, lanes);
  const int queries = args.slot.steps * head.sharing;
#pragma unroll 1
  for (int first = 0; first < queries; first += kQueries) {
    const int count = min(kQueries, queries - first);
    typename Head<T>::Softmax softmax[kQueries];
    head.attend(first, count, softmax);
    if (first > 0) __syncthreads();  // the parts of the queries before have been read
#pragma unroll
    for (int q = 0; q < kQueries; ++q) parts[q][threadIdx.x] = softmax[q];
    __syncthreads();
    head.store(first, count, parts);
  }
  head.update_ring();
}

}  // namespace

void ring_attention(Executor stream, const RingAttentionArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    const int queries = args.slot.steps * (args.heads / args.key_heads);
    const auto kernel = queries == 1   ? ring_attention_kernel<T, 1>
                        : queries == 2 ? ring_attention_kernel<T, 2>
                                       : ring_attention_kernel<T, 4>;
    const int lanes = std::bit_ceil(unsigned(args.depth / Vector<T>::kSize));
    launch(kernel, {args.slot.rows * args.key_heads, kThreads}, stream, args, lanes);
  });
}

}  // namespace jaxkern
