// A residual unit in one kernel: a convolution, an activation, a convolution of one tap, and the
// residual.
//
// The first convolution is pipeline.cuh's, on a tile that has all of its outputs. A consumer
// activates those sums where they lie, and rounds them. They are then laid out as a product's left
// operand, so the middle signal never leaves the registers. The second product gives a box of 64
// outputs at a time. Tensor cores bound a wide unit, and instruction issue a narrow one.
//
// Where it is narrow, all that follows the first product takes half as long as that does. So each
// consumer then has tiles of its own, and they take turns at the first product.
#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/pipeline.cuh"
#include "ops/conv/sm90/unit_plan.h"

namespace jaxkern::sm90 {
namespace {

constexpr int kMiddle = ResidualUnitArgs::kMostMiddleChannels;

struct Parameters : Pipeline {
  CUtensorMap second_weights, residual, y;
  Prologue middle;
  Epilogue first_out, out;
};

// They follow the stagings, and any resident weights of the second layer follow them. Past the last
// channel, they hold zeros.
struct alignas(1024) Tables {
  float first_bias[kMiddle], second_bias[kUnitOutputs];
  float2 snake[kMiddle];  // alpha, and the inverse of beta
  LoadBarrier residual[kConsumers * kWarpgroupWarps][kUnitStagings];
  RingBarriers<kMostWeightStages> second_weights;
};
static_assert(sizeof(Tables) == kUnitTableBytes);

template <class Tile>
constexpr int kActivators = count_activators({Tile::kBoxes, Tile::kColumns});

template <class Tile>
constexpr bool kTakesTurns = takes_turns({Tile::kBoxes, Tile::kColumns});

template <class Tile>
__device__ __forceinline__ WeightRing resident_ring(const Parameters& p, Tables& tables) {
  return {reinterpret_cast<char*>(&tables + 1), tables.second_weights, ceil_div(int(p.out.n), kBox),
          Tile::kColumns * kLineBytes};
}

// A stage is a box of outputs, with a line for each channel of the middle signal.
template <class Tile, class Ring>
__device__ __forceinline__ void load_second_weights(const Parameters& p, Ring&& ring) {
#pragma unroll 1
  for (int column = 0; column < p.out.n; column += kBox, ring.advance()) {
    tma_load(p.second_weights, ring.reserve(Tile::kColumns * kLineBytes), &ring.stage(),
             {column, 0, 0});
  }
}

// For all the consumers' threads. If they take turns, this loads the second layer's weights too.
template <class T, class Tile>
__device__ __forceinline__ void fill_tables(const Parameters& p, Tables& tables) {
  constexpr int kFilling = kConsumers * kWarpgroup, kTablesBarrier = 4;
  const int thread = threadIdx.x - kWarpgroup;
  if (thread < kMiddle) {
    tables.first_bias[thread] = bias_at<T>(p.first_out, thread);
    SnakeCoefficients<float> k{};
    if (p.middle.snake.alpha && thread < p.first_out.n) k = p.middle.snake.coefficients(thread);
    tables.snake[thread] = {k.alpha, k.inverse_beta};
  }
#pragma unroll
  for (int column = thread; column < kUnitOutputs; column += kFilling) {
    tables.second_bias[column] = bias_at<T>(p.out, column);
  }
  if (thread == 0) {
    for (auto& of_warp : tables.residual) {
      for (LoadBarrier& landed : of_warp) landed.init(1);
    }
    cutlass::arch::fence_barrier_init();
  }
  if (kTakesTurns<Tile> && thread == kFilling - 1) {
    const int stages = ceil_div(int(p.out.n), kBox);
    tables.second_weights.init(1, stages);
    load_second_weights<Tile>(p, resident_ring<Tile>(p, tables));
  }
  __syncwarp();
  cutlass::arch::NamedBarrier::sync(kFilling, kTablesBarrier);
}

template <int kBoxes, int kCount>
__device__ __forceinline__ void start_from_bias(float (&sums)[kBoxes][kCount], const float* bias) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float2 pair = reinterpret_cast<const float2*>(bias)[i + threadIdx.x % 4];
#pragma unroll
    for (auto& box : sums) box[i] = box[i + 2] = pair.x, box[i + 1] = box[i + 3] = pair.y;
  }
}

