// From a wave to its spectra: padding, framing, window and transform, then either the complex bins,
// or their magnitudes through the filters and the logarithm.
//
// A block takes one tile of consecutive frames, which may come from several clips. Complex spectra
// are bound by writing them, and the others by arithmetic and shared memory's bandwidth.
#include "jaxkern/divisor.h"
#include "ops/spectral/magnitudes.cuh"
#include "ops/spectral/tile.cuh"

namespace jaxkern::spectral {
namespace {

struct Plan {
  Divisor<uint32_t> frames, outputs;
};

__device__ __forceinline__ float dot(float4 a, float4 b, float sum) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

// Calls `finish(frame, filter, sum)`. Four lanes side by side take a filter, whose weights they
// share, so the filters in a warp are neighbours of about the same width. Even a load that hits the
// cache waits behind other blocks' waves, so each thread keeps several in flight.
template <class T, class Finish>
__device__ __forceinline__ void apply_filters(const Magnitudes& m, const Plan& plan,
                                              Finish finish) {
  constexpr int kLanes = 4, kEach = T::kAbreast / kLanes, kQuadsTogether = 4;
  constexpr int kGroups = T::kFrames / T::kAbreast, kQuads = ceil_div(T::kBins, 4);
  const auto place = [&](uint32_t item) -> Divisor<uint32_t>::Result {
    if (kGroups > 1) return plan.outputs.divide(item);
    return {0, min(item, m.outputs - 1u)};
  };
  uint32_t item = threadIdx.x / kLanes;
  Band next = load_band(m.of_filters + place(item).remainder);
#pragma unroll 1
  while (item < kGroups * m.outputs) {
    const auto [group, filter] = place(item);
    const int frame = group * T::kAbreast + threadIdx.x % kLanes * kEach;
    const Band band = clamped(next, T::kBins);
    item += T::kThreads / kLanes;
    next = load_band(m.of_filters + place(item).remainder);

    const int first = band.begin >> 2;
    const float4* weights = reinterpret_cast<const float4*>(m.bank) + (filter * kQuads + first);
    const float4* bins = reinterpret_cast<float4*>(shared_floats() + frame * T::kPitch) + first;
    float sums[kEach] = {};
#pragma unroll 1
    for (int left = ((band.end + 3) >> 2) - first; left > 0; left -= kQuadsTogether) {
      float4 w[kQuadsTogether];
#pragma unroll
      for (int i = 0; i < kQuadsTogether; ++i) {
        if (i < left) w[i] = __ldg(weights + i);
      }
#pragma unroll
      for (int i = 0; i < kQuadsTogether; ++i) {
#pragma unroll
        for (int n = 0; n < kEach; ++n) {
          if (i < left) sums[n] = dot(w[i], bins[n * T::kPitch / 4 + i], sums[n]);
        }
      }
      weights += kQuadsTogether, bins += kQuadsTogether;
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) finish(frame + n, filter, sums[n]);
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kAnalysisBlocks)
    analysis_kernel(const __grid_constant__ AnalysisArgs args, const __grid_constant__ Plan plan) {
  __shared__ bool is_in_clip[T::kFrames];
  const Framing& f = args.framing;
  const Magnitudes& m = args.magnitudes;
  const int first = blockIdx.x * T::kFrames, count = min(f.clips * f.frames - first, T::kFrames);

  for_each_column<T>(count, [&](int frame, int column) {
    const auto [clip, t] = plan.frames.divide(first + frame);
    const int length = f.length(clip);
    const bool is_inside = t < f.frames_in(length);
    if (column == 0) is_in_clip[frame] = is_inside;
    if (is_inside)
      Column<T>(frame, column).analyse(f, args.wave + int64_t{f.samples} * clip, length, t);
  });
  __syncthreads();
  Bins<T> bins;
  bins.analyse();
  __syncthreads();

  if (!m.outputs) {
    if (f.is_inverse) bins.conjugate_and_halve_ends();
    bins.for_each([to = reinterpret_cast<Complex*>(bins.frame())](int k, Complex z) { to[k] = z; });
    __syncthreads();
    Complex* const z = reinterpret_cast<Complex*>(args.spectra) + int64_t{first} * T::kBins;
    for_each_bin<T>(count, [&](int frame, int k, int i) {
      const Complex value = reinterpret_cast<Complex*>(shared_floats() + frame * T::kPitch)[k];
      z[i] = is_in_clip[frame] ? value : Complex{};
    });
    return;
  }

  bins.for_each([&](int k, Complex z) { bins.frame()[k] = magnitude(m, z); });
  if (bins.has_ends()) {
    for (int k = T::kBins; k % 4; ++k) bins.frame()[k] = 0;
  }
  __syncthreads();
  float* const y = args.spectra + int64_t{first} * m.outputs;
  const auto finish = [&](int frame, int output, float value) {
    const float result = compress(m, value);
    if (frame < count) y[frame * m.outputs + output] = is_in_clip[frame] ? result : 0;
  };
  if (m.bank) return apply_filters<T>(m, plan, finish);
  for_each_bin<T>(count, [&](int frame, int k, int) {
    finish(frame, k, shared_floats()[frame * T::kPitch + k]);
  });
}

}  // namespace
}  // namespace jaxkern::spectral

void jaxkern::analyse(Executor stream, const AnalysisArgs& args) {
  using namespace spectral;
  const Framing& f = args.framing;
  const Plan plan{Divisor<uint32_t>(f.frames),
                  Divisor<uint32_t>(std::max(args.magnitudes.outputs, 1))};
  dispatch_tile(f.n_fft, [&]<class T>() {
    const Grid grid{ceil_div(f.clips * f.frames, T::kFrames), T::kThreads,
                    T::kFloats * sizeof(float)};
    launch(analysis_kernel<T>, grid, stream, args, plan);
  });
}
