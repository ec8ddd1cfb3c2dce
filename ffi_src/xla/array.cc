#include <algorithm>
#include <numeric>

#include "jaxkern/call.h"

namespace jaxkern {
namespace {

size_t position(const Shape& shape, int64_t axis) {
  require(axis < 0 && axis >= -std::ssize(shape), "shape ", shape, " has no axis ", axis);
  return shape.size() + axis;
}

int64_t product(Shape::const_iterator begin, Shape::const_iterator end) {
  return std::accumulate(begin, end, int64_t{1}, std::multiplies<>());
}

}  // namespace

int64_t Shape::at(int64_t axis) const { return (*this)[position(*this, axis)]; }

int64_t Shape::stride(int64_t axis) const {
  return at(axis) == 1 ? 0 : product(begin() + position(*this, axis) + 1, end());
}

Shape Shape::with(int64_t axis, int64_t size) const {
  Shape shape = *this;
  shape[position(shape, axis)] = size;
  return shape;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

const Array& Array::of(DType expected) const {
  require(dtype == expected, name, " has dtype ", dtype, ", expected ", expected);
  return *this;
}

const Array& Array::shaped(const Shape& expected) const {
  require(shape == expected, name, " has shape ", shape, ", expected ", expected);
  return *this;
}

const Array& Array::broadcasts_to(const Shape& target) const {
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  require(std::ranges::equal(shape, target, fits), name, " has shape ", shape,
          ", which does not broadcast to ", target);
  return *this;
}

int64_t Array::size() const { return product(shape.begin(), shape.end()); }

Rows Array::along(int64_t axis) const {
  const auto at = shape.begin() + position(shape, axis);
  return {product(shape.begin(), at), *at, product(at + 1, shape.end())};
}

}  // namespace jaxkern
