// From spectra to a wave: the transpose of analysis.cu, which is also `istft` and the backward pass
// of a spectrogram. That pass computes the complex bins again, and keeps them in registers while
// their cotangents come back through the logarithm and the filters.
//
// A block takes a run of one clip, as overlap_add.cuh describes. Arithmetic and shared memory's
// bandwidth bound it.
#include <cuda_pipeline_primitives.h>

#include "ops/spectral/magnitudes.cuh"
#include "ops/spectral/overlap_add.cuh"

namespace jaxkern::spectral {
namespace {

struct Plan {
  Divisor<uint32_t> runs, width, outputs;  // the runs are those of each clip
  int hops;                                // in a run
  LogSlope log_slope;
};

// The filters' cotangents follow the tile, with each filter's `kAbreast` frames side by side.
template <class T>
__device__ __forceinline__ float* filter_cotangents(int group, int filter, int filters) {
  return shared_floats() + T::kFloats + (group * filters + filter) * T::kAbreast;
}

// For `count` frames, from the spectrogram's value `first` on.
template <class T>
__device__ __forceinline__ void load_filter_cotangents(const SynthesisArgs& args, const Plan& plan,
                                                       int64_t first, int count) {
  constexpr int kTogether = T::kColumns < 16 ? 4 : 8;  // loads in flight
  const int filters = args.magnitudes.outputs, values = count * filters;
#pragma unroll 1
  for (int base = threadIdx.x; base < values; base += kTogether * T::kThreads) {
    float g[kTogether], y[kTogether];
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const int64_t i = first + min(base + n * T::kThreads, values - 1);
      g[n] = __ldg(args.spectra + i), y[n] = args.result ? __ldg(args.result + i) : 0;
    }
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const auto [frame, filter] = plan.outputs.divide(base + n * T::kThreads);
      float* const to = filter_cotangents<T>(frame / T::kAbreast, filter, filters);
      if (frame < count) to[frame % T::kAbreast] = g[n] * plan.log_slope(y[n]);
    }
  }
}

// Where there are no filters, it writes the magnitudes' cotangents to the tile. The bins have the
// registers, so the copies go around those.
template <class T>
__device__ __forceinline__ void load_bin_cotangents(const SynthesisArgs& args, const Plan& plan,
                                                    int64_t first, int count) {
  for_each_bin<T>(count, [&](int frame, int k, int i) {
    float* const to = shared_floats() + frame * T::kPitch + k;
    __pipeline_memcpy_async(to, args.spectra + first + i, sizeof(float));
    if (args.result) __pipeline_memcpy_async(to + T::kBins, args.result + first + i, sizeof(float));
  });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  if (!args.result) return;
  for_each_bin<T>(count, [&](int frame, int k, int) {
    float* const g = shared_floats() + frame * T::kPitch + k;
    *g *= plan.log_slope(g[T::kBins]);
  });
}

// Writes the magnitudes' cotangents to the tile. A thread takes one bin of several frames, and two
// filters at a time, which is all that a bin has in a mel bank.
template <class T>
__device__ __forceinline__ void transpose_filters(const Magnitudes& m) {
  constexpr int kBankPitch = round_up(T::kBins, 4);
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < T::kFrames / T::kAbreast * T::kBins; i += T::kThreads) {
    const int group = i / T::kBins, bin = i % T::kBins;
    const Band band = clamped(load_band(m.of_bins + bin), m.outputs);
    float sums[T::kAbreast] = {};
    const auto add = [&](int filter, float weight) {
      const float4* const g =
          reinterpret_cast<float4*>(filter_cotangents<T>(group, filter, m.outputs));
#pragma unroll
      for (int n = 0; n < T::kAbreast; n += 4) {
        const float4 quad = g[n / 4];
        sums[n] += weight * quad.x, sums[n + 1] += weight * quad.y;
        sums[n + 2] += weight * quad.z, sums[n + 3] += weight * quad.w;
      }
    };
#pragma unroll 1
    for (int filter = band.begin; filter < band.end; filter += 2) {
      const float* const weights = m.bank + (filter * kBankPitch + bin);
      const bool has_second = filter + 1 < band.end;
      const float first = __ldg(weights), second = has_second ? __ldg(weights + kBankPitch) : 0;
      add(filter, first), add(filter + has_second, second);
    }
#pragma unroll
    for (int n = 0; n < T::kAbreast; ++n) {
      shared_floats()[(group * T::kAbreast + n) * T::kPitch + bin] = sums[n];
    }
  }
}

