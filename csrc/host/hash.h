// A quick hash of a list of integers, for tables that compare the whole list as well.
#pragma once

#include <cstdint>

namespace fp8overlap {

template <typename Words>
uint64_t hash_of(const Words& words) {
  uint64_t hash = 0;
  for (const uint64_t word : words) hash = (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15;
  return hash;
}

}  // namespace fp8overlap
