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
#include "jaxkern/divisor.h"
#include "ops/attention/attention.h"
#include "ops/history/packed.cuh"

namespace jaxkern {
namespace {

constexpr int kInFlight = 4;  // steps that a team loads before it uses the first
// A warp's start and its share of the last sum cost as much as some 50 steps. So a head has more
// than one only while all still fit the GPU at once.
constexpr int kMostWarps = 8, kEnoughWarps = 2048;

struct Parameters : RingAttentionArgs {
  Divisor<uint32_t> row_heads, sharing;  // the heads of keys in a row, and of queries for each
  int team_bits;                         // a team has 2^team_bits threads
};

// The softmax's weights are 2^(score - largest), and `total` is their sum.
template <class T>
struct RunningSoftmax {
  float largest = -FLT_MAX, total = 0;
  float sums[Packed<T>::kCount] = {};  // of the weighted values, for one thread's part of a head

  __device__ __forceinline__ void add(const float (&scores)[kInFlight],
                                      const Packed<T> (&values)[kInFlight]) {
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
      for (int i = 0; i < Packed<T>::kCount; ++i) sums[i] = mad(weight, values[n].at(i), sums[i]);
    }
  }
};

template <class T, int kQueries>
class Head {
 public:
  using Unit = Packed<T>;
  using Softmax = RunningSoftmax<T>;

  // A team may be wider than a head. Its spare threads repeat the first one's loads.
  __device__ __forceinline__ explicit Head(const Parameters& p)
      : p_(p), team_(threadIdx.x >> p.team_bits), teams_(blockDim.x >> p.team_bits) {
    const auto [row, head] = p.row_heads.divide(blockIdx.x);
    const int column = (threadIdx.x - (team_ << p.team_bits)) * Unit::kCount;
    row_ = row, head_ = head, has_column_ = column < p.depth, column_ = has_column_ ? column : 0;
    bounds_ = p.slot.bounds(row), oldest_ = p.oldest(row);
    const int offset = head * p.depth + column_;
    ring_ = p.slot.state.at<T>(p.slot.lease(row).row, 0, offset);
    k_ = p.k.at<T>(row, 0, offset), v_ = p.v.at<T>(row, 0, offset);
  }

  // This team's part, for `count` queries from `first` on. Those count by step, and then by head.
  __device__ __forceinline__ void attend(int first, int count, Softmax (&softmax)[kQueries]) const {
    Unit queries[kQueries];
    int starts[kQueries];  // of the steps that each sees
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const int index = first + min(q, count - 1);
      queries[q] = Unit::load(of_query(p_.q, index) + column_).or_zeros(has_column_);
      starts[q] = p_.sharing.divide(index).quotient;
    }
    const int kept = p_.slot.kept, end = min(starts[kQueries - 1] + kept + 1, bounds_.end);
#pragma unroll 1
    for (int start = max(starts[0], bounds_.begin); start < end; start += kInFlight * teams_) {
      Unit keys[kInFlight], values[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int step = min(start + n * teams_ + team_, end - 1);
        const int64_t in_chunk = (step - kept) * p_.k.pitch;
        const T* const key = in_ring(p_.place(oldest_, step));
        keys[n] = Unit::load(step < kept ? key : k_ + in_chunk);
        values[n] = Unit::load(step < kept ? key + p_.k.pitch : v_ + in_chunk);
      }
      float scores[kQueries][kInFlight];
      multiply(queries, keys, scores);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          const int step = start + n * teams_ + team_;
          const bool is_seen = step < end && unsigned(step - starts[q]) <= kept;
          scores[q][n] =
              is_seen ? scores[q][n] * (p_.scale * std::numbers::log2e_v<float>) : -INFINITY;
        }
        softmax[q].add(scores[q], values);
      }
    }
  }

  // `parts` has every thread's softmax for that query. One that sees no step gives zeros.
  __device__ __forceinline__ void store(int index, const Softmax* parts) const {
    for (int element = threadIdx.x; element < p_.depth; element += blockDim.x) {
      const auto of_team = [&](int team) -> const Softmax& {
        return parts[(team << p_.team_bits) + element / Unit::kCount];
      };
      float largest = -FLT_MAX, total = 0, sum = 0;
#pragma unroll 4
      for (int team = 0; team < teams_; ++team) largest = fmaxf(largest, of_team(team).largest);
#pragma unroll 4
      for (int team = 0; team < teams_; ++team) {
        const float decay = exp2f(of_team(team).largest - largest);
        total = mad(decay, of_team(team).total, total);
        sum = mad(decay, of_team(team).sums[element % Unit::kCount], sum);
      }
      of_query(p_.y, index)[element] = T(total == 0 ? 0 : __fdividef(sum, total));
    }
  }

  // The chunk's steps take the places of the oldest.
  __device__ __forceinline__ void update_ring() const {
    const int kept = p_.slot.kept, advance = p_.slot.lease(row_).advance;
#pragma unroll 1
    for (int step = max(advance - kept, 0) + team_; step < advance && has_column_; step += teams_) {
      const Unit key = Unit::load(k_ + step * p_.k.pitch),
                 value = Unit::load(v_ + step * p_.k.pitch);
      T* const to = in_ring(p_.place(oldest_, step % kept));
      key.store(to), value.store(to + p_.k.pitch);
    }
  }

 private:
  __device__ __forceinline__ T* in_ring(int place) const {
    return ring_ + place * p_.slot.state.pitch;
  }

  __device__ __forceinline__ T* of_query(const Matrix& matrix, int index) const {
    const auto [step, head] = p_.sharing.divide(index);
    return matrix.at<T>(row_, step, int64_t{head_ * p_.sharing.value() + head} * p_.depth);
  }

  // Every thread of a team gets the whole of each product.
  __device__ __forceinline__ void multiply(const Unit (&queries)[kQueries],
                                           const Unit (&keys)[kInFlight],
                                           float (&scores)[kQueries][kInFlight]) const {
    const auto for_each_score = [&](auto f) {
#pragma unroll
      for (int i = 0; i < kQueries * kInFlight; ++i) f(i % kQueries, i / kQueries);
    };
    for_each_score([&](int q, int n) {
      scores[q][n] = 0;
#pragma unroll
      for (int i = 0; i < Unit::kCount; ++i)
        scores[q][n] = mad(queries[q].at(i), keys[n].at(i), scores[q][n]);
    });
#pragma unroll 1
    for (int bit = 0; bit < p_.team_bits; ++bit) {
      for_each_score([&](int q, int n) {
        scores[q][n] += __shfl_xor_sync(kWholeWarp, scores[q][n], 1 << bit);
      });
    }
  }

  const Parameters& p_;
  const int team_, teams_;
  int row_, head_, column_, oldest_;
  bool has_column_;
  Bounds bounds_;
  T* ring_;  // this thread's part of the first place's key
  const T *k_, *v_;
};

