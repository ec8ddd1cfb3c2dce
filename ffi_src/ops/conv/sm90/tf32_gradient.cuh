// The float32 products of the weights' gradient.
//
// Tensor cores read TF32 from shared memory only along the sum. That is time, and both signals have
// their channels contiguous. So consumers load the signal into registers, where any layout will do,
// and the producer's spare warps transpose the cotangent in place.
//
// Neither meets a bank conflict, at the price of two shuffled orders:
//
//   a slice's 8 steps     0, 2, 4, 6, 1, 3, 5, 7
//   a warp's 16 inputs    0, 2, ..., 14, 1, 3, ..., 15
//
// Shared memory's bandwidth bounds the speed, at about three quarters of the tensor cores' own.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "ops/conv/sm90/gradient_sums.cuh"
#include "sm90/pair.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {

// The cotangent lands in patches of 16 steps by a line of outputs, across the tile and then down.
// Transposed, a patch has squares of 8 outputs by 4 steps: along time, and then across.
inline constexpr int kPatchBytes = kSliceLines * kLineBytes, kSquareBytes = 8 * kChunkBytes;

// One warp's share of the patches. A lane takes one output. It also sums the bias's gradient,
// before the cotangent is rounded.
template <class Tile>
struct CotangentTransposer {
  static constexpr int kAcross = Tile::kColumns / kLineElements<float>;

  GradientHeader& header;
  int warp;  // among the spare ones

  __device__ __forceinline__ void clear_bias(int lines) const {
    for_each_patch(lines, [&](int patch) { header.bias_totals[patch][lane()] = 0; });
  }

  // ldmatrix gives a lane one word from each of four lines, which is just what it must store.
  __device__ __forceinline__ void transpose(char* stage, int lines, bool sums_bias) const {
    const int step = lane() / 8 * 2, from = step * kLineBytes + (lane() % 8 ^ step) * kChunkBytes;
    const int to = lane() / 8 * 4 * kSquareBytes + lane() % 8 * kChunkBytes;
    for_each_patch(lines, [&](int patch) {
      char* const start = stage + patch * kPatchBytes;
      uint32_t steps[4][4];  // by square
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = (i / 2 * 8 + i % 2) * kLineBytes + (from ^ i % 2 * kChunkBytes);
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t*>(start + offset),
                                      steps[i][0], steps[i][1], steps[i][2], steps[i][3]);
      }
      __syncwarp();
      if (sums_bias) {
        float total = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) total += bit_cast<float>(steps[i / 4][i % 4]);
        header.bias_totals[patch][lane()] += total;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto at = [&](int j) { return round_to_tf32(bit_cast<float>(steps[i][j])); };
        *reinterpret_cast<float4*>(start + i * kSquareBytes + to) = {at(0), at(1), at(2), at(3)};
      }
    });
  }

  // To where a consumer would have put the first row of the bias's slot, for part `index`.
  __device__ __forceinline__ void store_bias(const GradientParameters& p, int index) const {
    const Part<Tile> part(p.plan, index);
    const int slot = p.plan.slots - part.first_slot;
    float* const partial_sums = part.partial_sums(p, index);
    float* const bias = p.bias + p.plan.taps.y_phase(part.turn) * p.outputs + part.column;
    sync();
#pragma unroll 1
    for (int output = warp * kWarp + lane(); output < min(Tile::kColumns, p.outputs - part.column);
         output += kGradientActivators * kWarp) {
      float total = 0;
      for (int down = 0; down < p.plan.lines / kSliceLines; ++down) {
        total += header.bias_totals[down * kAcross + output / kWarp][lane()];
      }
      const int quad = (slot % Tile::kBoxes * Tile::kColumns + output) / 8;
      const int thread = slot / Tile::kBoxes * kWarpgroup + output % 8 / 2;
      if (partial_sums) {
        float* const pair = partial_sums + 4 * (quad * kConsumerThreads + thread);
        pair[output % 2] = total;
        pair[output % 2 + 2] = 0;  // the quad's second row, which is loaded with the first
      } else {
        bias[output] = total;
      }
    }
    __syncwarp();
    sync();
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static void sync() {
    cutlass::arch::NamedBarrier::sync(kGradientActivators * kWarp, 0);
  }

  template <class F>
  __device__ __forceinline__ void for_each_patch(int lines, F f) const {
#pragma unroll 1
    for (int patch = warp; patch < lines / kSliceLines * kAcross; patch += kGradientActivators)
      f(patch);
  }
};

