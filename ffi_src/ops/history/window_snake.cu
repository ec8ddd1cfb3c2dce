// The anti-aliased Snake on a stream's window, in which each row's clip may begin and end.
//
// A thread has a short run of steps, for two adjacent channels. It loads all the steps that reach
// those, and keeps the upsampled signal in registers. Windows are short and many, so this fills the
// GPU where the tiles of the whole-clip kernels would be mostly empty. Multiply-adds bound it.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/history/history.h"

namespace jaxkern {
namespace {

using Args = WindowSnakeArgs;

constexpr int kThreads = 128;
// Each run computes ten upsampled steps again. A longer one would leave too few threads.
constexpr int kRun = 16;
constexpr int kLoaded = kRun + 2 * Args::kReach;
constexpr int kUpsampled = 2 * kRun + Args::kTaps - 2;

// The run's steps of one channel. `inside` counts from the first upsampled step that they read.
template <class T>
__device__ __forceinline__ void filter_run(const Args& args, SnakeCoefficients<float> k,
                                           const float (&x)[kLoaded], Bounds inside,
                                           float (&y)[kRun]) {
  float v[kUpsampled];
#pragma unroll
  for (int i = 0; i < kUpsampled; ++i) {
    float u = 0;
#pragma unroll
    for (int tap = i % 2; tap < Args::kTaps; tap += 2) {
      u = mad(args.up[tap], x[(i + 2 * Args::kReach - tap) / 2], u);
    }
    v[i] = SnakeActivation<Pass::kForward, T, float>{k}(u, 0);
  }
  if (inside.begin > 0 || inside.end < kUpsampled) {  // the second filter repeats the clip's ends
#pragma unroll
    for (int i = 1; i < kUpsampled; ++i) v[i] = i < inside.end ? v[i] : v[i - 1];
#pragma unroll
    for (int i = kUpsampled - 2; i >= 0; --i) v[i] = i >= inside.begin ? v[i] : v[i + 1];
  }
#pragma unroll
  for (int step = 0; step < kRun; ++step) {
    y[step] = 0;
#pragma unroll
    for (int tap = 0; tap < Args::kTaps; ++tap) {
      y[step] = mad(args.down[tap], v[2 * step + tap], y[step]);
    }
  }
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kThreads)
    window_snake_kernel(const __grid_constant__ Args args, Divisor<uint64_t> units,
                        Divisor<uint64_t> runs) {
  struct alignas(kChannels * sizeof(T)) Unit {
    T channel[kChannels];
  };
  const auto [line, unit] = units.divide(uint64_t{blockIdx.x} * kThreads + threadIdx.x);
  const auto [row, run] = runs.divide(line);
  if (row >= args.rows) return;
  const int64_t column = unit * kChannels, pitch = units.value();
  const int start = run * kRun, first = args.first + start;
  const Bounds bounds = args.bounds(row);

  Unit loaded[kLoaded], results[kRun] = {};
  if (max(bounds.begin, first) < min(bounds.end, first + kRun)) {
    const auto* const window = reinterpret_cast<const Unit*>(args.window.at<T>(row, 0, column));
#pragma unroll
    for (int i = 0; i < kLoaded; ++i) {
      loaded[i] = window[min(max(first - Args::kReach + i, bounds.begin), bounds.end - 1) * pitch];
    }
    const int origin = 2 * first - Args::kReach;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float x[kLoaded], y[kRun];
#pragma unroll
      for (int i = 0; i < kLoaded; ++i) x[i] = float(loaded[i].channel[c]);
      filter_run<T>(args, args.snake.coefficients(column + c), x,
                    {2 * bounds.begin - origin, 2 * bounds.end - origin}, y);
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i].channel[c] = T(y[i]);
    }
  }
  auto* const y = reinterpret_cast<Unit*>(args.y.at<T>(row, start, column));
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (start + i < args.steps) y[i * pitch] = bounds.has(first + i) ? results[i] : Unit{};
  }
}

}  // namespace

void window_snake(Executor stream, const WindowSnakeArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    const bool has_pairs = args.width % 2 == 0;
    const int64_t units = args.width >> has_pairs, runs = ceil_div(args.steps, kRun);
    if (args.rows * runs * units == 0) return;
    launch(has_pairs ? window_snake_kernel<T, 2> : window_snake_kernel<T, 1>,
           {ceil_div(args.rows * runs * units, kThreads), kThreads}, stream, args,
           Divisor<uint64_t>(units), Divisor<uint64_t>(runs));
  });
}

}  // namespace jaxkern
