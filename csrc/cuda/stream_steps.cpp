// The steps that launch no kernel of this library's: events, copies, signals and stream waits.
#include "cuda/context.h"
#include "cuda/link.h"

namespace fp8overlap::steps {

void RecordEvent::queue(const Context& context) const {
  context.link->event(event).record(context.stream);
}

void WaitEvent::queue(const Context& context) const {
  context.link->event(event).hold(context.stream);
}

void Copy::queue(const Context& context) const {
  const int64_t line = source.line_bytes();
  const bool dense = source.leading_bytes() == line && target.leading_bytes() == line;
  check(dense || source.rows == 1
            ? cudaMemcpyAsync(target.data, source.data, source.rows * line, cudaMemcpyDefault,
                              context.stream)
            : cudaMemcpy2DAsync(target.data, target.leading_bytes(), source.data,
                                source.leading_bytes(), line, source.rows, cudaMemcpyDefault,
                                context.stream),
        "queueing a copy");
}

void Signal::queue(const Context& context) const {
  context.link->signal(context.stream, peer, flag);
}

void StreamWaitFlag::queue(const Context& context) const {
  Link::wait(context.stream, context.addresses_of(flags));
}

void Exchange::queue(const Context&) const {
  throw std::logic_error("an Exchange step needs the collective transport");
}

void Zero::queue(const Context& context) const {
  if (target.empty()) return;
  check(cudaMemsetAsync(target.data, 0, target.rows * target.line_bytes(), context.stream),
        "zeroing");
}

}  // namespace fp8overlap::steps
