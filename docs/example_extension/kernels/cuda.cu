// The GPU's kernels. A warp takes a row, and its second pass over it reads from the cache. For the
// weight's gradient a thread sums one column of a chunk of rows, and a last kernel adds the chunks.
// Memory bounds their speed. They move one element at a time, to be short rather than fastest.
#include "jaxkern/cuda/launch.cuh"
#include "rms_norm.h"

namespace rms_norm {
namespace {

using jaxkern::ceil_div, jaxkern::kWarp, jaxkern::launch;

constexpr int kThreads = 256, kBlockRows = kThreads / kWarp;

__device__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Every lane of the warp gets the result.
template <class F>
__device__ float mean(int64_t count, F term) {
  float sum = 0;
  for (int64_t i = threadIdx.x % kWarp; i < count; i += kWarp) sum += term(i);
  for (int step = kWarp / 2; step; step /= 2)
    sum += __shfl_xor_sync(jaxkern::kWholeWarp, sum, step);
  return sum / count;
}

template <class T>
__device__ float scale(const T* row, int64_t width, float epsilon) {
  return rsqrtf(mean(width, [&](int64_t i) { return float(row[i]) * float(row[i]); }) + epsilon);
}

template <class T, class W>
__global__ void normalise(const T* x, const W* w, T* y, int64_t rows, int64_t width,
                          float epsilon) {
  const int64_t row = thread_index() / kWarp;
  if (row >= rows) return;
  x += row * width, y += row * width;
  const float s = scale(x, width, epsilon);
  for (int64_t i = threadIdx.x % kWarp; i < width; i += kWarp) {
    y[i] = T(float(x[i]) * s * float(w[i]));
  }
}

// It writes each row's scale, and x's gradient unless `dx` is null.
template <class T, class W>
__global__ void differentiate_rows(const T* x, const W* w, const T* g, T* dx, float* scales,
                                   int64_t rows, int64_t width, float epsilon) {
  const int64_t row = thread_index() / kWarp;
  if (row >= rows) return;
  x += row * width, g += row * width;
  const float s = scale(x, width, epsilon);
  if (threadIdx.x % kWarp == 0) scales[row] = s;
  if (!dx) return;
  const auto weighted = [&](int64_t i) { return float(g[i]) * float(w[i]); };
  const float along = s * mean(width, [&](int64_t i) { return weighted(i) * float(x[i]); });
  for (int64_t i = threadIdx.x % kWarp; i < width; i += kWarp) {
    dx[row * width + i] = T(s * (weighted(i) - float(x[i]) * s * along));
  }
}

template <class T>
__global__ void sum_chunks(const T* x, const T* g, const float* scales, float* sums, int64_t rows,
                           int64_t width) {
  const int64_t index = thread_index(), first = index / width * kChunkRows, column = index % width;
  if (first >= rows) return;
  float sum = 0;
  for (int64_t row = first; row < rows && row < first + kChunkRows; ++row) {
    sum += float(g[row * width + column]) * float(x[row * width + column]) * scales[row];
  }
  sums[index] = sum;
}

template <class W>
__global__ void add_chunks(const float* sums, W* dw, int64_t chunks, int64_t width) {
  const int64_t column = thread_index();
  if (column >= width) return;
  float sum = 0;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) sum += sums[chunk * width + column];
  dw[column] = W(sum);
}

}  // namespace

void forward(jaxkern::Executor stream, const Inputs& in, void* y) {
  in.dispatch([&]<class T, class W>(const T* x, const W* w) {
    launch(normalise<T, W>, {ceil_div(in.rows(), kBlockRows), kThreads}, stream, x, w,
           static_cast<T*>(y), in.rows(), in.width(), in.epsilon);
  });
}

void backward(jaxkern::Executor stream, const Inputs& in, Gradients gradients, float* scratch) {
  const int64_t rows = in.rows(), width = in.width(), chunks = in.chunks();
  float *const scales = scratch, *const sums = scratch + rows;
  in.dispatch([&]<class T, class W>(const T* x, const W* w) {
    const T* const g = static_cast<const T*>(gradients.y);
    launch(differentiate_rows<T, W>, {ceil_div(rows, kBlockRows), kThreads}, stream, x, w, g,
           static_cast<T*>(gradients.x), scales, rows, width, in.epsilon);
    if (!gradients.weight) return;
    launch(sum_chunks<T>, {ceil_div(chunks * width, kThreads), kThreads}, stream, x, g, scales,
           sums, rows, width);
    launch(add_chunks<W>, {ceil_div(width, kThreads), kThreads}, stream, sums,
           static_cast<W*>(gradients.weight), chunks, width);
  });
}

}  // namespace rms_norm
