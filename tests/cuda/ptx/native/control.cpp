// Jumps, calls, and the instructions at which threads meet.
#include "opcodes.h"

namespace {

void branch(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.jump(lanes, instruction.offset);
}

// The operand of these two holds the return address.
void call(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.operand(instruction, 0)[lane] = warp.running.at; });
  warp.jump(lanes, instruction.offset);
}

void return_from_call(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (; lanes; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    warp.jump(1u << lane, warp.operand(instruction, 0)[lane]);
  }
}

void end_threads(Warp& warp, const Instruction&, Mask lanes) { warp.running.lanes &= ~lanes; }

void barrier(Warp& warp, const Instruction&, Mask lanes) {
  if (lanes != ALL_LANES) throw Fault("only some lanes of the warp came to a barrier");
  warp.state = Warp::AT_BARRIER;
}

// shfl.sync.idx result|in_range, value, source lane, segments and last lane, members
void shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Register values = warp.registers[instruction.operands[2]];
  for (Mask rest = lanes; rest; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    const auto input = [&](int i) { return u32(warp.operand(instruction, i)[lane]); };
    if (input(5) != lanes) throw Fault("only some of the lanes named came to a shuffle");
    const u32 segment = input(4) >> 8 & 31, first = lane & segment;
    const u32 wanted = first | (input(3) & 31 & ~segment);
    const bool in_range = wanted <= (first | (input(4) & 31 & ~segment));
    if (in_range && !(lanes >> wanted & 1)) throw Fault("a shuffle reads a lane that is absent");
    warp.operand(instruction, 0)[lane] = values.lane[in_range ? wanted : lane];
    warp.operand(instruction, 1)[lane] = in_range;
  }
}

// vote.sync or match.sync: result, value, members. A lane's result is the set of the lanes whose
// value it picks, or with ANY whether there is one.
template <bool ANY, class Picks>
void define_poll(const std::string& opcode, Picks) {
  define(opcode, 3, [](Warp& warp, const Instruction& instruction, Mask lanes) {
    const Register values = warp.registers[instruction.operands[1]];
    for (Mask rest = lanes; rest; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      if (u32(warp.operand(instruction, 2)[lane]) != lanes) {
        throw Fault("only some of the lanes named came to a vote");
      }
      Mask picked = 0;
      for (int other = 0; other < LANES; ++other) {
        picked |= Mask(Picks()(values.lane[lane], values.lane[other])) << other & lanes;
      }
      warp.operand(instruction, 0)[lane] = ANY ? picked != 0 : picked;
    }
  });
}

}  // namespace

void define_control() {
  define("bra", 0, branch);
  define("call", 1, call);
  define("ret", 1, return_from_call);
  define("exit", 1, end_threads);
  define("bar.sync", 1, barrier);
  define("shfl.sync.idx.b32", 6, shuffle);
  const auto is_true = [](u64, u64 other) { return other & 1; };
  define_poll<true>("vote.sync.any.pred", is_true);
  define_poll<false>("vote.sync.ballot.b32", is_true);
  define_poll<false>("match.any.sync.b64", [](u64 own, u64 other) { return own == other; });
}
