// A block's tile of frames in shared memory, and the two passes of their Fourier transform.
//
// A frame of N samples is a matrix of A rows and B columns, and no two frames share any arithmetic.
//
// 1. A thread takes a column, from lanes side by side, so that they read adjacent samples. Its real
//    transform gives A / 2 complex values. Value k is turned by exp(-2 pi i k column / N), and goes
//    to rows 2k and 2k + 1.
// 2. A thread takes those two rows. Their complex transform gives the bins k + A j, of which those
//    past N / 2 are the conjugates of bins A - k + A j.
//
// Value 0 instead holds the sums of the column's even and odd rows. Together these are the frame
// folded to 2B real samples, whose transform is the bins that are multiples of A / 2. They go to
// two spare rows after the frame. In the second pass, lanes side by side take different frames,
// which keeps that special case to few warps.
#pragma once

#include "ops/spectral/fft.cuh"
#include "ops/spectral/spectral.h"

namespace jaxkern::spectral {

template <int kIndex>
struct Tile {
  static constexpr int kSize = kFftSizes[kIndex].n_fft, kBins = kSize / 2 + 1;
  static constexpr int kRows = kFftSizes[kIndex].rows, kColumns = kSize / kRows;
  static constexpr int kFrames = kFftSizes[kIndex].frames, kThreads = kFrames * kRows / 2;

  // The frames that lanes side by side take. Their pitch spreads them evenly over the banks.
  static constexpr int kAbreast = kFrames < 8 ? kFrames : 8, kStagger = kWarp / kAbreast;
  static constexpr int kPitch = (ceil_div(kSize + 2 * kColumns, kStagger) | 1) * kStagger;
  static constexpr int kFloats = kFrames * kPitch;

  static constexpr int kAnalysisBlocks = kFftSizes[kIndex].analysis_blocks;
  static constexpr int kSynthesisBlocks = kFftSizes[kIndex].synthesis_blocks;
};

// Calls `f.template operator()<Tile>()`.
template <int kIndex = 0, class F>
void dispatch_tile(int n_fft, F&& f) {
  if constexpr (kIndex < kFftSizes.size()) {
    if (n_fft != Tile<kIndex>::kSize) return dispatch_tile<kIndex + 1>(n_fft, f);
    f.template operator()<Tile<kIndex>>();
  }
}

__device__ __forceinline__ float* shared_floats() {
  extern __shared__ float4 memory[];
  return reinterpret_cast<float*>(memory);
}

template <class T>
struct Twiddles {
  Complex at[T::kRows / 2][T::kColumns]{};

  constexpr Twiddles() {
    for (int k = 0; k < T::kRows / 2; ++k) {
      for (int n = 0; n < T::kColumns; ++n) at[k][n] = root_of_unity(k * n, T::kSize);
    }
  }
};

template <class T>
__device__ const Twiddles<T> kTwiddles{};

// Calls `f(frame, column)` for this thread's share of the first frames.
template <class T, class F>
__device__ __forceinline__ void for_each_column(int frames, F f) {
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < frames * T::kColumns; i += T::kThreads) {
    f(i / T::kColumns, i % T::kColumns);
  }
}

// Calls `f(frame, bin, its index among the tile's)` for this thread's share of the first frames.
template <class T, class F>
__device__ __forceinline__ void for_each_bin(int frames, F f) {
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < frames * T::kBins; i += T::kThreads) {
    f(i / T::kBins, i % T::kBins, i);
  }
}

// One column of one frame. Each of its values holds two rows until they are transformed.
template <class T>
class Column {
 public:
  __device__ Column(int frame, int column)
      : shared_(shared_floats() + frame * T::kPitch), column_(column) {}

  // The first pass, on frame t of a clip.
  __device__ __forceinline__ void analyse(const Framing& f, const float* clip, int length, int t) {
    load(f, clip, length, t * f.hop - f.padding);
    apply_window(f.window(t));
    fft(v_), unpack_real(v_), apply_twiddles();
    folded(0) = v_[0].re, folded(1) = v_[0].im;
#pragma unroll
    for (int k = 1; k < kValues; ++k) row(2 * k) = v_[k].re, row(2 * k + 1) = v_[k].im;
  }

  // Its transpose, which leaves the windowed frame in shared memory.
  __device__ __forceinline__ void synthesise(const float* window) {
    v_[0] = {folded(0), -folded(1)};
#pragma unroll
    for (int k = 1; k < kValues; ++k) v_[k] = {row(2 * k), row(2 * k + 1)};
    apply_twiddles(), unpack_real(v_), fft(v_);
    apply_window(window);
#pragma unroll
    for (int n = 0; n < kValues; ++n) row(2 * n) = v_[n].re, row(2 * n + 1) = -v_[n].im;
  }

 private:
  static constexpr int kValues = T::kRows / 2, kColumns = T::kColumns;

  __device__ float& row(int index) const { return shared_[index * kColumns + column_]; }

  // The folded frame has its even samples in one spare row, and its odd ones in the other.
  __device__ float& folded(int half) const {
    return shared_[T::kSize + column_ % 2 * kColumns + column_ / 2 + half * kColumns / 2];
  }

