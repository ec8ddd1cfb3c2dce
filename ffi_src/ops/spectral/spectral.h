// Short-time Fourier transforms of float32 waves, and their spectrograms. They have CUDA kernels
// only, which run on any GPU from sm_80 on.
#pragma once

#include <array>

#include "jaxkern/platform.h"
#include "jaxkern/portable.h"

namespace jaxkern {

// A frame is a matrix of `rows` by `n_fft / rows` samples, which tile.cuh transforms by columns and
// then by rows. A block takes `frames` of them, with a thread for each two rows.
struct FftSize {
  int n_fft, rows, frames;
  int analysis_blocks, synthesis_blocks;  // on a multiprocessor. More would spill registers.
};

inline constexpr std::array<FftSize, 14> kFftSizes{{
    {16, 4, 64, 12, 9},
    {20, 2, 128, 12, 7},
    {32, 4, 64, 12, 9},
    {64, 8, 32, 10, 9},
    {128, 8, 32, 8, 8},
    {256, 16, 16, 8, 5},
    {400, 20, 16, 5, 4},
    {512, 32, 8, 6, 5},
    {960, 32, 8, 5, 4},
    {1024, 32, 8, 5, 4},
    {1280, 40, 8, 4, 3},
    {1920, 64, 8, 2, 2},
    {2048, 64, 8, 2, 2},
    {4096, 64, 4, 3, 2},
}};

// The most filters in a bank, since a block keeps the cotangent of each in shared memory.
constexpr int max_filters(int n_fft) { return n_fft < 256 ? 2 * n_fft : 512; }

// How waves of [clips, samples] become spectra of [clips, frames, bins]. Frame t starts at sample
// `t * hop - padding`.
struct Framing {
  static constexpr int kMaxSpan = 1 << 30;  // of the samples or the frames, with padding and 4 hops

  int clips, samples, frames;
  int n_fft, hop, padding;

  // The padding is usually a reflection. For `istft` and its transpose it is zeros, the spectra are
  // conjugated, and their first and last bins are halved.
  bool is_inverse;
  const int32_t* lengths;  // null, or the samples of each clip

  // [window_rows, n_fft]. The first and last frames have rows of their own, and the others share
  // the middle one.
  const float* windows;
  int window_rows;

  JAXKERN_INLINE int bins() const { return n_fft / 2 + 1; }

  JAXKERN_INLINE int length(int clip) const {
    return lengths ? clamp(lengths[clip], 0, samples) : samples;
  }

  // The frames of a clip of that length, after which its spectra are zeros.
  JAXKERN_INLINE int frames_in(int length) const {
    if (!lengths) return frames;
    return length > 0 && length + 2 * padding >= n_fft ? (length + 2 * padding - n_fft) / hop + 1
                                                       : 0;
  }

  JAXKERN_INLINE const float* window(int frame) const {
    const int middle = window_rows / 2, from_end = window_rows - (frames - frame);
    return windows + int64_t{n_fft} * (frame < middle      ? frame
                                       : from_end > middle ? from_end
                                                           : middle);
  }
};

// The part of a filter bank's row or column outside which it has only zeros.
struct alignas(8) Band {
  int32_t begin, end;
};

// What turns a complex spectrum into a spectrogram's frame.
struct Magnitudes {
  bool is_squared;
  float epsilon;    // is added to each squared magnitude
  float log_floor;  // 0 if no logarithm is taken
  int outputs;      // the filters, or else the bins

  // Null, or [outputs, the bins rounded up to 4], with a band for each filter and for each bin.
  const float* bank;
  const Band *of_filters, *of_bins;
};

// `spectra` are complex unless there are `magnitudes`, whose `outputs` is then not 0.
struct AnalysisArgs {
  Framing framing;
  Magnitudes magnitudes;
  const float* wave;
  float* spectra;
};

// The transpose of the analysis' derivative at `wave`. Only magnitudes need that wave, and only a
// logarithm needs the analysis' `result`.
struct SynthesisArgs {
  Framing framing;
  Magnitudes magnitudes;
  const float *wave, *result, *spectra;
  float* sums;  // of the overlapping frames: [clips, samples]
};

void analyse(Executor, const AnalysisArgs&);
void synthesise(Executor, const SynthesisArgs&);

}  // namespace jaxkern