// Whether this thread's row h of that box is within the length. `row` is the warp's first.
__device__ __forceinline__ bool is_kept(int row, int box, int h, int length) {
  return row + box * kBox + int(threadIdx.x % kWarp / 4) + 8 * h < length;
}

// A warp's rows of the middle signal, as the operands of the second product's slices.
template <class T, class Tile>
struct MiddleSignal {
  static constexpr int kSlices = Tile::kColumns / 16;

  uint32_t slices[Tile::kBoxes][kSlices][4];

  // The widest tile's sums leave no registers for the first box's operands. Those wait in the
  // warp's stagings, until the sums are gone.
  static constexpr bool kParks = Tile::kBoxes * Tile::kColumns / 2 >= 192;

  template <bool kIsSnake>
  __device__ __forceinline__ void activate(const float (&sums)[Tile::kBoxes][8 * kSlices],
                                           const Tables& tables, Staging* stagings) {
    uint4* const parked = reinterpret_cast<uint4*>(stagings) + threadIdx.x % kWarp;
    if (kParks) cute::tma_store_wait<0>();
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (kParks && slice == 0) __syncwarp();  // or the compiler keeps the tables, and spills
        activate_slice<kIsSnake>(sums[box] + 8 * slice, tables, 16 * slice, slices[box][slice]);
        if (kParks && box == 0) parked[slice * kWarp] = bit_cast<uint4>(slices[0][slice]);
      }
    }
    if constexpr (kParks) {
      __syncwarp();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint4 back = parked[slice * kWarp];
        memcpy(slices[0][slice], &back, sizeof(back));
      }
      Staging::release();
    }
  }

  __device__ __forceinline__ void clear_after(int row, int length) {
#pragma unroll
    for (int i = 0; i < Tile::kBoxes * kSlices * 4; ++i) {
      const int box = i / (kSlices * 4);
      if (!is_kept(row, box, i % 2, length)) slices[box][i / 4 % kSlices][i % 4] = 0;
    }
  }

 private:
  // A thread's 8 sums in the 16 columns from that one on.
  template <bool kIsSnake>
  __device__ __forceinline__ static void activate_slice(const float* sums, const Tables& tables,
                                                        int column, uint32_t (&operand)[4]) {
    const auto f = [](float x, SnakeCoefficients<float> k) {
      return kIsSnake ? k.value(x, __sinf(k.alpha * x)) : Elu{}(x).value;
    };
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const int pair = column / 2 + 4 * octet + threadIdx.x % 4;
      const auto snakes = reinterpret_cast<const float4*>(tables.snake)[pair];
      const auto bias = reinterpret_cast<const float2*>(tables.first_bias)[pair];
#pragma unroll
      for (int i = 2 * octet; i < 2 * octet + 2; ++i) {
        operand[i] = Element<T>::pack(f(sums[2 * i] + bias.x, {snakes.x, snakes.y}),
                                      f(sums[2 * i + 1] + bias.y, {snakes.z, snakes.w}));
      }
    }
  }
};

// Takes a warp's rows of y, a box at a time: down the tile, and then across. Each box's residual
// lands in a staging, and the result replaces it there.
template <class T, int kBoxesDown>
class ResidualStore {
 public:
  __device__ __forceinline__ ResidualStore(const Parameters& p, Staging* stagings,
                                           LoadBarrier* landed)
      : p_(p), stagings_(stagings), landed_(landed) {}

  // As early as the stagings are free. `row` is the warp's first.
  __device__ __forceinline__ void begin(int entry, int row) {
    entry_ = entry, row_ = row;
    for (int box = 0; box < kAhead; ++box) request(box, (index_ + box) % kUnitStagings);
  }

