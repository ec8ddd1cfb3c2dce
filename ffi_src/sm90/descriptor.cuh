// How wgmma finds an operand in shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include "sm90/box.h"

namespace jaxkern::sm90 {

using cute::SM90::GMMA::Major;  // which axis of an operand is contiguous: K, or else M or N

template <Major kMajor>
class Descriptor {
 public:
  // The operand may start at any line of a box, since the swizzle follows the address. An MN-major
  // one has each further 64 columns `leading_bytes` later.
  __device__ __forceinline__ explicit Descriptor(const void* line, int leading_bytes = kBoxBytes) {
    fields_.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(line) / kChunkBytes;
    fields_.bitfield.leading_byte_offset_ = leading_bytes / kChunkBytes;
    fields_.bitfield.stride_byte_offset_ = 8 * kLineBytes / kChunkBytes;
    fields_.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
  }

  // A K-major operand with no swizzle, whose lines are chunks of 16 bytes, one after another. The
  // second chunk of each line's slice is `leading_bytes` later, and each further 8 lines are
  // `stride_bytes` later.
  __device__ __forceinline__ static Descriptor chunked(const void* chunk, int leading_bytes,
                                                       int stride_bytes = 8 * kChunkBytes) {
    static_assert(kMajor == Major::K);
    Descriptor result(chunk, leading_bytes);
    result.fields_.bitfield.stride_byte_offset_ = stride_bytes / kChunkBytes;
    result.fields_.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::INTERLEAVE);
    return result;
  }

  // The half that tells one box from another, however they lie. It counts in chunks.
  __device__ __forceinline__ uint32_t place() const { return fields_.reg32_[0]; }

  __device__ __forceinline__ static Descriptor at(uint32_t place) {
    Descriptor result(nullptr);
    result.fields_.desc_ = result.bits() >> 32 << 32 | place;
    return result;
  }

  __device__ __forceinline__ Descriptor operator+(DescriptorOffset offset) const {
    Descriptor moved = *this;
    moved.fields_.reg32_[0] += offset.bits;
    return moved;
  }

  __device__ __forceinline__ Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.fields_.reg32_[0] += bytes / kChunkBytes;
    return moved;
  }

  __device__ __forceinline__ Descriptor slice(int index) const {
    return *this + index * (kMajor == Major::K ? kSliceBytes : 16 * kLineBytes);
  }

  __device__ __forceinline__ uint64_t bits() const { return fields_; }

 private:
  cute::GmmaDescriptor fields_;
};

}  // namespace jaxkern::sm90
