// What the CUDA library exports. pyx/cuda.pyx loads it at run time, so this needs no CUDA header.
#pragma once

#include "alias_rule.h"
#include "fingerprint.h"
#include "key_rule.h"
#include "multinomial_rule.h"
#include "poisson_rule.h"
#include "race_rule.h"
#include "table.h"

namespace tmx {

// Where a job runs. All memory, the scratch included, comes from torch.
struct Launch {
  int device;
  void* stream;
  int64_t* first_bad;  // Lowered to the index of each bad input; null if nobody will look.
  void* scratch;
};

// Queues a job without waiting for the device. Returns null, or what went wrong.
using Entry = const char* (*)(const void* job, const Launch* launch);

// The bytes of scratch that a job needs.
using ScratchSize = int64_t (*)(const void* job);

}  // namespace tmx

#define TMX_EXPORT extern "C" __attribute__((visibility("default")))
