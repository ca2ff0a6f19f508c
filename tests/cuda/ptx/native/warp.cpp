// Steps a warp through its code. Of lanes that have parted, those at the lowest address run, until
// they catch up with others. flow.py orders the code so that they do.
#include <algorithm>

#include "machine.h"

namespace {

Mask lanes_where(const Register& predicate) {
  Mask lanes = 0;
  for (int lane = 0; lane < LANES; ++lane) lanes |= Mask(predicate.lane[lane] & 1) << lane;
  return lanes;
}

}  // namespace

void Warp::jump(Mask lanes, int target) {
  running.lanes &= ~lanes;
  const auto place = std::ranges::find_if(waiting, [&](Path path) { return path.at <= target; });
  if (place != waiting.end() && place->at == target) {
    place->lanes |= lanes;
  } else {
    waiting.insert(place, {target, lanes});
  }
}

// Until the warp ends, comes to a barrier, or is about to write what others may see.
void Warp::take_turn() {
  for (bool first = true; state == READY; first = false) {
    const Instruction& instruction = launch->code[running.at];
    if (instruction.others_may_see && !first) return;
    ++launch->counts[running.at++];
    *work += instruction.is_counted;
    Mask lanes = running.lanes;
    if (instruction.guard >= 0) {
      const Mask guard = lanes_where(registers[instruction.guard]);
      lanes &= instruction.guard_is_negated ? ~guard : guard;
    }
    if (lanes) instruction.execute(*this, instruction, lanes);

    if (waiting.empty()) {
      if (!running.lanes) state = DONE;
    } else if (!running.lanes || waiting.back().at <= running.at) {
      if (running.lanes) jump(running.lanes, running.at);
      running = waiting.back();
      waiting.pop_back();
    }
  }
}
