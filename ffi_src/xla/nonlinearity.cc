#include "jaxkern/nonlinearity.h"

#include "jaxkern/call.h"

namespace jaxkern {

Nonlinearity take_nonlinearity(const Call& call, bool gated, bool may_be_none) {
  const auto name = call.attribute<std::string_view>("activation");
  return {may_be_none && name == "none" ? Activation::kNone : parse_activation(name), gated};
}

}  // namespace jaxkern