// The bins' cotangents in a spectrogram, for `count` frames from frame t of the clip on.
template <class T>
__device__ __forceinline__ void pull_back(const SynthesisArgs& args, const Plan& plan, int clip,
                                          int length, int t, int count, Bins<T>& bins) {
  const Framing& f = args.framing;
  const Magnitudes& m = args.magnitudes;
  const int64_t first = int64_t{clip * f.frames + t} * m.outputs;
  if (m.bank) load_filter_cotangents<T>(args, plan, first, count);
  for_each_column<T>(count, [&](int frame, int column) {
    Column<T>(frame, column).analyse(f, args.wave + int64_t{f.samples} * clip, length, t + frame);
  });
  __syncthreads();
  bins.analyse();
  __syncthreads();
  m.bank ? transpose_filters<T>(m) : load_bin_cotangents<T>(args, plan, first, count);
  __syncthreads();
  bins.for_each([&](int k, Complex& z) { z = magnitude_cotangent(m, z, bins.frame()[k]); });
}

template <class T>
__device__ __forceinline__ void load_complex(const SynthesisArgs& args, int64_t first, int count,
                                             Bins<T>& bins) {
  const Complex* const z = reinterpret_cast<const Complex*>(args.spectra) + first * T::kBins;
  for_each_bin<T>(count, [&](int frame, int k, int i) {
    __pipeline_memcpy_async(shared_floats() + frame * T::kPitch + 2 * k, z + i, sizeof(Complex));
  });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  bins.for_each(
      [from = reinterpret_cast<Complex*>(bins.frame())](int k, Complex& z) { z = from[k]; });
  if (args.framing.is_inverse) bins.conjugate_and_halve_ends();
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kSynthesisBlocks)
    synthesis_kernel(const __grid_constant__ SynthesisArgs args,
                     const __grid_constant__ Plan plan) {
  const Framing& f = args.framing;
  const auto [clip, index] = plan.runs.divide(blockIdx.x);
  const int length = f.length(clip);
  Run<T> run(f, plan.width, args.sums + int64_t{f.samples} * clip, length, index * plan.hops,
             plan.hops);

  for (int t = run.first_frame; t < run.end_frame; t += T::kFrames) {
    const int count = min(run.end_frame - t, T::kFrames);
    Bins<T> bins;
    if (args.magnitudes.outputs) {
      pull_back(args, plan, clip, length, t, count, bins);
    } else {
      load_complex(args, clip * f.frames + t, count, bins);
    }
    bins.synthesise();
    __syncthreads();
    bins.store_rows();
    __syncthreads();
    for_each_column<T>(count, [&](int frame, int column) {
      Column<T>(frame, column).synthesise(f.window(t + frame));
    });
    __syncthreads();
    run.add(t, count);
  }
}

// Long runs make fewer frames twice, and short ones fill the last wave of blocks better.
template <class T>
int choose_hops(const Framing& f, int64_t resident_blocks) {
  constexpr double kBlockStart = 0.25;  // in tiles
  constexpr int kMostPerHalo = 16;      // tiles. More gain little, and balance ragged clips badly.
  const int halo = (T::kSize - 1) / f.hop, all = ceil_div(f.samples + f.padding, f.hop);
  const int fewest = halo / T::kFrames + 1;
  int best = all;
  double least = INFINITY;
  for (int tiles = fewest; tiles <= kMostPerHalo * fewest; ++tiles) {
    const int hops = std::min(tiles * T::kFrames - halo, all);
    const int64_t waves = ceil_div(int64_t{f.clips} * ceil_div(all, hops), resident_blocks);
    const double time = waves * (tiles + kBlockStart);
    if (time < least) best = hops, least = time;
  }
  return best;
}

}  // namespace
}  // namespace jaxkern::spectral

void jaxkern::synthesise(Executor stream, const SynthesisArgs& args) {
  using namespace spectral;
  using Count = Divisor<uint32_t>;
  const Framing& f = args.framing;
  const Magnitudes& m = args.magnitudes;
  if (f.clips == 0 || f.samples == 0) return;
  dispatch_tile(f.n_fft, [&]<class T>() {
    static_assert((T::kFloats + T::kFrames * max_filters(T::kSize)) * sizeof(float) <= 99 << 10);
    const int hops =
        choose_hops<T>(f, T::kSynthesisBlocks * device_attribute(cudaDevAttrMultiProcessorCount));
    const int64_t runs = ceil_div(f.samples + f.padding, int64_t{hops} * f.hop);
    const Plan plan{Count(runs), Count(std::min(f.hop, T::kSize)), Count(std::max(m.outputs, 1)),
                    hops, LogSlope(m.log_floor)};
    const size_t floats = T::kFloats + (m.bank ? T::kFrames * m.outputs : 0);
    launch(synthesis_kernel<T>, {f.clips * runs, T::kThreads, floats * sizeof(float)}, stream, args,
           plan);
  });
}
