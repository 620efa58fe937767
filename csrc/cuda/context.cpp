#include "cuda/context.h"

#include "cuda/link.h"

namespace fp8overlap {

Peers Context::peers() const { return link ? link->peers(has_streamed_flags) : Peers{}; }
uint64_t Context::signature() const { return link->signature(); }
uint32_t Context::identity() const { return link->identity(); }
const int64_t* Context::heap_distances() const { return link ? link->heap_distances() : nullptr; }
Mailbox* Context::mailbox() const { return link->mailbox(); }

uint32_t* Context::address_of(const steps::Flag& flag) const {
  return flag ? link->own_flag(flag) : nullptr;
}

std::vector<const uint32_t*> Context::addresses_of(const std::vector<steps::Flag>& flags) const {
  std::vector<const uint32_t*> words;
  for (const steps::Flag& flag : flags) words.push_back(address_of(flag));
  return words;
}

Attempt Context::attempt(const steps::Flag& flag, float patience_us) const {
  return {&peers().state->unfinished[flag.channel], static_cast<uint64_t>(patience_us * 1e3)};
}

bool Context::yields() const { return link->options.yielding; }

void Context::yield_until(const std::vector<const uint32_t*>& flags) const {
  Link::wait(stream, flags);
}

}  // namespace fp8overlap
