// Small kernels that between them use all that `Op` offers. samples.py has their formulas.
#include "jaxkern/call.h"

namespace jaxkern {
namespace {

float* floats(const Array& array) { return static_cast<float*>(array.of(DType::kFloat32).data); }

struct Primals {
  Array x, w;
  Shape energy;
  int64_t width;
  float gain;

  explicit Primals(Call& call)
      : x(call.operand("x")),
        w(call.operand("w").shaped({x.shape.at(-1)})),
        energy(x.shape.with(-1, 1)),
        width(w.size()),
        gain(call.attribute<float>("gain", 1)) {}

  float by_x(int64_t i) const { return gain * floats(w)[i % width]; }
  float by_w(int64_t i) const { return gain * floats(x)[i]; }
  float y(int64_t i) const { return by_x(i) * floats(x)[i]; }
};

float* zeros(const Array& array) {
  std::fill_n(floats(array), array.size(), 0.0f);
  return floats(array);
}

// Version 1 had no energy.
template <int kVersion>
void bind_forward(Call& call) {
  const Primals p(call);
  float* const y = floats(call.result("y").like(p.x));
  float* const energy = kVersion > 1 ? zeros(call.result("energy").shaped(p.energy)) : nullptr;
  call.ready();
  for (int64_t i = 0; i < p.x.size(); ++i) {
    y[i] = p.y(i);
    if (energy) energy[i / p.width] += y[i] * y[i];
  }
}

void bind_tangent(Call& call) {
  const Primals p(call);
  const float* const dx = call.is_live(0) ? floats(call.operand("dx").like(p.x)) : nullptr;
  const float* const dw = call.is_live(1) ? floats(call.operand("dw").like(p.w)) : nullptr;
  float* const dy = floats(call.result("dy").like(p.x));
  float* const d_energy = zeros(call.result("d_energy").shaped(p.energy));
  call.ready();
  for (int64_t i = 0; i < p.x.size(); ++i) {
    dy[i] = (dx ? p.by_x(i) * dx[i] : 0) + (dw ? p.by_w(i) * dw[i % p.width] : 0);
    d_energy[i / p.width] += 2 * p.y(i) * dy[i];
  }
}

void bind_cotangent(Call& call) {
  const Primals p(call);
  const auto mistake = call.attribute<std::string_view>("mistake", "");
  const float* const gy = floats(call.operand("gy").like(p.x));
  const float* const g_energy = floats(call.operand("g_energy").shaped(p.energy));
  float* const gx = call.is_live(0) ? floats(call.result("gx").like(p.x)) : nullptr;
  float* const gw = call.is_live(1) ? zeros(call.result("gw").like(p.w)) : nullptr;
  call.ready();
  for (int64_t i = 0; i < p.x.size(); ++i) {
    const float g = gy[i] + 2 * p.y(i) * g_energy[i / p.width];
    if (gx) gx[i] = g * p.by_x(i);
    if (gw && mistake == "keeps the last row") gw[i % p.width] = 0;
    if (gw) gw[i % p.width] += g * p.by_w(i);
  }
}

void bind_cumsum(Call& call) {
  const Array x = call.operand("x");
  const float* const from = floats(x);
  float* const to = floats(call.result("y").like(x));
  const auto [outer, length, inner] = x.along(call.attribute<int64_t>("axis"));
  call.ready();
  for (int64_t i = 0; i < x.size(); ++i) to[i] = from[i] + (i / inner % length ? to[i - inner] : 0);
}

struct Matrices {
  Array x, shift;
  std::span<const float> levels;
  int64_t size;

  explicit Matrices(Call& call)
      : x(call.operand("x")),
        shift(call.operand("shift")),
        levels(call.attribute<std::span<const float>>("levels")),
        size(x.shape.at(-2) * x.shape.at(-1)) {
    require(shift.size() * size == x.size(), "there must be a shift for each matrix");
  }

  int place(int64_t n) const {
    const float* const first = floats(x) + n * size;
    return std::max_element(first, first + size) - first;
  }
};

void bind_peak(Call& call) {
  const Matrices m(call);
  int* const places = static_cast<int*>(call.result("places").of(DType::kInt32).data);
  float* y = floats(call.result("y"));
  call.ready();
  for (int64_t n = 0; n < m.shift.size(); ++n) {
    places[n] = m.place(n);
    for (float level : m.levels)
      *y++ = floats(m.x)[n * m.size + places[n]] + floats(m.shift)[n] + level;
  }
}

void bind_peak_cotangent(Call& call) {
  const Matrices m(call);
  const float* const gy = floats(call.operand("gy"));
  float* const gx = call.is_live(0) ? zeros(call.result("gx").like(m.x)) : nullptr;
  float* const g_shift = call.is_live(1) ? zeros(call.result("g_shift").like(m.shift)) : nullptr;
  int* const places = call.workspace(DType::kInt32).take<int>(m.shift.size());
  call.ready();
  for (int64_t n = 0; n < m.shift.size(); ++n) places[n] = m.place(n);
  for (int64_t i = 0; i < m.shift.size() * std::ssize(m.levels); ++i) {
    const int64_t n = i / m.levels.size();
    if (gx) gx[n * m.size + places[n]] += gy[i];
    if (g_shift) g_shift[n] += gy[i];
  }
}

const Target<bind_cumsum> kCumsum("cumsum", 1);
const Target<bind_peak> kPeak("peak", 1);
const Target<bind_peak_cotangent> kPeakCotangent("peak_cotangent", 1);
const Target<bind_forward<1>> kFirst("scale", 1);
const Target<bind_forward<2>> kSecond("scale", 2);
const Target<bind_tangent> kTangent("scale_tangent", 1);
const Target<bind_cotangent> kCotangent("scale_cotangent", 1);

}  // namespace
}  // namespace jaxkern
