// The anti-aliased Snake on a stream's window, in which each row's clip may begin and end.
//
// A thread has a short run of steps, for one channel. It loads all the steps that reach
// those, and keeps the upsampled signal in registers. Windows are short and many, so this fills the
// GPU where the tiles of the whole-clip kernels would be mostly empty. Multiply-adds bound it.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/history/history.h"

namespace jaxkern {
namespace {

using Args = WindowSnakeArgs;

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 7;  // which leaves a thread 72 registers
// Each run computes ten upsampled steps again. A longer one would leave too few threads.
constexpr int kRun = 16;
constexpr int kLoaded = kRun + 2 * Args::kReach;
constexpr int kUpsampled = 2 * kRun + Args::kTaps - 2;

// `inside` counts from the first upsampled step that they read.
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
  // The second filter repeats the clip's ends.
#pragma unroll
  for (int i = 1; i < kUpsampled; ++i) v[i] = i < inside.end ? v[i] : v[i - 1];
#pragma unroll
  for (int i = kUpsampled - 2; i >= 0; --i) v[i] = i >= inside.begin ? v[i] : v[i + 1];
#pragma unroll
  for (int step = 0; step < kRun; ++step) {
    y[step] = 0;
#pragma unroll
    for (int tap = 0; tap < Args::kTaps; ++tap) {
      y[step] = mad(args.down[tap], v[2 * step + tap], y[step]);
    }
  }
}

// A row's last run overlaps the one before, so that it is whole. Both give the same bits there.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    window_snake_kernel(const __grid_constant__ Args args, Divisor<uint64_t> channels,
                        Divisor<uint64_t> runs) {
  const auto [line, channel] = channels.divide(uint64_t{blockIdx.x} * kThreads + threadIdx.x);
  const auto [row, run] = runs.divide(line);
  if (row >= args.rows) return;
  const int start = min(int(run) * kRun, max(args.steps - kRun, 0)), first = args.first + start;
  const Bounds clip = args.bounds(row), own{clip.begin - first, clip.end - first};
  const auto k = args.snake.coefficients(channel);
  const T* const x = args.window.at<const T>(row, first, channel);
  T* const y = args.y.at<T>(row, start, channel);
  const int pitch = args.width;

  float in[kLoaded], out[kRun];
  if (args.steps >= kRun && own.begin <= -Args::kReach && own.end >= kRun + Args::kReach) {
#pragma unroll
    for (int i = 0; i < kLoaded; ++i) in[i] = float(x[(i - Args::kReach) * pitch]);
    filter_run<T>(args, k, in, {0, kUpsampled}, out);
#pragma unroll
    for (int i = 0; i < kRun; ++i) y[i * pitch] = T(out[i]);
    return;
  }
  if (max(own.begin, 0) < min(own.end, kRun)) {
#pragma unroll
    for (int i = 0; i < kLoaded; ++i) {  // the first filter repeats the clip's ends
      in[i] = float(x[min(max(i - Args::kReach, own.begin), own.end - 1) * pitch]);
    }
    filter_run<T>(args, k, in, {2 * own.begin + Args::kReach, 2 * own.end + Args::kReach}, out);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < args.steps) y[i * pitch] = T(own.has(i) ? out[i] : 0);
  }
}

}  // namespace

void window_snake(Executor stream, const WindowSnakeArgs& args) {
  const int64_t runs = ceil_div(args.steps, kRun), threads = args.rows * runs * args.width;
  if (threads == 0) return;
  dispatch_float(args.dtype, [&]<class T>() {
    launch(window_snake_kernel<T>, {ceil_div(threads, kThreads), kThreads}, stream, args,
           Divisor<uint64_t>(args.width), Divisor<uint64_t>(runs));
  });
}

}  // namespace jaxkern
