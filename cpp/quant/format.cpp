#include "quant/format.h"

#include <stdexcept>
#include <string>

namespace runtime {

const std::vector<Format>& all_formats() {
  static const std::vector<Format> formats = [] {
    std::vector<Format> all;
    for (const auto list :
         {plain_formats, block_formats, superblock_formats, grid_formats, group_formats}) {
      for (const Format& format : list()) all.push_back(format);
    }
    return all;
  }();
  return formats;
}

const Format& find_format(std::string_view name) {
  for (const Format& format : all_formats()) {
    if (format.name == name) return format;
  }
  throw std::invalid_argument("no kernel for tensor type " + std::string(name));
}

}  // namespace runtime
