#include "manifest.h"

namespace jaxkern {

void describe_platform(Manifest&) {}

}  // namespace jaxkern
