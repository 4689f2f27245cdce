// Memory that a collective is using, and that nothing else may touch until the collective is waited for.
#pragma once
#include <map>

#include "state.h"

namespace simgpu {

struct InFlight {
  Span span;
  bool written;
  std::string collective;
};

inline auto& in_flight = *new std::map<int64_t, InFlight>;

inline void check_not_in_flight(const std::string& kernel, Span span, bool written) {
  Lock lock(mutex);
  for (auto& [id, use] : in_flight) {
    TORCH_CHECK(!(use.span.overlaps(span) && (use.written || written)), "Simulated GPU race: ", kernel,
                written ? " writes" : " reads", " memory of ", use.collective, ", which nobody has waited for");
  }
}

// A deleter cannot throw, so this only prints.
inline void warn_if_freed_in_flight(Span span) {
  Lock lock(mutex);
  for (auto& [id, use] : in_flight) {
    if (use.span.overlaps(span)) {
      fprintf(stderr, "Simulated GPU race: memory freed while %s is in flight\n", use.collective.c_str());
    }
  }
}

}  // namespace simgpu
