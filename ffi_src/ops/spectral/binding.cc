#include <algorithm>

#include "jaxkern/call.h"
#include "ops/spectral/spectral.h"

namespace jaxkern {
namespace {

float* floats(const Array& array) { return static_cast<float*>(array.of(DType::kFloat32).data); }

int take_count(const Call& call, std::string_view name, int64_t least) {
  const int64_t count = call.attribute<int64_t>(name);
  require(least <= count && count <= Framing::kMaxSpan, name, " is ", count);
  return count;
}

// Operands: the windows, then the lengths if `has_lengths`.
Framing take_framing(Call& call, const Array& wave, const Array& spectra, bool is_inverse) {
  Framing f{};
  f.n_fft = take_count(call, "n_fft", 1), f.hop = take_count(call, "hop", 1);
  f.padding = take_count(call, "padding", 0), f.is_inverse = is_inverse;
  require(std::ranges::count(kFftSizes, f.n_fft, &FftSize::n_fft), "n_fft is ", f.n_fft);

  const int64_t clips = wave.shape.at(-2), samples = wave.shape.at(-1);
  const int64_t frames = spectra.shape.at(-2), padded = samples + 2 * int64_t{f.padding};
  const int64_t margin = f.n_fft + 4 * int64_t{f.hop};
  wave.shaped({clips, samples}), spectra.shaped({clips, frames, spectra.shape.at(-1)});
  require(std::max({clips, frames, padded + margin}) <= Framing::kMaxSpan &&
              frames * f.hop + margin <= Framing::kMaxSpan && clips * frames <= Framing::kMaxSpan,
          "too large: ", clips, " clips of ", samples, " samples");
  require(
      is_inverse || (samples > 0 && padded >= f.n_fft && frames == (padded - f.n_fft) / f.hop + 1),
      samples, " samples do not make ", frames, " frames");
  f.clips = clips, f.samples = samples, f.frames = frames;

  const Array windows = call.operand("the windows");
  const int64_t rows = is_inverse ? windows.shape.at(-2) : 1;
  require(0 < rows && rows <= frames, "there are ", rows, " windows for ", frames, " frames");
  f.windows = floats(windows.shaped({rows, f.n_fft})), f.window_rows = rows;
  if (call.attribute<bool>("has_lengths")) {
    require(!is_inverse, "an inverse takes no lengths");
    const Array lengths = call.operand("lengths").of(DType::kInt32).shaped({clips});
    f.lengths = static_cast<const int32_t*>(lengths.data);
  }
  return f;
}

float* complex_spectra(const Array& z, const Framing& f) {
  return static_cast<float*>(z.of(DType::kComplex64).shaped({f.clips, f.frames, f.bins()}).data);
}

// Operands, if `has_filters`: the bank, then the bands of its filters and of its bins.
Magnitudes take_magnitudes(Call& call, const Framing& f, const Array& y) {
  const int64_t power = call.attribute<int64_t>("power"), outputs = y.shape.at(-1);
  Magnitudes m{};
  m.is_squared = power == 2, m.outputs = outputs;
  m.epsilon = call.attribute<float>("epsilon"), m.log_floor = call.attribute<float>("log_floor");
  require(power == 1 || power == 2, "power is ", power);
  if (!call.attribute<bool>("has_filters")) {
    y.shaped({f.clips, f.frames, f.bins()});
    return m;
  }
  require(0 < outputs && outputs <= max_filters(f.n_fft), "there are ", outputs, " filters");
  m.bank = floats(call.operand("the bank").shaped({outputs, round_up(f.bins(), 4)}));
  const Array bands = call.operand("the bands").of(DType::kInt32).shaped({outputs + f.bins(), 2});
  require(widest_unit(m.bank, bands.data) >= 8 && widest_unit(m.bank) == 16,
          "the bank is not aligned");
  m.of_filters = static_cast<const Band*>(bands.data), m.of_bins = m.of_filters + outputs;
  return m;
}

// Operands: x, then the framing's. Results: z.
void bind_stft(Call& call) {
  const Array x = call.operand("x"), z = call.result("z");
  const Framing f = take_framing(call, x, z, call.attribute<bool>("is_inverse"));
  const AnalysisArgs args{f, {}, floats(x), complex_spectra(z, f)};
  analyse(call.ready(), args);
}

// Operands: z, then the framing's. Results: x.
void bind_stft_transpose(Call& call) {
  const Array z = call.operand("z"), x = call.result("x");
  const Framing f = take_framing(call, x, z, call.attribute<bool>("is_inverse"));
  const SynthesisArgs args{f, {}, nullptr, nullptr, complex_spectra(z, f), floats(x)};
  synthesise(call.ready(), args);
}

// Operands: x, the framing's, then the magnitudes'. Results: y.
void bind_spectrogram(Call& call) {
  const Array x = call.operand("x"), y = call.result("y");
  const Framing f = take_framing(call, x, y, false);
  const AnalysisArgs args{f, take_magnitudes(call, f, y), floats(x), floats(y)};
  analyse(call.ready(), args);
}

// Operands: x, y's cotangent, the framing's, the magnitudes', then y if it is a logarithm.
// Results: x's cotangent.
void bind_spectrogram_cotangent(Call& call) {
  const Array x = call.operand("x"), g = call.operand("y's cotangent");
  const Framing f = take_framing(call, x, g, false);
  const Magnitudes m = take_magnitudes(call, f, g);
  const float* const y = m.log_floor ? floats(call.operand("y").like(g)) : nullptr;
  float* const sums = floats(call.result("x's cotangent").like(x));
  const SynthesisArgs args{f, m, floats(x), y, floats(g), sums};
  synthesise(call.ready(), args);
}

const Target<bind_stft> kStft("stft", 1);
const Target<bind_stft_transpose> kStftTranspose("stft_transpose", 1);
const Target<bind_spectrogram> kSpectrogram("spectrogram", 1);
const Target<bind_spectrogram_cotangent> kCotangent("spectrogram_cotangent", 1);

}  // namespace
}  // namespace jaxkern