  template <int kCount>
  __device__ __forceinline__ void finish(float (&sums)[kCount], int box, int column) {
    Staging& staging = stagings_[index_];
    landed_[index_].wait(phase_);
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) staging.combine_sixteen<T>(i, sums + 8 * i, std::plus{});
    if (p_.out.rescales()) {
      const int length = p_.out.length_of(entry_);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[i] = is_kept(row_, box, i / 2 % 2, length) ? sums[i] * p_.out.scale : 0;
      }
    }
    staging.send<kUnitStagings>(p_.y, {column, row_ + box * kBox, entry_}, [&](int i) {
      return 2 * i < kCount ? Element<T>::pack(sums[2 * i], sums[2 * i + 1]) : 0;
    });
    request(column / kBox * kBoxesDown + box + kAhead, (index_ + kAhead) % kUnitStagings);
    if (++index_ == kUnitStagings) index_ = 0, phase_ ^= 1;
  }

 private:
  static constexpr int kAhead = kUnitStagings - 1;

  // The residual of the tile's box number `box`, if it has so many. Only the latest store may still
  // be reading a staging.
  __device__ __forceinline__ void request(int box, int index) const {
    const int column = box / kBoxesDown * kBox;
    if (column < p_.out.n && threadIdx.x % kWarp == 0) {
      cute::tma_store_wait<1>();
      landed_[index].arrive_and_expect_tx(sizeof(Staging));
      tma_load(p_.residual, landed_[index], &stagings_[index],
               {column, row_ + box % kBoxesDown * kBox, entry_});
    }
    __syncwarp();
  }

  const Parameters& p_;
  Staging* const stagings_;
  LoadBarrier* const landed_;
  int entry_, row_;
  unsigned index_ = 0, phase_ = 0;
};

// The second layer, for kColumns outputs from that one on. Each box is stored while the products of
// those below it run.
template <class T, class Tile, int kColumns>
__device__ __forceinline__ void multiply_outputs(const MiddleSignal<T, Tile>& middle,
                                                 const Tables& tables, int column,
                                                 WeightRing& weights,
                                                 ResidualStore<T, Tile::kBoxes>& store) {
  float sums[Tile::kBoxes][kColumns / 2];
  start_from_bias(sums, tables.second_bias + column);
  const auto b = Descriptor<Major::MN>(weights.stages) + weights.acquire();
  fence(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box) {
#pragma unroll
    for (int i = 0; i < middle.kSlices; ++i) wgmma<T>(sums[box], middle.slices[box][i], b.slice(i));
    cute::warpgroup_commit_batch();
  }
  weights.advance();
  const auto finish = [&]<int kIndex>() {
    cute::warpgroup_wait<Tile::kBoxes - 1 - kIndex>();
    fence(sums[kIndex]);
    if (kIndex == Tile::kBoxes - 1 && !kTakesTurns<Tile>) weights.release_previous();
    store.finish(sums[kIndex], kIndex, column);
  };
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    (finish.template operator()<kIndices>(), ...);
  }(std::make_integer_sequence<int, Tile::kBoxes>{});
}