// A consumer's sums over so many chunks. It loads each operand while the products before it run.
template <class Tile>
__device__ __forceinline__ void multiply_tf32_chunks(
    const GradientParameters& p, const GradientHeader& header,
    float (&sums)[Tile::kBoxes][Tile::kColumns / 2], const Part<Tile>& part, int consumer,
    int chunks, ChunkRing& ring) {
  const GradientPlan& plan = p.plan;
  const int warp = threadIdx.x / kWarp % kWarpgroupWarps, lane = threadIdx.x % kWarp;
  int offsets[Tile::kBoxes][2];  // in a stage: this lane's two inputs, at its two steps of a slice
#pragma unroll
  for (int i = 0; i < 2 * Tile::kBoxes; ++i) {
    // A slot past the last reads the first one's window, and its sums are dropped.
    const int slot = consumer * Tile::kBoxes + i / 2;
    const auto [window, tap] =
        part.locate_slot(plan, part.first_slot + slot < plan.slots ? slot : 0);
    const int line = tap / kLineBytes + 2 * (lane % 4) + i % 2;
    const int in_line = (warp % 2 * 16 + lane / 4 * 2) * sizeof(float);
    offsets[i / 2][i % 2] = window + (warp / 2 * plan.window_lines + line) * kLineBytes +
                            (in_line ^ line % 8 * kChunkBytes);
  }
  const auto stages = Descriptor<Major::K>::chunked(ring.stages, kSquareBytes, 4 * kSquareBytes);
  constexpr int kAcross = CotangentTransposer<Tile>::kAcross;
  constexpr int kSliceSteps = kSliceBytes / sizeof(float), kRound = 4;  // slices, unrolled
  constexpr int kInFlight = count_in_flight({Tile::kBoxes, Tile::kColumns});
  uint2 signal[kInFlight][2];
  bool started = false;
  fence(sums);
#pragma unroll 1
  do {
    const int stage = ring.acquire();
    header.activated[ring.index].wait(ring.phase);
    int line = 0;
#pragma unroll 1
    do {
      const auto round = stages + (stage + line * kAcross * kLineBytes);
#pragma unroll
      for (int product = 0; product < kRound * Tile::kBoxes; ++product) {
        const int slice = product / Tile::kBoxes, box = product % Tile::kBoxes;
        const char* const from = ring.stages + stage + (line + kSliceSteps * slice) * kLineBytes;
        uint2(&operand)[2] = signal[product % kInFlight];
        operand[0] = *reinterpret_cast<const uint2*>(from + offsets[box][0]);
        operand[1] = *reinterpret_cast<const uint2*>(from + offsets[box][1]);
        const auto g = round + (slice / 2 * kAcross * kPatchBytes + slice % 2 * 2 * kSquareBytes);
        cute::warpgroup_arrive();
        wgmma_tf32(sums[box], operand, g, /*keep=*/true);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<kInFlight - 1>();
        if (product == kInFlight - 2 && line == 0 && started) ring.release_previous();
      }
    } while ((line += kRound * kSliceSteps) < plan.lines);
    ring.advance();
    started = true;
  } while (--chunks > 0);
  cute::warpgroup_wait<0>();
  fence(sums);
  ring.release_previous();
}

}  // namespace jaxkern::sm90
