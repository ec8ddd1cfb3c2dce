// The launcher of attention on a ring, from its definition. See tests/naive.py.
#include <algorithm>
#include <vector>

#include "ops/attention/attention.h"

namespace jaxkern {

void ring_attention(Executor, const RingAttentionArgs& args) {
  const Slot& slot = args.slot;
  const int width = args.key_heads * args.depth;
  dispatch_float(args.dtype, [&]<class T>() {
    for (int64_t row = 0; row < slot.rows; ++row) {
      const Lease lease = slot.lease(row);
      // `kind` is 0 for the keys, and 1 for the values.
      const auto in_ring = [&](int step, int kind) {
        return slot.state.at<T>(lease.row, args.place(args.oldest(row), step % slot.kept),
                                kind * width);
      };
      const auto in_window = [&](int step, int kind) {
        return step < slot.kept ? in_ring(step, kind)
                                : (kind ? args.v : args.k).at<T>(row, step - slot.kept, 0);
      };
      for (int t = 0; t < slot.steps; ++t) {
        for (int head = 0; head < args.heads; ++head) {
          const T* const q = args.q.at<T>(row, t, head * args.depth);
          const int first = head / (args.heads / args.key_heads) * args.depth;
          std::vector<double> sums(args.depth);
          double total = 0;
          for (int step = t; step <= t + slot.kept; ++step) {
            if (!slot.bounds(row).has(step)) continue;
            const T *const k = in_window(step, 0) + first, *const v = in_window(step, 1) + first;
            double score = 0;
            for (int i = 0; i < args.depth; ++i) score += float(q[i]) * float(k[i]);
            const double weight = std::exp(args.scale * score);
            for (int i = 0; i < args.depth; ++i) sums[i] += weight * float(v[i]);
            total += weight;
          }
          for (int i = 0; i < args.depth; ++i) {
            *args.y.at<T>(row, t, head * args.depth + i) = T(float(total ? sums[i] / total : 0));
          }
        }
      }
      for (int t = 0; t < lease.advance && slot.kept; ++t) {
        for (int kind : {0, 1})
          std::copy_n(in_window(slot.kept + t, kind), width, in_ring(t, kind));
      }
    }
  });
}

}  // namespace jaxkern
