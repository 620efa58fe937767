#include "cuda/context.h"

#include <algorithm>

#include "cuda/link.h"

namespace fp8overlap {

Peers Context::peers() const { return link ? link->peers(has_streamed_flags) : Peers{}; }
uint64_t Context::signature() const { return link->signature(); }
uint32_t Context::identity() const { return link->identity(); }
const int64_t* Context::heap_distances() const { return link ? link->heap_distances() : nullptr; }
int Context::spare_sms() const { return link ? link->options.spare_sms : 0; }

uint32_t* Context::address_of(const steps::Flag& flag) const {
  return flag ? link->own_flag(flag) : nullptr;
}

void Context::yield_until(std::vector<const uint32_t*> flags) const {
  if (!link || !link->options.yielding) return;
  flags.erase(std::remove(flags.begin(), flags.end(), nullptr), flags.end());
  Link::wait(stream, flags);
}

}  // namespace fp8overlap
