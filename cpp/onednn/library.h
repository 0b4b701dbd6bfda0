// The two things that we ask of oneDNN. Both run on the calling thread alone, from any number of
// threads at once. The library is opened on first use, so other models never pay for it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace runtime::onednn {

// Empty in a build without oneDNN. Does not open the library.
std::string version();

// out[rows][outputs] = x[rows][columns] · panelsᵀ, all dense. False if oneDNN failed.
using PanelProduct = std::function<bool(const uint8_t* x, const uint8_t* panels, float* out)>;

// For F32 or BF16 panels and inputs. Empty if oneDNN has no fast code for the shape.
PanelProduct panel_product(bool bf16, int rows, int outputs, int columns);

// sums[outputs][rows] = weights[outputs][columns] · x[rows][columns]ᵀ, all dense, with unsigned
// weights and signed inputs. False if oneDNN failed.
bool multiply_bytes(const uint8_t* weights, const uint8_t* x, int rows, int outputs, int columns,
                    int32_t* sums);

}  // namespace runtime::onednn
