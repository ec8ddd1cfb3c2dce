// Element types at run time, and the one way to turn them into template arguments:
//
//   dispatch_float(dtype, [&]<class T>() { launch<T>(...); });
#pragma once

#include <ostream>

#include "common/error.h"
#include "common/half.h"

namespace jaxkern {

// The values are XLA's.
enum class DType : uint8_t {
  kBool = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kUInt8 = 6,
  kUInt16 = 7,
  kUInt32 = 8,
  kUInt64 = 9,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBFloat16 = 16,
};

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  switch (dtype) {
    case DType::kBool: return out << "bool";
    case DType::kInt8: return out << "int8";
    case DType::kInt16: return out << "int16";
    case DType::kInt32: return out << "int32";
    case DType::kInt64: return out << "int64";
    case DType::kUInt8: return out << "uint8";
    case DType::kUInt16: return out << "uint16";
    case DType::kUInt32: return out << "uint32";
    case DType::kUInt64: return out << "uint64";
    case DType::kFloat16: return out << "float16";
    case DType::kFloat32: return out << "float32";
    case DType::kFloat64: return out << "float64";
    case DType::kBFloat16: return out << "bfloat16";
  }
  return out << "XLA type " << int(dtype);
}

template <class F>
decltype(auto) dispatch_float(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat32: return f.template operator()<float>();
    case DType::kBFloat16: return f.template operator()<BFloat16>();
    case DType::kFloat16: return f.template operator()<Float16>();
    default: reject("expected float32, bfloat16 or float16, got ", dtype);
  }
}

}  // namespace jaxkern
