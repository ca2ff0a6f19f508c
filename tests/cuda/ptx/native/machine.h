// The state of the interpreter. A launch has blocks, a block has warps, and a warp has 32 threads,
// its lanes, which execute each instruction together.
#pragma once

#include <cstdint>
#include <random>
#include <stdexcept>
#include <vector>

constexpr int LANES = 32;
using Mask = uint32_t;  // A bit for each lane.
constexpr Mask ALL_LANES = ~Mask(0);

// What a kernel must not do.
using Fault = std::runtime_error;

// Each lane's value, in the low bits of a word.
struct alignas(64) Register {
  uint64_t lane[LANES];
};

struct Warp;
struct Instruction;
using Execute = void (*)(Warp&, const Instruction&, Mask lanes);

// These three are as in link.py.
enum Space { GLOBAL, SHARED, LOCAL, PARAMETER };  // The top byte of a generic address.
enum SpecialRegister { THREAD, THREADS, BLOCK, BLOCKS, DISCARDED };

struct Instruction {
  Execute execute;
  uint64_t window;      // Added to an address to make it generic.
  int64_t offset;       // Added to an address, or the target of a jump.
  int32_t operands[6];  // Registers: an address first, then results, then inputs.
  int32_t guard;        // The register that says which lanes run it, or -1.
  bool guard_is_negated;
  bool others_may_see;  // It writes global memory, so other warps get a turn before it.
  bool is_counted;
};

struct Constant {
  uint64_t value, register_number;
};

struct Region {
  uint64_t start, end;
};

// As in execute.py.
struct Launch {
  const Instruction* code;
  const Constant* constants;
  const Region* regions;
  char* parameters;
  int64_t *counts, *work;
  int64_t constant_count, region_count, parameter_bytes;
  int64_t entry, registers, shared_bytes, local_bytes;
  int64_t blocks, threads, blocks_at_once, seed;
};

enum Access { READ, WRITE, ATOMIC };

// The last time that a byte of shared memory had one kind of access.
struct Touch {
  static constexpr int SEVERAL = -1;
  uint32_t interval = 0;
  int thread = 0;
};

struct Block {
  std::vector<char> shared;
  std::vector<Touch> touches;  // For each byte, one for each `Access`.
  uint32_t interval = 0;       // Counts the stretches between barriers.
  std::vector<Warp> warps;
};

// Lanes that are at the same instruction.
struct Path {
  int at;
  Mask lanes;
};

struct Warp {
  enum State { READY, AT_BARRIER, DONE };

  const Launch* launch;
  Block* block;
  std::mt19937_64* random;
  int first_thread;
  Register* registers;
  std::vector<char> stacks;  // Each lane's local memory in turn.

  State state = DONE;
  Path running;               // Its `at` is already past the instruction being executed.
  std::vector<Path> waiting;  // The other lanes, from the highest address to the lowest.
  Mask carries = 0;
  int64_t* work = nullptr;  // Its place in the launch's.

  uint64_t* operand(const Instruction& instruction, int i) {
    return registers[instruction.operands[i]].lane;
  }

  // In warp.cpp.
  void jump(Mask lanes, int target);
  void take_turn();

  // In memory.cpp. The host's address for a lane's generic one.
  char* locate(int lane, uint64_t address, int size, Access access);
};

template <class Visit>
inline void for_each_lane(Mask lanes, Visit visit) {
  if (lanes == ALL_LANES) {
#pragma GCC ivdep
    for (int lane = 0; lane < LANES; ++lane) visit(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
  }
}
