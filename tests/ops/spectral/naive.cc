// The transforms from their definitions, in double precision. See tests/naive.py.
#include <algorithm>
#include <complex>
#include <numbers>
#include <vector>

#include "ops/spectral/spectral.h"

namespace jaxkern {
namespace {

using Spectrum = std::vector<std::complex<double>>;

struct Frame {
  const Framing& f;
  const Spectrum& roots;
  int clip, t;

  int64_t index() const { return int64_t{clip} * f.frames + t; }

  // Calls `visit(a sample's index among all clips', bin, its weight in that bin)`.
  void for_each_term(auto visit) const {
    const int length = f.length(clip);
    for (int n = 0; n < f.n_fft; ++n) {
      int at = t * f.hop - f.padding + n;
      if (f.is_inverse && (at < 0 || at >= length)) continue;
      while (at < 0 || at >= length) at = length == 1 ? 0 : at < 0 ? -at : 2 * length - 2 - at;
      for (int k = 0; k < f.bins(); ++k) {
        const double share = f.is_inverse && 2 * k % f.n_fft == 0 ? 0.5 : 1;
        visit(int64_t{clip} * f.samples + at, k, share * f.window(t)[n] * roots[n * k % f.n_fft]);
      }
    }
  }

  Spectrum transform(const float* wave) const {
    Spectrum z(f.bins());
    for_each_term([&](int64_t at, int k, auto weight) { z[k] += double(wave[at]) * weight; });
    return z;
  }
};

void for_each_frame(const Framing& f, auto visit) {
  Spectrum roots;
  for (int n = 0; n < f.n_fft; ++n) {
    roots.push_back(std::polar(1.0, (f.is_inverse ? 2 : -2) * std::numbers::pi * n / f.n_fft));
  }
  for (int clip = 0; clip < f.clips; ++clip) {
    for (int t = 0; t < f.frames_in(f.length(clip)); ++t) visit(Frame{f, roots, clip, t});
  }
}

// Only the weights inside `band` count, so that a wrong band shows.
double weight(const Magnitudes& m, int bins, int output, int bin, bool by_bin) {
  if (!m.bank) return output == bin;
  const Band band = by_bin ? m.of_bins[bin] : m.of_filters[output];
  const int within = by_bin ? output : bin;
  return band.begin <= within && within < band.end ? m.bank[output * round_up(bins, 4) + bin] : 0;
}

}  // namespace

void analyse(Executor, const AnalysisArgs& args) {
  const auto& [f, m, wave, spectra] = args;
  const int width = m.outputs ? m.outputs : 2 * f.bins();
  std::fill_n(spectra, int64_t{f.clips} * f.frames * width, 0);
  for_each_frame(f, [&](const Frame& frame) {
    const Spectrum z = frame.transform(wave);
    float* const y = spectra + frame.index() * width;
    if (!m.outputs) std::ranges::copy(z, reinterpret_cast<std::complex<float>*>(y));
    for (int output = 0; output < m.outputs; ++output) {
      double sum = 0;
      for (int k = 0; k < f.bins(); ++k) {
        const double power = std::norm(z[k]) + m.epsilon;
        sum += weight(m, f.bins(), output, k, false) * (m.is_squared ? power : std::sqrt(power));
      }
      y[output] = m.log_floor ? std::log(sum < m.log_floor ? m.log_floor : sum) : sum;
    }
  });
}

void synthesise(Executor, const SynthesisArgs& args) {
  const auto& [f, m, wave, result, spectra, sums] = args;
  std::vector<double> totals(int64_t{f.clips} * f.samples);
  for_each_frame(f, [&](const Frame& frame) {
    Spectrum z = m.outputs ? frame.transform(wave) : Spectrum(f.bins());
    for (int k = 0; k < f.bins(); ++k) {
      if (!m.outputs) {
        z[k] = reinterpret_cast<const std::complex<float>*>(spectra)[frame.index() * f.bins() + k];
        continue;
      }
      double g = 0;
      for (int output = 0; output < m.outputs; ++output) {
        const int64_t at = frame.index() * m.outputs + output;
        if (result && result[at] <= std::log(m.log_floor) + 1e-5) continue;
        g += weight(m, f.bins(), output, k, true) * spectra[at] *
             (result ? std::exp(-result[at]) : 1);
      }
      const double power = std::norm(z[k]) + m.epsilon;
      z[k] = std::conj(z[k]) * g * (m.is_squared ? 2 : power == 0 ? 0 : 1 / std::sqrt(power));
    }
    frame.for_each_term(
        [&](int64_t at, int k, auto weight) { totals[at] += (z[k] * weight).real(); });
  });
  std::ranges::copy(totals, sums);
}

}  // namespace jaxkern