// Its bounds allow the registers that keep all of a round's loads in flight.
template <class T, int kQueries>
__global__ void __launch_bounds__(kMostWarps* kWarp, kQueries < 4 ? 2 : 1)
    ring_attention_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ float storage[];
  auto* const parts = reinterpret_cast<RunningSoftmax<T>*>(storage);  // by query, then by thread
  const Head<T, kQueries> head(p);
  const int queries = p.slot.steps * p.sharing.value();
#pragma unroll 1
  for (int first = 0; first < queries; first += kQueries) {
    const int count = min(kQueries, queries - first);
    RunningSoftmax<T> softmax[kQueries];
    head.attend(first, count, softmax);
    if (first > 0) __syncthreads();  // the parts of the queries before have been read
#pragma unroll
    for (int q = 0; q < kQueries; ++q) parts[q * blockDim.x + threadIdx.x] = softmax[q];
    __syncthreads();
#pragma unroll 1
    for (int q = 0; q < count; ++q) head.store(first + q, parts + q * blockDim.x);
  }
  head.update_ring();
}

template <class T, int kQueries>
void launch_heads(Executor stream, const RingAttentionArgs& args) {
  const int team_bits = std::bit_width(unsigned(args.depth / Packed<T>::kCount - 1));
  const int64_t blocks = args.slot.rows * args.key_heads;
  const int64_t rounds = ceil_div(args.slot.kept + 1, kInFlight * kWarp >> team_bits);
  const int warps =
      clamp(std::min(kEnoughWarps / std::max<int64_t>(blocks, 1), rounds), 1, kMostWarps);
  const Parameters parameters{args, Divisor<uint32_t>(args.key_heads),
                              Divisor<uint32_t>(args.heads / args.key_heads), team_bits};
  const size_t shared_bytes = kQueries * warps * kWarp * sizeof(RunningSoftmax<T>);
  launch(ring_attention_kernel<T, kQueries>, {blocks, warps * kWarp, shared_bytes}, stream,
         parameters);
}

}  // namespace

void ring_attention(Executor stream, const RingAttentionArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    const int queries = args.slot.steps * (args.heads / args.key_heads);
    const auto run = queries == 1   ? launch_heads<T, 1>
                     : queries == 2 ? launch_heads<T, 2>
                                    : launch_heads<T, 4>;
    run(stream, args);
  });
}

}  // namespace jaxkern
