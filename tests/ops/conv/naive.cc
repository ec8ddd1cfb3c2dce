// The convolutions' launchers, from their definitions. See tests/naive.py.
#include "ops/conv/direct.h"
#include "ops/conv/sm90/kernels.h"

namespace jaxkern {
namespace {

// A GPU would give the right result for a call that tensor cores refuse, but many times more
// slowly.
template <template <class> class Direct, class Args>
void run(const Args& args) {
  const bool is_empty = args.batch * args.x_steps * args.y_steps * args.inputs * args.outputs == 0;
  require(is_empty || sm90::supports(args), "tensor cores cannot take this call");
  dispatch_float(args.dtype, [&]<class T>() {
    const Direct<T> direct{args};
    for (int64_t index = 0; index < direct.count(); ++index) direct(index);
  });
}

}  // namespace

void conv1d(Executor, const ConvArgs& args) { run<DirectConv>(args); }

void conv1d(Executor, const AntiAliasConvArgs& args) { run<DirectAntiAliasConv>(args); }

void conv1d_weight_gradient(Executor, const WeightGradientArgs& args) {
  run<DirectWeightGradient>(args);
}

}  // namespace jaxkern
