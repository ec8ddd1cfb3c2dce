// What a binding sees of a custom call, and how it becomes a target. A binding takes its buffers
// and attributes, checks them, fills in a launcher's struct and launches:
//
//   void negate(Call& call) {
//     const Array x = call.operand("x"), y = call.result("y").like(x);
//     jaxkern::negate(call.ready(), {x.dtype, x.size(), x.data, y.data});
//   }
//   const Target<negate> kNegate("negate", 1);
//
// It trusts nothing, because an exported program can reach it without the checks in Python.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jaxkern/dtype.h"
#include "jaxkern/platform.h"
#include "jaxkern/workspace.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jaxkern {

struct Shape : std::vector<int64_t> {
  using vector::vector;

  // This shape with another size on one axis. Here and below, axes count from the end: -1 is last.
  Shape with(int64_t axis, int64_t size) const;
  int64_t at(int64_t axis) const;

  // In elements, and 0 for an axis of size 1, which may broadcast.
  int64_t stride(int64_t axis) const;
};

std::ostream& operator<<(std::ostream&, const Shape&);

// A dense row-major buffer. The checks throw, naming it, and otherwise return it.
struct Array {
  std::string_view name;
  DType dtype;
  Shape shape;
  void* data;

  const Array& of(DType) const;
  const Array& shaped(const Shape&) const;
  const Array& broadcasts_to(const Shape&) const;  // equal ranks; each size equal or 1
  const Array& like(const Array& other) const { return of(other.dtype).shaped(other.shape); }

  int64_t size() const;
  Rows along(int64_t axis) const;
};

// Whether a result may be the very buffer of an operand. That suits a kernel which reads each
// element only to write the one at the same place.
enum class InPlace { kRefused, kAllowed };

class Call {
 public:
  struct Frame;

  explicit Call(const Frame& frame) : frame_(frame) {}

  // The next buffer, in order. `name` is for error messages.
  Array operand(std::string_view name);
  Array result(std::string_view name);

  // The next result as scratch memory, or none if no result is left.
  Workspace workspace(DType);

  // T is bool, int64_t, float, std::string_view, or a std::span of const float or const int64_t.
  template <class T>
  T attribute(std::string_view name) const;

  // For an attribute that was added to a target later, which stored programs do not have.
  template <class T>
  T attribute(std::string_view name, T otherwise) const {
    return has_attribute(name) ? attribute<T>(name) : otherwise;
  }

  // For a call that has several parts: from now on, attributes' names start with that.
  void set_attribute_prefix(std::string prefix) { prefix_ = std::move(prefix); }

  // Whether the derivative of operand `index` takes part in a tangent or cotangent call.
  bool is_live(int index) const { return attribute<int64_t>("live") >> index & 1; }

  // Checks that no buffer is left over and no result overlaps an operand. Returns where to launch.
  Executor ready(InPlace = InPlace::kRefused) const;

 private:
  bool has_attribute(std::string_view name) const;

  const Frame& frame_;
  size_t operands_ = 0, results_ = 0;
  std::string prefix_;
};

using Binding = void (*)(Call&);
using Handler = XLA_FFI_Error* (*)(XLA_FFI_CallFrame*);

std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)> make_handler(const char* name, Binding);
void add_target(const char* name, int version, Handler);

// A constant of this type lists its binding among the library's targets. Exported programs store
// the name and the version, so a change that would break one needs a new binding beside the old.
template <Binding kBinding>
class Target {
 public:
  Target(const char* name, int version) {
    static const auto handler = make_handler(name, kBinding);
    add_target(name, version, [](XLA_FFI_CallFrame* frame) { return handler(frame); });
  }
};

}  // namespace jaxkern
