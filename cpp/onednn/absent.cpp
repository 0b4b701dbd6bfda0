// library.h, for a build without oneDNN.
#include "onednn/library.h"

namespace runtime::onednn {

std::string version() { return {}; }

PanelProduct panel_product(bool, int, int, int) { return {}; }

bool multiply_bytes(const uint8_t*, const uint8_t*, int, int, int, int32_t*) { return false; }

}  // namespace runtime::onednn