template <class T, class Tile, bool kIsSnake>
__device__ __forceinline__ void consume(const Parameters& p, Header& header, int consumer,
                                        int warp) {
  using Middle = MiddleSignal<T, Tile>;
  SignalRing signal = signal_ring(p, header);
  WeightRing weights = weight_ring(p, header);
  auto* const stagings = reinterpret_cast<Staging*>(weights.stages + p.plan.weights.bytes());
  auto& tables =
      *reinterpret_cast<Tables*>(stagings + kConsumers * kWarpgroupWarps * kUnitStagings);
  fill_tables<T, Tile>(p, tables);
  Staging* const own_stagings = stagings + warp * kUnitStagings;
  ResidualStore<T, Tile::kBoxes> store(p, own_stagings, tables.residual[warp]);
  constexpr bool kTurns = kTakesTurns<Tile>;
  const int own_part = kTurns ? 0 : consumer, stride = gridDim.x * (kTurns ? kConsumers : 1);
  const int chunks = ceil_div(p.inputs, kLineElements<T>);
  const auto skip_tile = [&] {
    signal.skip(chunks);
    if (!p.plan.resident) weights.skip(chunks * p.plan.taps.count);
  };
  if (kTurns && consumer == 1) skip_tile();
  for (int index = blockIdx.x + kTurns * consumer * gridDim.x; index < p.schedule.count();
       index += stride) {
    const Position tile = p.schedule.at(index);
    const int row = tile.row + own_part * Tile::kBoxes * kBox + warp % kWarpgroupWarps * kWarpRows;
    if (!Middle::kParks) store.begin(tile.entry, row);
    float sums[Tile::kBoxes][Tile::kColumns / 2] = {};
    if (kTurns && index >= gridDim.x) PingPong::wait(consumer);
    multiply_tile<T, Major::MN>(p, sums, own_part, /*turn=*/0, signal, weights, header, [&] {
      if (kTurns && index + gridDim.x < p.schedule.count()) PingPong::hand_over(consumer);
    });
    if (kTurns) skip_tile();

    Middle middle;
    middle.template activate<kIsSnake>(sums, tables, own_stagings);
    if (Middle::kParks) store.begin(tile.entry, row);
    if (p.middle.lengths) middle.clear_after(row, p.middle.lengths[tile.entry]);
    WeightRing resident = resident_ring<Tile>(p, tables);
    WeightRing& second = kTurns ? resident : weights;
    int column = 0;
#pragma unroll 1
    for (; column + kBox / 2 < p.out.n; column += kBox) {
      multiply_outputs<T, Tile, kBox>(middle, tables, column, second, store);
    }
    if (column < p.out.n) {
      multiply_outputs<T, Tile, kBox / 2>(middle, tables, column, second, store);
    }
    __syncwarp();  // so that the compiler keeps the main loop's state in uniform registers
  }
  cute::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

// Both activations are Snakes, or else the middle one is an ELU. One kernel for both would spill.
template <class T, class Tile, bool kIsSnake>
__global__ void __launch_bounds__(count_block_threads(kActivators<Tile>), 1)
    residual_unit_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Header header[];
  const int consumer = consumer_index(), warp = warp_index();
  init_barriers<kActivators<Tile>, kTakesTurns<Tile> ? 1 : kConsumers>(p, *header);
  __syncthreads();

  const auto after_first_weights = [&](WeightRing& ring) {
    if (!kTakesTurns<Tile>) load_second_weights<Tile>(p, ring);
  };
  constexpr int kWarpgroups = count_block_threads(kActivators<Tile>) / kWarpgroup;
  using Registers = RegisterShares<kConsumers, 40, kWarpgroups - kConsumers>;
  if (consumer < 0 || consumer >= kConsumers) {
    Registers::give_as_producer();
    if (warp < kLoaders && cute::elect_one_sync()) {
      warp == 0 ? load_signal<T, true>(p, signal_ring(p, *header), *header, [](auto&&...) {})
                : load_weights<T, Tile>(p, weight_ring(p, *header), after_first_weights);
    }
  } else {
    Registers::take_as_consumer();
    consume<T, Tile, kIsSnake>(p, *header, consumer, warp - kWarpgroupWarps);
  }
  // Last, for the reason that forward.cu gives.
  constexpr auto kPrologues = kIsSnake ? Prologues::kSnake : Prologues::kNamedAndSlopes;
  run_if_activator<T, Tile, kActivators<Tile>, kPrologues>(p, *header, fresh_warp_index());
}

template <class T, class Tile, bool kIsSnake>
void launch_tile(Executor stream, const ResidualUnitArgs& args, const ForwardPlan& plan) {
  const auto& [first, second] = args;
  const Epilogue& out = second.out;
  const auto like_y = [&](const Matrix& matrix) {
    return make_tensor_map<T>(matrix, out.batch, out.m, out.n, kWarpRows);
  };
  const Parameters parameters{Pipeline::make<T>(first, plan),
                              make_weights_map<T>(second, Tile::kColumns),
                              like_y(out.residuals[0]),
                              like_y(out.y),
                              second.in,
                              first.out,
                              out};
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const Grid grid{std::min(parameters.schedule.count(), multiprocessors),
                  count_block_threads(kActivators<Tile>), size_t(plan.shared_bytes())};
  launch(residual_unit_kernel<T, Tile, kIsSnake>, grid, stream, parameters);
}

}  // namespace

void conv1d(Executor stream, const ResidualUnitArgs& args) {
  const ForwardPlan plan = plan_residual_unit(args);
  dispatch_tile<kUnitTiles>(plan.tile, [&]<class Tile>() {
    const auto run = [&]<bool kIsSnake>() {
      if constexpr (kIsSnake || takes_elu({Tile::kBoxes, Tile::kColumns})) {
        (args.first.dtype == DType::kFloat16
             ? launch_tile<Float16, Tile, kIsSnake>
             : launch_tile<BFloat16, Tile, kIsSnake>)(stream, args, plan);
      }
    };
    args.second.in.snake.alpha ? run.template operator()<true>() : run.template operator()<false>();
  });
}

}  // namespace jaxkern::sm90
