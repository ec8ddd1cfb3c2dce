#include "ops/attention/attention.h"

namespace jaxkern {
namespace {

// Operands: q, the slot's, k and v. Results: y, then the slot's. A signal is [rows, steps, heads,
// depth].
void bind_ring_attention(Call& call) {
  const Array q = call.operand("q"), y = call.result("y").like(q);
  const auto key_heads = call.attribute<int64_t>("key_heads");
  const int64_t steps = q.shape.at(-3), heads = q.shape.at(-2), depth = q.shape.at(-1);
  const int bytes = size_of(q.dtype);
  require(0 < key_heads && key_heads <= heads && heads % key_heads == 0, "key_heads is ",
          key_heads);
  require(depth * bytes <= RingAttentionArgs::kMostHeadBytes && steps * heads < 1 << 30,
          "too large: q is ", q.shape);
  const Slot slot = take_slot(call, q.dtype, steps, 2 * key_heads * depth, kOldestReading);
  require(widest_unit(depth * bytes, slot.state.data, slot.state.batch_stride * bytes) == 16,
          "heads must start on multiples of 16 bytes");
  const auto signal = [&](const Array& array, int64_t count) {
    return Matrix{array.of(q.dtype).shaped({slot.rows, steps, count, depth}).data, count * depth,
                  steps * count * depth};
  };
  const RingAttentionArgs args{q.dtype,
                               slot,
                               int(heads),
                               int(key_heads),
                               int(depth),
                               call.attribute<float>("scale"),
                               signal(q, heads),
                               signal(call.operand("k"), key_heads),
                               signal(call.operand("v"), key_heads),
                               signal(y, heads)};
  ring_attention(call.ready(InPlace::kAllowed), args);
}

const Target<bind_ring_attention> kRingAttention("ring_attention", 1);

}  // namespace
}  // namespace jaxkern