  template <class F>
  __device__ __forceinline__ void for_each_row(F f) {
#pragma unroll
    for (int n = 0; n < kValues; ++n) {
      f(v_[n].re, 2 * n * kColumns), f(v_[n].im, (2 * n + 1) * kColumns);
    }
  }

  __device__ __forceinline__ void load(const Framing& f, const float* clip, int length, int start) {
    const int first = start + column_;
    if (start >= 0 && start + T::kSize <= length) {
      for_each_row([from = clip + first](float& x, int offset) { x = __ldg(from + offset); });
    } else if (f.is_inverse) {
      for_each_row([&](float& x, int offset) {
        x = unsigned(first + offset) < length ? __ldg(clip + first + offset) : 0;
      });
    } else {
      // A clip that is shorter than its padding is reflected again, so the reflections repeat.
      const unsigned period = max(2 * length - 2, 1), step = kColumns % period;
      unsigned phase = (first % int(period) + period) % period;
      for_each_row([&](float& x, int) {
        x = __ldg(clip + min(phase, period - phase));
        phase = min(phase + step, phase + step - period);
      });
    }
  }

  __device__ __forceinline__ void apply_window(const float* window) {
    for_each_row([from = window + column_](float& x, int offset) { x *= __ldg(from + offset); });
  }

  __device__ __forceinline__ void apply_twiddles() {
#pragma unroll
    for (int k = 1; k < kValues; ++k) v_[k] = v_[k] * kTwiddles<T>.at[k][column_];
  }

  float* shared_;
  int column_;
  Complex v_[kValues];
};

// The bins of one frame that one thread has, in the second pass.
template <class T>
class Bins {
 public:
  __device__ Bins()
      : frame_(threadIdx.x / (T::kAbreast * kHalf) * T::kAbreast + threadIdx.x % T::kAbreast),
        low_(threadIdx.x / T::kAbreast % kHalf) {}

  // Where its frame lies in shared memory.
  __device__ float* frame() const { return shared_floats() + frame_ * T::kPitch; }

  // Whether it has bins 0 and N / 2.
  __device__ bool has_ends() const { return low_ == 0; }

  // Calls `f(the bin's index, Complex&)`.
  template <class F>
  __device__ __forceinline__ void for_each(F f) {
    const int high = has_ends() ? kHalf : T::kRows - low_;
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      f(low_ + T::kRows * j, v_[j]), f(high + T::kRows * j, v_[kCount - 1 - j]);
    }
    if (has_ends()) f(T::kSize / 2, last_);
  }

  // Turns a real signal's inverse transform into a transposed one, or the reverse.
  __device__ __forceinline__ void conjugate_and_halve_ends() {
    for_each([](int, Complex& z) { z = z.conjugate(); });
    if (has_ends()) v_[0] = v_[0] * 0.5f, last_ = last_ * 0.5f;
  }

  // The second pass.
  __device__ __forceinline__ void analyse() {
    const Unit* const from = reinterpret_cast<const Unit*>(rows());
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      v_[n] = {from[n / kUnit].at[n % kUnit], from[(kCount + n) / kUnit].at[n % kUnit]};
    }
    fft(v_);
    if (!has_ends()) return conjugate_high_half();
    unpack_real(v_);
    last_ = {v_[0].re - v_[0].im, 0}, v_[0] = {v_[0].re + v_[0].im, 0};
    permute([](int j) { return j < kCount / 2 ? 2 * j : 2 * (kCount - j) - 1; });
  }

  // Its transpose, as far as the registers.
  __device__ __forceinline__ void synthesise() {
    if (has_ends()) {
      permute([](int j) { return j % 2 ? kCount - 1 - j / 2 : j / 2; });
      v_[0] = {v_[0].re + last_.re, last_.re - v_[0].re};
      unpack_real(v_);
    } else {
      conjugate_high_half();
    }
    fft(v_);
  }

  // The rest of that. The folded frame is real, and the transpose of its packing conjugates.
  __device__ __forceinline__ void store_rows() const {
    Unit* const to = reinterpret_cast<Unit*>(rows());
    const float sign = has_ends() ? -1 : 1;
#pragma unroll
    for (int n = 0; n < kCount; n += kUnit) {
      Unit re, im;
#pragma unroll
      for (int i = 0; i < kUnit; ++i) re.at[i] = v_[n + i].re, im.at[i] = sign * v_[n + i].im;
      to[n / kUnit] = re, to[(kCount + n) / kUnit] = im;
    }
  }

 private:
  static constexpr int kHalf = T::kRows / 2, kCount = T::kColumns, kUnit = kCount % 4 ? 2 : 4;

  struct alignas(kUnit * sizeof(float)) Unit {
    float at[kUnit];
  };

  __device__ float* rows() const { return frame() + 2 * kCount * (has_ends() ? kHalf : low_); }

  __device__ __forceinline__ void conjugate_high_half() {
#pragma unroll
    for (int j = kCount / 2; j < kCount; ++j) v_[j] = v_[j].conjugate();
  }

  template <class F>
  __device__ __forceinline__ void permute(F source) {
    Complex moved[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) moved[j] = v_[source(j)];
#pragma unroll
    for (int j = 0; j < kCount; ++j) v_[j] = moved[j];
  }

  int frame_, low_;
  Complex v_[kCount], last_;
};

}  // namespace jaxkern::spectral
