// Bindings and launchers fail by throwing. The handler in xla/call.cc hands the message to
// XLA: std::invalid_argument as INVALID_ARGUMENT, anything else as INTERNAL.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jaxkern {

template <class... Parts>
[[noreturn, gnu::cold]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) reject(parts...);
}

}  // namespace jaxkern
