// Element types at run time, and the one way to turn them into template arguments:
//
//   dispatch_float(dtype, [&]<class T>() { launch<T>(...); });
#pragma once

#include <ostream>

#include "jaxkern/error.h"
#include "jaxkern/half.h"

namespace jaxkern {

// The values are XLA's. Types without a name here can still be moved as bits.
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
  kComplex64 = 15,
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
    case DType::kComplex64: return out << "complex64";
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

// Every real type that has a name. Usable on the device, where other types do nothing.
JAXKERN_CALLS_ANY
template <class F>
JAXKERN_INLINE void dispatch_named(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kBool: return f.template operator()<bool>();
    case DType::kInt8: return f.template operator()<int8_t>();
    case DType::kInt16: return f.template operator()<int16_t>();
    case DType::kInt32: return f.template operator()<int32_t>();
    case DType::kInt64: return f.template operator()<int64_t>();
    case DType::kUInt8: return f.template operator()<uint8_t>();
    case DType::kUInt16: return f.template operator()<uint16_t>();
    case DType::kUInt32: return f.template operator()<uint32_t>();
    case DType::kUInt64: return f.template operator()<uint64_t>();
    case DType::kFloat16: return f.template operator()<Float16>();
    case DType::kFloat32: return f.template operator()<float>();
    case DType::kFloat64: return f.template operator()<double>();
    case DType::kBFloat16: return f.template operator()<BFloat16>();
    case DType::kComplex64: return;
  }
}

// The unsigned integer of that many bytes.
template <class F>
decltype(auto) dispatch_bits(int bytes, F&& f) {
  switch (bytes) {
    case 1: return f.template operator()<uint8_t>();
    case 2: return f.template operator()<uint16_t>();
    case 4: return f.template operator()<uint32_t>();
    case 8: return f.template operator()<uint64_t>();
    default: reject("expected elements of 1, 2, 4 or 8 bytes, got ", bytes);
  }
}

struct alignas(16) Bits128 {
  uint64_t low, high;
};

// As `dispatch_bits`, up to the widest load.
template <class F>
decltype(auto) dispatch_unit(int bytes, F&& f) {
  return bytes == 16 ? f.template operator()<Bits128>() : dispatch_bits(bytes, f);
}

// The widest unit that divides all of these addresses and byte counts.
template <class... Values>
int widest_unit(Values... values) {
  const uint64_t bits = (16 | ... | uint64_t(values));
  return bits & -bits;
}

inline bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }

inline bool is_named(DType dtype) {
  bool named = false;
  dispatch_named(dtype, [&]<class>() { named = true; });
  return named;
}

// In bytes. Refuses types that XLA packs several to a byte. Defined beside XLA's own table.
int size_of(DType);

}  // namespace jaxkern
