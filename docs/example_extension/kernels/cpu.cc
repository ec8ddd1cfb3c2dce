// The CPU's kernels. XLA's threads share the rows.
#include "jaxkern/cpu/parallel.h"
#include "rms_norm.h"

namespace rms_norm {
namespace {

using jaxkern::parallel_for;

template <class F>
float mean(int64_t count, F term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum / count;
}

template <class T>
float scale(const T* row, int64_t width, float epsilon) {
  const float square = mean(width, [&](int64_t i) { return float(row[i]) * float(row[i]); });
  return 1 / std::sqrt(square + epsilon);
}

}  // namespace

void forward(jaxkern::Executor pool, const Inputs& in, void* y) {
  const int64_t width = in.width();
  in.dispatch([&]<class T, class W>(const T* x, const W* w) {
    parallel_for(pool, in.rows(), 4 * width, [&](int64_t row) {
      const T* const from = x + row * width;
      T* const to = static_cast<T*>(y) + row * width;
      const float s = scale(from, width, in.epsilon);
      for (int64_t i = 0; i < width; ++i) to[i] = T(float(from[i]) * s * float(w[i]));
    });
  });
}

void backward(jaxkern::Executor pool, const Inputs& in, Gradients gradients, float* scratch) {
  const int64_t rows = in.rows(), width = in.width(), chunks = in.chunks();
  in.dispatch([&]<class T, class W>(const T* xs, const W* w) {
    parallel_for(pool, chunks, 12 * kChunkRows * width, [&](int64_t chunk) {
      float* const sums = scratch + rows + chunk * width;
      std::fill_n(sums, width, 0.0f);
      const int64_t first = chunk * kChunkRows;
      for (int64_t row = first; row < std::min(rows, first + kChunkRows); ++row) {
        const T* const x = xs + row * width;
        const T* const g = static_cast<const T*>(gradients.y) + row * width;
        const float s = scale(x, width, in.epsilon);
        for (int64_t i = 0; i < width; ++i) sums[i] += float(g[i]) * float(x[i]) * s;
        if (!gradients.x) continue;
        const auto weighted = [&](int64_t i) { return float(g[i]) * float(w[i]); };
        const float along = s * mean(width, [&](int64_t i) { return weighted(i) * float(x[i]); });
        T* const to = static_cast<T*>(gradients.x) + row * width;
        for (int64_t i = 0; i < width; ++i) to[i] = T(s * (weighted(i) - float(x[i]) * s * along));
      }
    });
    if (!gradients.weight) return;
    parallel_for(pool, width, chunks, [&](int64_t i) {
      float sum = 0;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) sum += scratch[rows + chunk * width + i];
      static_cast<W*>(gradients.weight)[i] = W(sum);
    });
  });
}

}  // namespace rms_norm
