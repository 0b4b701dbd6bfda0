#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "quant/forms.h"

namespace runtime {

// Up to 16 rows as a file stores them. Each starts at a whole source block.
struct SourceRows {
  const uint8_t* data;
  const uint8_t* scales;  // what leads the first row in the file
  ptrdiff_t stride;
  int count;
  int columns;
};

// A file's storage type, and how its rows become a packed form.
struct Format {
  std::string_view name;
  int form;  // index into forms::kAll
  int source_columns;
  int source_bytes;
  int source_lead_bytes;  // before a row's blocks: its scale
  int row_scale_bytes;    // of a panel
  int superblock;
  int header_bytes;
  int block_bytes;
  int zero;
  bool needs_codebook;
  bool bf16_scales;
  // Fills a zeroed panel.
  void (*pack)(const SourceRows& rows, const PanelLayout& layout, uint8_t* panel);
  bool is_usual = false;  // so cpp/kernels/stored reads it too
};

// Derives `folded` from `grid`.
void fold_grid(Codebook& codebook);

const std::vector<Format>& all_formats();
const Format& find_format(std::string_view name);

// One list for each file of importers.
std::vector<Format> plain_formats();
std::vector<Format> block_formats();
std::vector<Format> superblock_formats();
std::vector<Format> grid_formats();
std::vector<Format> group_formats();
std::vector<Format> nonlinear_formats();
std::vector<Format> trellis_formats();

}  // namespace runtime
