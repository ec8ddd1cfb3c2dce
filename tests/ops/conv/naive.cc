// The convolutions' launchers, from their definitions. See tests/naive.py.
#include "ops/conv/direct.h"
#include "ops/conv/kernel_layout.h"
#include "ops/conv/sm90/kernels.h"

namespace jaxkern {
namespace {

// A GPU would give the right result for a call that tensor cores refuse, but many times more
// slowly.
template <template <class> class Direct, class Args>
void run(const Args& args, const Convolution& c) {
  const bool is_empty = c.batch * c.x_steps * c.y_steps * c.inputs * c.outputs == 0;
  require(is_empty || sm90::supports(args), "tensor cores cannot take this call");
  dispatch_float(c.dtype, [&]<class T>() {
    const Direct<T> direct{args};
    for (int64_t index = 0; index < direct.count(); ++index) direct(index);
  });
}

}  // namespace

void conv1d(Executor, std::span<const ConvArgs> members) {
  for (const auto& args : members) run<DirectConv>(args, args);
}

void conv1d(Executor, std::span<const AntiAliasConvArgs> members) {
  for (const auto& args : members) run<DirectAntiAliasConv>(args, args);
}

void conv1d(Executor, const ResidualUnitArgs& args) { run<DirectResidualUnit>(args, args.first); }

void move_taps(Executor, const KernelMoves& all) {
  for (const KernelMove& move : all.moves) {
    for (int64_t index = 0; index < move.size(); ++index) {
      const int64_t tap = index % move.taps, pair = index / move.taps;
      const int64_t place =
          tap * move.outer * move.inner +
          (move.swaps ? pair % move.inner * move.outer + pair / move.inner : pair);
      char* const last = static_cast<char*>(move.taps_last) + index * all.element_bytes;
      char* const first = static_cast<char*>(move.taps_first) + place * all.element_bytes;
      memcpy(all.to_taps_first ? first : last, all.to_taps_first ? last : first, all.element_bytes);
    }
  }
}

void conv1d_weight_gradient(Executor, const WeightGradientArgs& args) {
  run<DirectWeightGradient>(args, args);
}

}  // namespace jaxkern
