// Runs a launch. A few blocks are resident at once, and start in a shuffled order. Their warps take
// turns in a seeded random order, so that races between warps and between blocks can show.
#include <algorithm>
#include <numeric>
#include <string>

#include "machine.h"

namespace {

constexpr char UNWRITTEN = char(0xAB);

class Scheduler {
 public:
  explicit Scheduler(const Launch& launch)
      : launch_(launch),
        random_(launch.seed),
        unstarted_(launch.blocks),
        resident_(std::min(launch.blocks, launch.blocks_at_once)) {
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    std::ranges::shuffle(unstarted_, random_);
    // Tens of megabytes, of which a launch touches few, so they are kept between launches.
    thread_local std::vector<Register> registers;
    const size_t needed = resident_.size() * (launch.threads / LANES) * launch.registers;
    registers.resize(std::max(registers.size(), needed));
    Register* next = registers.data();
    for (Block& block : resident_) {
      block.touches.resize(launch.shared_bytes * 3);
      for (int thread = 0; thread < launch.threads; thread += LANES, next += launch.registers) {
        block.warps.push_back({&launch, &block, &random_, thread, next});
        set_constants(block.warps.back());
      }
    }
  }

  void run() {
    for (Block& block : resident_) start_next(block);
    while (!ready_.empty()) {
      const size_t choice = random_() % ready_.size();
      current_ = ready_[choice];
      current_->take_turn();
      if (current_->state != Warp::READY) {
        ready_.erase(ready_.begin() + choice);
        go_on_if_all_stopped(*current_->block);
      }
    }
  }

  int last_instruction() const { return current_->running.at - 1; }

 private:
  static void fill(Register& destination, uint64_t value) {
    std::ranges::fill(destination.lane, value);
  }

  void set_constants(Warp& warp) const {
    std::iota(warp.registers[THREAD].lane, warp.registers[THREAD].lane + LANES, warp.first_thread);
    fill(warp.registers[THREADS], launch_.threads);
    fill(warp.registers[BLOCKS], launch_.blocks);
    for (int i = 0; i < launch_.constant_count; ++i) {
      fill(warp.registers[launch_.constants[i].register_number], launch_.constants[i].value);
    }
  }

  void start_next(Block& block) {
    if (unstarted_.empty()) return;
    block.shared.assign(launch_.shared_bytes, UNWRITTEN);
    for (Warp& warp : block.warps) {
      fill(warp.registers[BLOCK], unstarted_.back());
      warp.work = launch_.work + (unstarted_.back() * launch_.threads + warp.first_thread) / LANES;
      warp.stacks.assign(LANES * launch_.local_bytes, UNWRITTEN);
      warp.running = {int(launch_.entry), ALL_LANES};
    }
    unstarted_.pop_back();
    release(block);
  }

  void release(Block& block) {
    ++block.interval;
    for (Warp& warp : block.warps) {
      warp.state = Warp::READY;
      ready_.push_back(&warp);
    }
  }

  void go_on_if_all_stopped(Block& block) {
    if (std::ranges::count(block.warps, Warp::READY, &Warp::state)) return;
    for (const Warp& warp : block.warps) {
      if (warp.state != current_->state ||
          (warp.state == Warp::AT_BARRIER && warp.running.at != current_->running.at)) {
        throw Fault("only some warps of the block came to a barrier");
      }
    }
    current_->state == Warp::DONE ? start_next(block) : release(block);
  }

  const Launch& launch_;
  std::mt19937_64 random_;
  std::vector<int> unstarted_;
  std::vector<Block> resident_;
  std::vector<Warp*> ready_;
  Warp* current_ = nullptr;
};

}  // namespace

// Returns null, or else a fault, and then sets the number of the instruction that made it.
extern "C" __attribute__((visibility("default"))) const char* run_launch(const Launch* launch,
                                                                         int* instruction) {
  Scheduler scheduler(*launch);
  try {
    scheduler.run();
    return nullptr;
  } catch (const Fault& fault) {
    thread_local std::string message;
    message = fault.what();
    *instruction = scheduler.last_instruction();
    return message.c_str();
  }
}
